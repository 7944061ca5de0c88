//! The types of a model's inputs, and the names of their symbolic sizes.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{proto, tensor};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::exec::Scope;
use crate::ir::{Atom, Dim, IntoType, Type};
use crate::tensor::Tensor;

/// What identifies a size in the model. ONNX allows any text as a name, and sizes are equal only if their texts are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum OpenSize<'a> {
    Named(&'a str),
    /// An input and its axis.
    Unnamed(&'a str, usize),
}

/// What converters have written for a size without a name.
const PLACEHOLDERS: [&str; 6] = ["none", "null", "unk", "unknown", "dynamic", "any"];

impl<'a> OpenSize<'a> {
    /// The size of an axis, or else its fixed length.
    fn of(input: &'a str, axis: usize, size: Option<&'a proto::Size>, untied: &[&str]) -> Result<Self, i64> {
        let is_name = |text: &str| {
            let is_placeholder = PLACEHOLDERS.iter().any(|placeholder| text.eq_ignore_ascii_case(placeholder));
            text.contains(char::is_alphabetic) && !is_placeholder && !untied.contains(&text)
        };
        match size {
            Some(proto::Size::Fixed(size @ 0..)) => Err(*size),
            Some(proto::Size::Named(name)) if is_name(name) => Ok(Self::Named(name)),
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

/// Each axis of an input, with what the model says of its size.
fn declared_sizes(input: &proto::ValueInfo) -> impl Iterator<Item = (usize, Option<&proto::Size>)> {
    let dims = input.tensor_type().and_then(|ty| ty.shape.as_ref()).into_iter().flat_map(|shape| &shape.dims);
    dims.map(|dim| dim.size.as_ref()).enumerate()
}

/// The names that stand for several sizes in these feeds. ONNX Runtime allows that, and so some models rely on it.
fn contradicted_names<'a>(inputs: &[&'a proto::ValueInfo], feeds: &Scope) -> Vec<&'a str> {
    let mut values = FxHashMap::default();
    let mut names = Vec::new();
    for (input, feed) in inputs.iter().filter_map(|input| Some((input, feeds.find(&input.name)?))) {
        for ((_, size), &value) in declared_sizes(input).zip(feed.shape()) {
            if let Some(proto::Size::Named(name)) = size
                && *values.entry(name).or_insert(value) != value
            {
                names.push(name.as_str());
            }
        }
    }
    names
}

/// A symbol for each open size of the inputs, and no symbol for two.
pub(super) struct Symbols<'a> {
    symbols: FxHashMap<OpenSize<'a>, Dim>,
    /// The names that do not make sizes equal.
    untied: Vec<&'a str>,
}

impl<'a> Symbols<'a> {
    /// Where sizes would get one identifier, a size that has that very name keeps it, and the others are numbered.
    /// Axes that share a name get symbols of their own if they differ in `feeds`.
    pub(super) fn new(inputs: &[&'a proto::ValueInfo], feeds: Option<&Scope>) -> Self {
        let untied = feeds.map(|feeds| contradicted_names(inputs, feeds)).unwrap_or_default();
        let mut sizes = Vec::new();
        for input in inputs {
            let open = |(axis, size)| OpenSize::of(&input.name, axis, size, &untied).ok();
            sizes.extend(declared_sizes(input).filter_map(open));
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
        Self { symbols, untied }
    }

    /// The type of one of the inputs. If the model leaves its rank open, it has the shape of `example`.
    pub(super) fn input_type(&self, input: &'a proto::ValueInfo, example: Option<&Tensor>) -> Result<Type> {
        let ty = input
            .tensor_type()
            .ok_or_else(|| error!(Unsupported, "sequences, maps and optionals are not supported"))?;
        let dim = |axis, size| {
            OpenSize::of(&input.name, axis, size, &self.untied)
                .map_or_else(Dim::integer, |it| self.symbols[&it].clone())
        };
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
