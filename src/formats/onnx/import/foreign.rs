//! Nodes whose ops the user has bound to functions.

use super::node::Item;
use super::proto::{self, AttributeType, is_standard};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::formats::foreign::{Attribute, BoundOps, BuildOp, ForeignNode};
use crate::ir::Guard;

/// The function that the op of a node is bound to.
pub(super) fn function_for<'b>(bound: &'b BoundOps, node: &proto::Node) -> Option<&'b BuildOp> {
    let is_qualified = is_standard(&node.domain) || node.op.starts_with(&format!("{}.", node.domain));
    if is_qualified { bound.get(&node.op) } else { bound.get(&format!("{}.{}", node.domain, node.op)) }
}

/// An attribute that is a tensor, a graph or the like has no form here.
fn converted(attribute: &proto::Attribute) -> Option<Attribute> {
    let is = |kind: AttributeType| attribute.attribute_type == kind as i32;
    Some(match attribute {
        _ if is(AttributeType::Int) => Attribute::Integers(vec![attribute.int()]),
        _ if is(AttributeType::Ints) => Attribute::Integers(attribute.ints.clone()),
        _ if is(AttributeType::Float) => Attribute::Floats(vec![attribute.float().into()]),
        _ if is(AttributeType::Floats) => Attribute::Floats(attribute.floats.iter().map(|&it| it.into()).collect_dyn()),
        _ if is(AttributeType::String) => Attribute::Text(String::from_utf8_lossy(&attribute.string).into_owned()),
        _ => return None,
    })
}

pub(super) fn build<'g>(
    guard: &'g Guard,
    function: &BuildOp,
    inputs: &[Item<'g>],
    attributes: &[(&str, &proto::Attribute)],
    outputs: usize,
) -> Result<Vec<Item<'g>>> {
    let input = |item: &Item<'g>| if matches!(item, Item::Absent) { Ok(None) } else { item.tensor().map(Some) };
    let node = ForeignNode {
        guard,
        inputs: inputs.iter().map(input).collect_dyn::<Result<_>>()?,
        attributes: attributes.iter().filter_map(|&(name, it)| Some((name.to_owned(), converted(it)?))).collect_dyn(),
    };
    Ok(node.build(function, outputs)?.into_iter().map(Item::Tensor).collect_dyn())
}
