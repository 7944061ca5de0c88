//! Sequences of tensors.
//!
//! One whose length is known at import is a list of values, which may differ in shape. Any other is a *stack*: one tensor
//! with a first axis of elements, which must then agree in shape.

use super::{Item, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::assume::refuse_if;
use crate::formats::build::{self, axis_of, fixed, index, iota, item, layout, shape, shape_from, size, slice};
use crate::ir::{Applies, Dim, Guard, Type, Var};

table! { n;
    SequenceEmpty "dtype" => { n.dtype("dtype")?; Item::List(Vec::new()) };
    SequenceConstruct "" => Item::List(n.all()?);
    SequenceLength "" => length(n)?;
    SequenceAt "" => element_at(n)?;
    SequenceInsert "" => insert(n)?;
    SequenceErase "" => erase(n)?;
    SplitToSequence "axis keepdims" => split(n)?;
    ConcatFromSequence "axis new_axis" => concat(n)?;
}

/// The type of the first element of a sequence, if it has one or is a stack.
pub(super) fn element_type(sequence: &Item<'_>) -> Option<Type> {
    match sequence {
        Item::List(list) => list.first().map(|first| first.ty()),
        Item::Stack(stack) => Some(stack.ty().with_shape(shape(*stack).iter().skip(1))),
        Item::Tensor(_) | Item::Absent => None,
    }
}

/// A sequence as one tensor. An empty list takes the rank, the dtype and the sizes that are not computed from `element`.
pub(super) fn as_stack<'g>(g: &'g Guard, sequence: &Item<'g>, element: &Type) -> Result<Var<'g>> {
    match sequence {
        Item::Stack(stack) => Ok(*stack),
        Item::List(list) if list.is_empty() => {
            let sizes = element.shape().iter().map(|size| if size.is_computed() { 0.into() } else { size.clone() });
            Ok(g.fill(element.with_shape([0.into()].into_iter().chain(sizes)), 0.0))
        }
        Item::List(list) => Ok(g.stack(0, list)),
        Item::Tensor(_) | Item::Absent => Err(error!(Format, "expected a sequence")),
    }
}

/// A sequence followed by the elements of a stack.
pub(super) fn joined<'g>(g: &'g Guard, sequence: &Item<'g>, more: Var<'g>) -> Result<Item<'g>> {
    let element = more.ty().with_shape(&shape_from(more, 1)?[1..]);
    let stack = as_stack(g, sequence, &element)?;
    let own = shape_from(stack, 1)?;
    ensure!(own.len() == element.rank() + 1, Unsupported, "the elements of a sequence of open length differ in rank");
    // A stack without elements takes on any shape.
    let lengths = build::Lengths::default();
    let differences =
        own[1..].iter().zip(element.shape()).fold(Dim::from(0), |sum, (a, b)| sum + lengths.differs(a, b));
    let message = "the elements of a sequence of open length differ in shape";
    let stack = refuse_if(stack, &(differences * lengths.min(&own[0], &Dim::ONE)), message, vec![Applies::Always]);
    Ok(Item::Stack(g.concat(0, [stack.reshaped(&[&own[..1], element.shape()].concat()), more])))
}

/// The first input as a stack.
fn stack<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let element = element_type(&n.item(0)).ok_or_else(|| error!(Format, "expected a sequence with an element"))?;
    as_stack(n.g(), &n.item(0), &element)
}

/// The first input as a list, and the place in it that input `index` gives, if both are known.
///
/// The place may be up to `beyond` places after the last element, which is the default.
fn known_place<'g>(n: &Node<'_, '_, 'g>, index: usize, beyond: usize) -> Result<Option<(Vec<Var<'g>>, usize)>> {
    let Item::List(list) = n.item(0) else { return Ok(None) };
    let len = list.len();
    let given = n.optional(index).map_or(Some((len + beyond) as i64 - 1), |given| n.known().size(given)?.number());
    let Some(given) = given else { return Ok(None) };
    let place = usize::try_from(if given < 0 { given.saturating_add(len as i64) } else { given }).ok();
    let place = place.filter(|&place| place < len + beyond);
    Ok(Some((list, place.ok_or_else(|| error!(Format, "a sequence of {len} has no position {given}"))?)))
}

