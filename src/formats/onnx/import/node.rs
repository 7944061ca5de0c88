//! A node as its builder function sees it.

use super::graph::{Frame, Importer};
use super::proto::{Attribute, AttributeType, Graph, SparseTensor};
use super::tensor;
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::formats::build::assume::{refuse_if, where_rank_matters};
use crate::formats::build::{Known, axis_of};
use crate::ir::{Applies, Dim, Guard, Var};
use crate::tensor::{DType, Tensor};

/// A value of an ONNX graph.
#[derive(Clone)]
pub(super) enum Item<'g> {
    Tensor(Var<'g>),
    /// A sequence, whose length is known.
    List(Vec<Var<'g>>),
    /// A sequence whose length is open, as a tensor with a first axis of elements.
    Stack(Var<'g>),
    /// Likewise, with elements that differ in size along one axis.
    Padded(PaddedStack<'g>),
    /// An optional input that is left out.
    Absent,
}

/// The elements of a sequence, each padded with zeros to the longest.
#[derive(Clone, Copy)]
pub(super) struct PaddedStack<'g> {
    pub(super) stack: Var<'g>,
    /// The axis of an element that is padded.
    pub(super) axis: usize,
    /// A vector with the real size of that axis in each element.
    pub(super) lengths: Var<'g>,
}

impl<'g> From<Var<'g>> for Item<'g> {
    fn from(var: Var<'g>) -> Self {
        Item::Tensor(var)
    }
}

impl<'g> Item<'g> {
    pub(super) fn tensor(&self) -> Result<Var<'g>> {
        match self {
            Item::Tensor(var) => Ok(*var),
            Item::List(_) | Item::Stack(_) | Item::Padded(_) => {
                Err(error!(Unsupported, "a sequence is not supported here"))
            }
            Item::Absent => Err(error!(Format, "an input is missing")),
        }
    }
}

/// What a builder function can give.
pub(super) trait Outputs<'g> {
    fn items(self) -> Vec<Item<'g>>;
}

impl<'g> Outputs<'g> for Var<'g> {
    fn items(self) -> Vec<Item<'g>> {
        vec![self.into()]
    }
}

impl<'g> Outputs<'g> for Item<'g> {
    fn items(self) -> Vec<Item<'g>> {
        vec![self]
    }
}

impl<'g, T: Into<Item<'g>>> Outputs<'g> for Vec<T> {
    fn items(self) -> Vec<Item<'g>> {
        self.into_iter().map(Into::into).collect_dyn()
    }
}

impl<'g, const N: usize> Outputs<'g> for [Var<'g>; N] {
    fn items(self) -> Vec<Item<'g>> {
        self.to_vec().items()
    }
}

/// An accessor that meets the wrong kind of attribute or input fails the guard, and gives none.
pub(super) struct Node<'n, 'a, 'g> {
    pub(super) importer: &'n Importer<'a, 'g>,
    pub(super) frame: &'n Frame<'n, 'a, 'g>,
    pub(super) inputs: Vec<Item<'g>>,
    pub(super) attributes: Vec<(&'a str, &'a Attribute)>,
    pub(super) outputs: &'a [String],
}

