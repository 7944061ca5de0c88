//! Calls of the operators that the user has bound to functions.

use super::node::Arg;
use crate::erased::IteratorExt;
use crate::formats::foreign::{Attribute, BoundOps, BuildOp, ForeignNode};
use crate::ir::Guard;
use crate::tensor::Scalar;

/// The function that a target such as `torch.ops.mine.cube.default` is bound to, with its overload or without.
pub(super) fn function_for<'b>(bound: &'b BoundOps, target: &str) -> Option<&'b BuildOp> {
    let name = target.trim_start_matches("torch.ops.");
    bound.get(name).or_else(|| bound.get(name.rsplit_once('.')?.0))
}

/// An argument that is a text, a real number or a list of numbers.
fn as_attribute(argument: &Arg<'_, '_>) -> Option<Attribute> {
    let number = |item: &Arg<'_, '_>| match item {
        Arg::Literal(number @ (Scalar::Int(_) | Scalar::Real(_)), _) => Some(*number),
        _ => None,
    };
    if let Arg::Text(text) = argument {
        return Some(Attribute::Text((*text).to_owned()));
    }
    let numbers: Vec<_> = argument.items().iter().map(number).collect_dyn::<Option<_>>()?;
    Some(match numbers.iter().all(|number| matches!(number, Scalar::Int(_))) {
        true => Attribute::Integers(numbers.iter().map(|number| number.integer() as i64).collect_dyn()),
        false => Attribute::Floats(numbers.iter().map(|number| number.real()).collect_dyn()),
    })
}

pub(super) fn node<'g>(guard: &'g Guard, arguments: &[(&str, Arg<'_, 'g>)]) -> ForeignNode<'g> {
    let mut node = ForeignNode { guard, inputs: Vec::new(), attributes: Default::default() };
    for (name, argument) in arguments {
        match as_attribute(argument) {
            Some(attribute) => _ = node.attributes.insert((*name).to_owned(), attribute),
            None if matches!(argument, Arg::Other) => {}
            None => node.inputs.extend(argument.items().iter().map(|item| item.as_var(guard)).as_dyn()),
        }
    }
    node
}