/// The place that an integer scalar gives among `len` elements, or up to `beyond` places after those. Any other fails the run.
fn computed_place<'g>(given: Var<'g>, len: &Dim, beyond: usize) -> Var<'g> {
    let (g, given) = (given.guard(), item(given).cast(crate::DType::I64));
    iota(g, &(len.clone() + beyond)).gather(given.less(0.0).select(given + size(g, len), given))
}

fn length<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    Ok(size(n.g(), &if let Item::List(list) = n.item(0) { list.len().into() } else { stack(n)?.dim(0) }))
}

fn element_at<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    match known_place(n, 1, 0)? {
        Some((list, place)) => Ok(list[place]),
        None => index::take(n.known(), stack(n)?, 0, item(n.x(1)?)),
    }
}

fn insert<'g>(n: &Node<'_, '_, 'g>) -> Result<Item<'g>> {
    if let Some((mut list, place)) = known_place(n, 2, 1)? {
        list.insert(place, n.x(1)?);
        return Ok(Item::List(list));
    }
    let appended = joined(n.g(), &n.item(0), n.x(1)?.unsqueeze(0))?;
    let (Some(given), Item::Stack(all)) = (n.optional(2), &appended) else { return Ok(appended) };
    let len = all.dim(0) - 1;
    let (places, place) = (all.indices_along(0), computed_place(given, &len, 1));
    let sources = places.equal(place).select(size(n.g(), &len), places.less(place).select(places, places - 1.0));
    Ok(Item::Stack(all.gather(sources)))
}

fn erase<'g>(n: &Node<'_, '_, 'g>) -> Result<Item<'g>> {
    if let Some((mut list, place)) = known_place(n, 1, 0)? {
        list.remove(place);
        return Ok(Item::List(list));
    }
    let all = stack(n)?;
    let place = computed_place(n.optional(1).unwrap_or(n.g().fill("i64[]", -1.0)), &all.dim(0), 0);
    let places = iota(n.g(), &(all.dim(0) - 1));
    Ok(Item::Stack(all.gather(places.less(place).select(places, places + 1.0))))
}

fn split<'g>(n: &Node<'_, '_, 'g>) -> Result<Item<'g>> {
    let x = n.x(0)?;
    let axis = n.axis(x, 0)?;
    let given = n.optional(1);
    if given.is_some_and(|sizes| sizes.ty().rank() == 1) {
        return Ok(Item::List(layout::split(x, axis, &n.sizes(1)?)));
    }
    let total = x.dim(axis as isize);
    let each = if given.is_some() { n.size(1)? } else { Dim::ONE };
    let keeps_axis = given.is_some() || n.flag("keepdims", true);
    let parts = total.divide(&each).map_or_else(|| fixed(&each).map(|each| slice::steps(&total, each.max(1))), Ok)?;
    if parts.fixed().is_none() {
        let whole = x.conform_axis(axis, &(parts.clone() * &each), "SplitToSequence");
        let stack = if keeps_axis { layout::unmerge(whole, axis, &[parts, each])? } else { whole };
        return Ok(Item::Stack(stack.moved(axis, 0)));
    }
    let parts = layout::split(x, axis, &layout::chunks(&total, &each, fixed(&parts)?)).into_iter();
    Ok(Item::List(parts.map(|part| if keeps_axis { part } else { part.squeeze(axis as isize) }).collect_dyn()))
}

fn concat<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let adds_axis = n.flag("new_axis", false);
    let rank = element_type(&n.item(0)).map_or(1, |element| element.rank() + usize::from(adds_axis));
    let axis = axis_of(rank, n.required("axis", n.int("axis"))?)?;
    match n.item(0) {
        Item::List(list) if adds_axis => Ok(n.g().stack(axis as isize, &list)),
        Item::List(list) => Ok(n.g().concat(axis as isize, list)),
        _ if adds_axis => Ok(stack(n)?.moved(0, axis)),
        _ => layout::merge(stack(n)?.moved(0, axis), axis..axis + 2),
    }
}
