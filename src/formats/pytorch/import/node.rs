//! A call of an operator as its builder function sees it.

use super::graph::Importer;
use super::ops::Row;
use super::schema::{self, Argument, Graph, TensorMeta};
use super::values::Slot;
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::formats::build::assume::{Use, where_rank_matters};
use crate::formats::build::{self, Known, axis_of};
use crate::ir::{Applies, Dim, Guard, Var};
use crate::tensor::{DType, Scalar};

/// An argument of a call, with its names resolved to values.
#[derive(Clone)]
pub(super) enum Arg<'a, 'g> {
    None,
    Tensor(Var<'g>, Slot, Option<&'a TensorMeta>),
    /// A Python number that the graph computes, such as a size.
    Number(Var<'g>),
    Literal(Scalar, DType),
    Text(&'a str),
    List(Vec<Arg<'a, 'g>>),
    Graph(&'a Graph),
    /// A dtype, device or the like.
    Other,
}

impl<'g> Arg<'_, 'g> {
    pub(super) fn as_var(&self, g: &'g Guard) -> Option<Var<'g>> {
        match *self {
            Arg::Tensor(var, ..) | Arg::Number(var) => Some(var),
            Arg::Literal(value, dtype) => Some(build::scalar(g, dtype, value)),
            _ => None,
        }
    }

    /// One item counts as a list of it.
    pub(super) fn items(&self) -> &[Self] {
        if let Arg::List(items) = self { items } else { std::slice::from_ref(self) }
    }
}

#[derive(Clone)]
pub(super) struct Call<'a, 'g> {
    pub(super) row: &'static Row,
    pub(super) target: &'a str,
    pub(super) arguments: Vec<(&'a str, Arg<'a, 'g>)>,
    /// What PyTorch has recorded about each result. A result that is no tensor has nothing.
    pub(super) metas: Vec<Option<&'a TensorMeta>>,
    /// The graph that it is in, and the name of its first result there.
    pub(super) place: (&'a Graph, &'a str),
    /// Whether this view is being applied to a table of positions, to find where a write through it goes.
    pub(super) maps_positions: bool,
}

impl<'a, 'g> Call<'a, 'g> {
    /// The first argument.
    pub(super) fn subject(&self) -> Option<&Arg<'a, 'g>> {
        self.arguments.first().map(|(_, argument)| argument)
    }

    pub(super) fn values(&self) -> Vec<Arg<'a, 'g>> {
        self.arguments.iter().map(|(_, argument)| argument.clone()).collect_dyn()
    }

    /// The position of the argument that the results would be views of, which is the first tensor or list.
    fn viewed_position(&self) -> Option<usize> {
        self.arguments.iter().position(|(_, argument)| matches!(argument, Arg::Tensor(..) | Arg::List(_)))
    }

    /// The tensor that a result would be a view of. If the argument is a list, each result has its own item.
    pub(super) fn viewed(&self, result: usize) -> Option<(Slot, Option<&'a TensorMeta>)> {
        let (_, argument) = &self.arguments[self.viewed_position()?];
        let tensors = argument.items();
        if let Arg::Tensor(_, slot, meta) = tensors.get(result).or(tensors.first())? {
            Some((*slot, *meta))
        } else {
            None
        }
    }

    /// The same call, but with `viewed` in place of the tensor that `result` is a view of.
    pub(super) fn on(&self, result: usize, viewed: Var<'g>, maps_positions: bool) -> Self {
        let mut call = Self { maps_positions, ..self.clone() };
        let tensor = self.viewed_position().and_then(|place| match &mut call.arguments[place].1 {
            Arg::List(items) => items.get_mut(result),
            only => Some(only),
        });
        if let Some(Arg::Tensor(var, ..)) = tensor {
            *var = viewed;
        }
        call
    }

    /// Whether it is an `einsum` that only moves the axes of one tensor, or takes diagonals.
    pub(super) fn only_rearranges(&self) -> bool {
        let [Arg::Text(equation), Arg::List(tensors), ..] = &self.values()[..] else { return false };
        let ([Arg::Tensor(x, ..)], [Some(result)]) = (&tensors[..], &self.metas[..]) else { return false };
        let letters = Vec::from_iter(equation.chars().take_while(|&c| c != '-').filter(char::is_ascii_alphabetic));
        let repeats = (0..letters.len()).filter(|&at| letters[..at].contains(&letters[at])).count();
        x.ty().rank() == repeats + result.sizes.len()
    }

    /// Whether its arguments force a copy where the op could otherwise return a view.
    pub(super) fn copies(&self) -> bool {
        self.arguments.iter().any(|it| matches!(it, ("copy" | "train", Arg::Literal(truth, _)) if truth.is_true()))
    }

    pub(super) fn build(&self, importer: &Importer<'a, 'g>) -> Result<Vec<Var<'g>>> {
        let g = importer.g;
        g.at(&g.origin().part_of(self.row.name()), || (self.row.build)(&Node { importer, call: self }))
    }
}

/// The accessors through which a builder function reads its call.
///
/// One that meets the wrong kind of argument fails the guard, and returns nothing. An argument that is `None` counts
/// as left out.
pub(super) struct Node<'n, 'a, 'g> {
    pub(super) importer: &'n Importer<'a, 'g>,
    pub(super) call: &'n Call<'a, 'g>,
}

impl<'a, 'g> Node<'_, 'a, 'g> {
    pub(super) fn g(&self) -> &'g Guard {
        self.importer.g
    }