impl<'a, 'g> Node<'_, 'a, 'g> {
    pub(super) fn g(&self) -> &'g Guard {
        self.importer.g
    }

    pub(super) fn known(&self) -> &Known<'g> {
        &self.importer.known
    }

    pub(super) fn opset(&self) -> i64 {
        self.frame.opset
    }

    pub(super) fn item(&self, index: usize) -> Item<'g> {
        self.inputs.get(index).cloned().unwrap_or(Item::Absent)
    }

    pub(super) fn x(&self, index: usize) -> Result<Var<'g>> {
        self.item(index).tensor()
    }

    pub(super) fn first<const N: usize>(&self) -> Result<[Var<'g>; N]> {
        let first = (0..N).map(|index| self.x(index)).collect_dyn::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| first[index]))
    }

    pub(super) fn optional(&self, index: usize) -> Option<Var<'g>> {
        Some(self.item(index))
            .filter(|item| !matches!(item, Item::Absent))?
            .tensor()
            .map_err(|error| self.g().fail(error))
            .ok()
    }

    /// `x` plus the input at `index`, if that is given.
    pub(super) fn plus_optional(&self, x: Var<'g>, index: usize) -> Var<'g> {
        self.optional(index).map_or(x, |term| x + term)
    }

    /// Whether the model has named the output at `index`.
    pub(super) fn gives(&self, index: usize) -> bool {
        self.outputs.get(index).is_some_and(|name| !name.is_empty())
    }

    pub(super) fn all(&self) -> Result<Vec<Var<'g>>> {
        self.inputs.iter().map(Item::tensor).collect_dyn()
    }

    /// An input that is a list of sizes.
    pub(super) fn sizes(&self, index: usize) -> Result<Vec<Dim>> {
        Ok(self.known().shape(self.x(index)?))
    }

    /// An input that is one size.
    pub(super) fn size(&self, index: usize) -> Result<Dim> {
        Ok(self.known().shape(crate::formats::build::item(self.x(index)?)).remove(0))
    }

    /// An input that must be known now, if it is given.
    pub(super) fn integers(&self, index: usize) -> Result<Option<Vec<i64>>> {
        self.optional(index).map(|var| self.known().integers(var)).transpose()
    }

    /// Likewise for one number.
    pub(super) fn integer(&self, index: usize) -> Result<Option<i64>> {
        self.optional(index).map(|var| Ok(self.known().integers(crate::formats::build::item(var))?[0])).transpose()
    }

    /// An input of integers, or the attribute that older opsets have for it.
    pub(super) fn input_or_ints(&self, index: usize, name: &str) -> Result<Var<'g>> {
        match self.ints(name) {
            Some(list) => Ok(self.g().constant(&Tensor::new([list.len()], list)?)),
            None => self.x(index),
        }
    }

    /// The attribute `axes` of older opsets, or the input that has replaced it.
    pub(super) fn axes(&self, index: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.integers(index)?.or_else(|| self.ints("axes").map(<[i64]>::to_vec)))
    }

    /// The attribute `axis`, as an axis of `x`.
    pub(super) fn axis(&self, x: Var<'g>, default: i64) -> Result<usize> {
        axis_of(x.ty().rank(), self.int("axis").unwrap_or(default))
    }

    fn attribute(&self, name: &str, expected: AttributeType) -> Option<&'a Attribute> {
        let (_, attribute) = self.attributes.iter().find(|it| it.0 == name)?;
        if attribute.attribute_type != expected as i32 {
            self.g().fail(error!(Format, "the attribute `{name}` is not of the type {expected:?}"));
        }
        Some(attribute)
    }

    pub(super) fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name, AttributeType::Int).map(Attribute::int)
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name).map_or(default, |number| number != 0)
    }

    pub(super) fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.int(name).filter(|&code| code != 0).map(tensor::dtype).transpose()
    }

    pub(super) fn float(&self, name: &str) -> Option<f64> {
        self.attribute(name, AttributeType::Float).map(|attribute| attribute.float().into())
    }

    pub(super) fn epsilon(&self) -> f64 {
        self.float("epsilon").unwrap_or(1e-5f32.into())
    }

    pub(super) fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name, AttributeType::Ints).map(|attribute| &attribute.ints[..])
    }

    pub(super) fn floats(&self, name: &str) -> Option<&'a [f32]> {
        self.attribute(name, AttributeType::Floats).map(|attribute| &attribute.floats[..])
    }

    /// Empty if there is none.
    pub(super) fn text(&self, name: &str) -> &'a str {
        self.attribute(name, AttributeType::String)
            .map_or("", |attribute| std::str::from_utf8(&attribute.string).unwrap_or("?"))
    }

    pub(super) fn texts(&self, name: &str) -> Option<Vec<&'a str>> {
        Some(
            self.attribute(name, AttributeType::Strings)?
                .strings
                .iter()
                .map(|text| std::str::from_utf8(text).unwrap_or("?"))
                .collect_dyn(),
        )
    }

    pub(super) fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let stored = self.attribute(name, AttributeType::Tensor).and_then(|attribute| attribute.tensor.as_ref());
        stored.map(|stored| tensor::read(stored, self.importer.store)).transpose()
    }

    pub(super) fn sparse_tensor(&self, name: &str) -> Option<&'a SparseTensor> {
        self.attribute(name, AttributeType::SparseTensor)?.sparse.as_deref()
    }

    pub(super) fn graph(&self, name: &str) -> Result<&'a Graph> {
        self.required(name, self.attribute(name, AttributeType::Graph).and_then(|attribute| attribute.graph.as_ref()))
    }

    pub(super) fn required<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| error!(Format, "the attribute `{name}` is missing"))
    }

    /// An attribute that must be there, and counts something.
    pub(super) fn count(&self, name: &str) -> Result<usize> {
        crate::formats::build::count(self.required(name, self.int(name))?)
    }

    /// A list that counts things; empty if there is none.
    pub(super) fn counts(&self, name: &str) -> Result<Vec<usize>> {
        crate::formats::build::counts(self.ints(name).unwrap_or_default())
    }

    /// Gives `x`, and has runs check that a size has the value that the import is specialised to.
    pub(super) fn specialize(&self, x: Var<'g>, size: &Dim, value: i64) -> Var<'g> {
        let differs = self.known().lengths().differs(size, &Dim::integer(value));
        let message = format!("the import was specialised to feeds for which {size} is {value}");
        refuse_if(x, &differs, &message, vec![Applies::Always])
    }

    /// The runs to which the rank of its first output matters.
    pub(super) fn where_rank_matters(&self) -> Vec<Applies> {
        match self.outputs.first().filter(|_| self.frame.is_top()) {
            Some(name) => where_rank_matters(name, &|name| self.importer.uses_of(name)),
            None => vec![Applies::Always],
        }
    }

    /// Builds with half-precision inputs cast to f32, so that results are rounded only at the end.
    pub(super) fn widened<T: Outputs<'g>>(
        &self,
        build: impl FnOnce(&Node<'_, 'a, 'g>) -> Result<T>,
    ) -> Result<Vec<Item<'g>>> {
        let dtype = self.x(0)?.dtype();
        let inputs = cast_items(&self.inputs, dtype, dtype.widened());
        let outputs = build(&Node { inputs, attributes: self.attributes.clone(), ..*self })?.items();
        Ok(cast_items(&outputs, dtype.widened(), dtype))
    }
}

/// Casts the tensors of dtype `from` among `items`, and copies the rest.
fn cast_items<'g>(items: &[Item<'g>], from: DType, to: DType) -> Vec<Item<'g>> {
    let cast = |item: &Item<'g>| match item {
        Item::Tensor(var) if var.dtype() == from => var.cast(to).into(),
        other => other.clone(),
    };
    items.iter().map(cast).collect_dyn()
}
