//! The types of a model's inputs, and the names of their symbolic sizes.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{proto, tensor};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::ir::{Atom, Dim, IntoType, Type};
use crate::tensor::Tensor;

/// What identifies a size in the model. ONNX allows any text as a name, and sizes are equal only if their texts are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum OpenSize<'a> {
    Named(&'a str),
    /// An input and its axis.
    Unnamed(&'a str, usize),
}

impl<'a> OpenSize<'a> {
    /// The size of an axis, or else its fixed length.
    fn of(input: &'a str, axis: usize, size: Option<&'a proto::Size>) -> Result<Self, i64> {
        match size {
            Some(proto::Size::Fixed(size @ 0..)) => Err(*size),
            Some(proto::Size::Named(name)) if name.contains(char::is_alphabetic) => Ok(Self::Named(name)),
            _ => Ok(Self::Unnamed(input, axis)),
        }
    }

    /// The nearest name that the IR allows. A size without a name is named after its input and axis.
    fn identifier(self) -> String {
        let text = match self {
            Self::Named(name) => name.replace('+', "plus").replace('*', "times"),
            Self::Unnamed(input, axis) => format!("{input}_{axis}"),
        };
        let name: String = text.chars().map(|c| if c.is_alphanumeric() { c } else { '_' }).collect_dyn();
        let is_plain = name.starts_with(|c: char| c.is_alphabetic() || c == '_') && name != "active";
        if is_plain { name } else { format!("_{name}") }
    }
}

/// A symbol for each open size of the inputs, and no symbol for two.
pub(super) struct Symbols<'a>(FxHashMap<OpenSize<'a>, Dim>);

impl<'a> Symbols<'a> {
    /// Where sizes would get one identifier, a size that has that very name keeps it, and the others are numbered.
    pub(super) fn new(inputs: &[&'a proto::ValueInfo]) -> Self {
        let mut sizes = Vec::new();
        for input in inputs {
            let dims = input.tensor_type().and_then(|ty| ty.shape.as_ref()).into_iter().flat_map(|shape| &shape.dims);
            sizes.extend(
                dims.enumerate().filter_map(|(axis, dim)| OpenSize::of(&input.name, axis, dim.size.as_ref()).ok()),
            );
        }
        let (verbatim, changed): (Vec<_>, Vec<_>) =
            sizes.iter().partition(|size| **size == OpenSize::Named(&size.identifier()));
        let wanted: FxHashSet<_> = sizes.iter().map(|size| size.identifier()).collect_dyn();
        let mut taken = FxHashSet::default();
        let mut symbols = FxHashMap::default();
        for size in verbatim.into_iter().chain(changed) {
            symbols.entry(size).or_insert_with(|| {
                let identifier = OpenSize::identifier(size);
                let numbered =
                    (2..).map(|number| format!("{identifier}_{number}")).filter(|name| !wanted.contains(name));
                let free = std::iter::once(identifier.clone()).chain(numbered).find(|name| taken.insert(name.clone()));
                Dim::from(Atom::Symbol(free.expect("there are endless names").into()))
            });
        }
        Self(symbols)
    }

    /// The type of one of the inputs. If the model leaves its rank open, it has the shape of `example`.
    pub(super) fn input_type(&self, input: &'a proto::ValueInfo, example: Option<&Tensor>) -> Result<Type> {
        let ty = input
            .tensor_type()
            .ok_or_else(|| error!(Unsupported, "sequences, maps and optionals are not supported"))?;
        let dim =
            |axis, size| OpenSize::of(&input.name, axis, size).map_or_else(Dim::integer, |it| self.0[&it].clone());
        let shape: Vec<_> = match (&ty.shape, example) {
            (Some(shape), _) => {
                shape.dims.iter().enumerate().map(|(axis, it)| dim(axis, it.size.as_ref())).collect_dyn()
            }
            (None, Some(example)) => Type::of(example).shape().to_vec(),
            (None, None) => {
                return Err(error!(Unsupported, "its rank is not given").hint("give an example with `bind_as_needed`"));
            }
        };
        Type::new(tensor::dtype(ty.dtype.into())?, shape).into_type()
    }
}