    pub(super) fn known(&self) -> &Known<'g> {
        &self.importer.known
    }

    /// Whether the name of the operator has this part.
    pub(super) fn is(&self, part: &str) -> bool {
        self.call.target.trim_start_matches("torch.ops.aten").contains(part)
    }

    /// The number of spatial axes that its name has, as `conv2d` has 2.
    pub(super) fn spatial_axes(&self) -> Option<usize> {
        (1..=3).find(|axes| self.is(&format!("{axes}d")))
    }

    pub(super) fn get(&self, name: &str) -> Option<&Arg<'a, 'g>> {
        let mut given = self.call.arguments.iter().filter(|(_, argument)| !matches!(argument, Arg::None));
        given.find(|(own, _)| *own == name).map(|(_, argument)| argument)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(super) fn required<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| error!(Format, "the argument `{name}` is missing"))
    }

    fn expecting<T>(&self, name: &str, what: &str, found: Option<T>) -> Option<T> {
        found.or_else(|| {
            self.g().fail(error!(Unsupported, "the argument `{name}` must be {what}"));
            None
        })
    }

    /// The first argument.
    pub(super) fn x(&self) -> Result<Var<'g>> {
        self.required("self", self.call.subject().and_then(|it| it.as_var(self.g())))
    }

    /// A tensor or a number.
    pub(super) fn optional(&self, name: &str) -> Option<Var<'g>> {
        self.expecting(name, "a tensor or a number", self.get(name)?.as_var(self.g()))
    }

    pub(super) fn tensor(&self, name: &str) -> Result<Var<'g>> {
        self.required(name, self.optional(name))
    }

    pub(super) fn list(&self, name: &str) -> &[Arg<'a, 'g>] {
        self.get(name).map_or(&[], Arg::items)
    }

    pub(super) fn tensors(&self, name: &str) -> Vec<Var<'g>> {
        self.list(name)
            .iter()
            .filter_map(|item| self.expecting(name, "tensors or numbers", item.as_var(self.g())))
            .collect_dyn()
    }

    /// The dtype of the first result. A Python number has none recorded, and gets the promoted dtype of the arguments.
    pub(super) fn dtype(&self) -> Result<DType> {
        self.call.metas.first().copied().flatten().map_or_else(|| self.promoted(), TensorMeta::dtype)
    }

    /// The dtype that PyTorch compares the arguments in. Tensors with axes count before scalar ones, and those before
    /// Python's numbers, unless the later are of a higher kind, as floats are higher than integers.
    pub(super) fn promoted(&self) -> Result<DType> {
        let kind = |dtype: DType| [dtype == DType::Complex64, dtype.is_float(), dtype.is_integer()];
        let ranked = |(_, argument): &(_, Arg<'a, 'g>)| match *argument {
            Arg::Tensor(var, ..) => Some((1 + usize::from(var.ty().rank() > 0), var.dtype())),
            Arg::Number(var) => Some((0, var.dtype())),
            Arg::Literal(_, dtype) => Some((0, dtype)),
            _ => None,
        };
        let all: Vec<_> = self.call.arguments.iter().take(2).filter_map(ranked).collect_dyn();
        let best = all.iter().max_by_key(|&&(rank, dtype)| (kind(dtype), rank, dtype.size()));
        let &(rank, dtype) = best.ok_or_else(|| error!(Format, "there are no arguments"))?;
        let has_rival = all.iter().any(|&(own, other)| {
            own == rank && other != dtype && (kind(other), other.size()) == (kind(dtype), dtype.size())
        });
        Ok(match dtype {
            DType::F64 if rank == 0 && all.iter().any(|&(rank, _)| rank > 0) => DType::F32,
            _ if has_rival => {
                if dtype.is_float() {
                    DType::F32
                } else {
                    DType::I64
                }
            }
            _ => dtype,
        })
    }

    /// An operand in the dtype that the result is computed in.
    pub(super) fn value(&self, name: &str) -> Result<Var<'g>> {
        self.converted(self.get(name), name, self.dtype()?.widened())
    }

    /// The first argument, in the dtype that the result is computed in.
    pub(super) fn y(&self) -> Result<Var<'g>> {
        self.converted(self.call.subject(), "self", self.dtype()?.widened())
    }

    pub(super) fn converted(&self, argument: Option<&Arg<'a, 'g>>, name: &str, dtype: DType) -> Result<Var<'g>> {
        Ok(match self.required(name, argument)? {
            Arg::Literal(value, _) => build::scalar(self.g(), dtype, *value),
            other => build::complex::cast(self.required(name, other.as_var(self.g()))?, dtype),
        })
    }

    /// The numbers of a list, which must be constants.
    pub(super) fn numbers(&self, name: &str) -> Vec<Scalar> {
        let number = |item: &Arg<'a, 'g>| match item {
            Arg::Literal(value, _) => Some(*value),
            Arg::Number(var) => self.known().constant(*var)?.scalars().next(),
            _ => None,
        };
        self.list(name)
            .iter()
            .filter_map(|item| self.expecting(name, "known before the run", number(item)))
            .collect_dyn()
    }

    pub(super) fn ints(&self, name: &str) -> Vec<i64> {
        self.numbers(name).into_iter().map(|number| number.integer() as i64).collect_dyn()
    }

    pub(super) fn int(&self, name: &str) -> Option<i64> {
        self.ints(name).first().copied()
    }

    pub(super) fn real(&self, name: &str) -> Option<f64> {
        self.numbers(name).first().map(|number| number.real())
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name).map_or(default, |number| number != 0)
    }

    pub(super) fn counts(&self, name: &str) -> Result<Vec<usize>> {
        build::counts(&self.ints(name))
    }

    pub(super) fn count(&self, name: &str, default: i64) -> Result<usize> {
        build::count(self.int(name).unwrap_or(default))
    }

    /// A string argument, or the empty string if it is left out.
    pub(super) fn text(&self, name: &str) -> &'a str {
        if let Some(Arg::Text(text)) = self.get(name) { text } else { "" }
    }

    /// Integers that may be symbolic.
    pub(super) fn sizes(&self, name: &str) -> Vec<Dim> {
        self.tensors(name).into_iter().map(|size| self.known().shape(build::item(size)).remove(0)).collect_dyn()
    }

    pub(super) fn size(&self, name: &str) -> Result<Dim> {
        self.required(name, self.sizes(name).pop())
    }

    /// An axis of the first argument.
    pub(super) fn axis(&self, name: &str, default: i64) -> Result<usize> {
        axis_of(self.x()?.ty().rank(), self.int(name).unwrap_or(default))
    }

    /// The runs to which the rank of its first result matters.
    pub(super) fn where_rank_matters(&self) -> Vec<Applies> {
        let (graph, name) = self.call.place;
        let uses = |name: &str| {
            let using = |node: &'a schema::Node| {
                let tensors: Vec<_> = node.inputs.iter().flat_map(|input| input.arg.tensor_names()).collect_dyn();
                let result = node.outputs.first().and_then(Argument::name);
                let is_unary = tensors.len() == 1 && super::ops::is_elementwise(&node.target);
                tensors.contains(&name).then(|| result.filter(|_| is_unary).map_or(Use::Other, Use::Elementwise))
            };
            graph.nodes.iter().filter_map(using).collect_dyn()
        };
        // A value may lose its name to a weight or in a subgraph, so an assumption cannot count on finding it.
        let keeps_name = |name: &str| self.importer.is_top(graph) && !self.g().has_name(name);
        let scopes = where_rank_matters(name, &uses);
        let are_found = scopes.iter().all(|scope| matches!(scope, Applies::IfFetched(name) if keeps_name(name)));
        if are_found { scopes } else { vec![Applies::Always] }
    }

    /// Changes an argument in place.
    pub(super) fn write(&self, name: &str, value: Var<'g>) -> Result<()> {
        let Some(&Arg::Tensor(old, slot, _)) = self.get(name) else { return Ok(()) };
        self.importer.values.write(self.importer, slot, value.stop_gradient().cast(old.dtype()))
    }
}
