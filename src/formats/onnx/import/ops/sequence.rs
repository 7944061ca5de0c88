//! Sequences of tensors.
//!
//! One whose length is known at import is a list of values, which may differ in shape. Any other is one tensor with a first
//! axis of elements. If those differ in size along one axis, they are padded, and the sequence can only be read.

use super::super::node::PaddedStack;
use super::{Item, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, ensure, error};
use crate::formats::build::assume::refuse_if;
use crate::formats::build::pad::with_length;
use crate::formats::build::{self, axis_of, fixed, index, iota, item, layout, shape, shape_from, size, slice};
use crate::ir::{Applies, Dim, Guard, Type, Var};
use crate::tensor::DType;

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

const UNEQUAL_SHAPES: &str = "the elements of a sequence of open length differ in shape, which is not supported here";

/// The type of the first element of a sequence, if it has one or is a stack.
pub(super) fn element_type(sequence: &Item<'_>) -> Option<Type> {
    match sequence {
        Item::List(list) => list.first().map(|first| first.ty()),
        Item::Stack(stack) | Item::Padded(PaddedStack { stack, .. }) => {
            Some(stack.ty().with_shape(shape(*stack).iter().skip(1)))
        }
        Item::Tensor(_) | Item::Absent => None,
    }
}

/// A sequence as one tensor. An empty list takes the rank, the dtype and the sizes that are not computed from `element`.
pub(super) fn as_stack<'g>(g: &'g Guard, sequence: &Item<'g>, element: &Type) -> Result<Var<'g>> {
    match sequence {
        Item::Stack(stack) => Ok(*stack),
        Item::Padded(padded) => Ok(without_padding(*padded)),
        Item::List(list) if list.is_empty() => {
            let sizes = element.shape().iter().map(|size| if size.is_computed() { 0.into() } else { size.clone() });
            Ok(g.fill(element.with_shape([0.into()].into_iter().chain(sizes)), 0.0))
        }
        Item::List(list) => Ok(g.stack(0, list)),
        Item::Tensor(_) | Item::Absent => Err(error!(Format, "expected a sequence")),
    }
}

/// The elements as one tensor. A run fails if any is padded.
pub(super) fn without_padding(PaddedStack { stack, axis, lengths }: PaddedStack<'_>) -> Var<'_> {
    let padded = lengths.not_equal(stack.size_of_axis(axis + 1)).cast(DType::I64).sum().to_size("padded");
    refuse_if(stack, &padded, UNEQUAL_SHAPES, vec![Applies::Always])
}

/// A list as one padded tensor, if its elements differ in size along exactly one axis.
fn padded_list<'g>(g: &'g Guard, list: &[Var<'g>]) -> Option<PaddedStack<'g>> {
    let first = shape(*list.first()?);
    list.iter().all(|element| element.ty().rank() == first.len()).then_some(())?;
    let differs = |axis: &usize| list.iter().any(|element| element.dim(*axis as isize) != first[*axis]);
    let [axis] = (0..first.len()).filter(differs).collect_dyn::<Vec<_>>()[..] else { return None };
    let lengths: Vec<_> = list.iter().map(|element| element.size_of_axis(axis)).collect_dyn();
    let lengths = g.stack(0, lengths);
    let longest = lengths.max().to_size("longest");
    let padded = list.iter().map(|&element| with_length(element, axis, &longest)).collect_dyn::<Result<Vec<_>>>();
    Some(PaddedStack { stack: g.stack(0, padded.ok()?), axis, lengths })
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
    let stack =
        refuse_if(stack, &(differences * lengths.min(&own[0], &Dim::ONE)), UNEQUAL_SHAPES, vec![Applies::Always]);
    Ok(Item::Stack(g.concat(0, [stack.reshaped(&[&own[..1], element.shape()].concat()), more])))
}

/// The first input as a stack.
fn stack<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let element = element_type(&n.item(0)).ok_or_else(|| error!(Format, "expected a sequence with an element"))?;
    as_stack(n.g(), &n.item(0), &element)
}

/// The first input as a list, and the position in it that input `index` gives, if both are known.
///
/// The position may be up to `beyond` positions after the last element, which is the default.
fn known_position<'g>(n: &Node<'_, '_, 'g>, index: usize, beyond: usize) -> Result<Option<(Vec<Var<'g>>, usize)>> {
    let Item::List(list) = n.item(0) else { return Ok(None) };
    let len = list.len();
    let given = n.optional(index).map_or(Some((len + beyond) as i64 - 1), |given| n.known().size(given)?.number());
    let Some(given) = given else { return Ok(None) };
    let position = usize::try_from(if given < 0 { given.saturating_add(len as i64) } else { given }).ok();
    let position = position.filter(|&position| position < len + beyond);
    Ok(Some((list, position.ok_or_else(|| error!(Format, "a sequence of {len} has no position {given}"))?)))
}

/// The position that an integer scalar gives among `len` elements, or up to `beyond` positions after those. The lookup
/// fails the run for any other.
fn computed_position<'g>(given: Var<'g>, len: &Dim, beyond: usize) -> Var<'g> {
    let (g, given) = (given.guard(), item(given).cast(DType::I64));
    iota(g, &(len.clone() + beyond)).gather(given.less(0.0).select(given + size(g, len), given))
}

fn length<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let len = match n.item(0) {
        Item::List(list) => list.len().into(),
        Item::Padded(padded) => padded.stack.dim(0),
        _ => stack(n)?.dim(0),
    };
    Ok(size(n.g(), &len))
}

fn element_at<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    if let Some((list, position)) = known_position(n, 1, 0)? {
        return Ok(list[position]);
    }
    let take = |all: Var<'g>| index::take(n.known(), all, 0, item(n.x(1)?));
    let padded = match n.item(0) {
        Item::Padded(padded) => Some(padded),
        Item::List(list) => padded_list(n.g(), &list),
        _ => None,
    };
    let Some(PaddedStack { stack, axis, lengths }) = padded else { return take(stack(n)?) };
    Ok(layout::narrow(take(stack)?, axis, &0.into(), &take(lengths)?.to_size("element")))
}

fn insert<'g>(n: &Node<'_, '_, 'g>) -> Result<Item<'g>> {
    if let Some((mut list, position)) = known_position(n, 2, 1)? {
        list.insert(position, n.x(1)?);
        return Ok(Item::List(list));
    }
    let appended = joined(n.g(), &n.item(0), n.x(1)?.unsqueeze(0))?;
    let (Some(given), Item::Stack(all)) = (n.optional(2), &appended) else { return Ok(appended) };
    let len = all.dim(0) - 1;
    let (positions, position) = (all.indices_along(0), computed_position(given, &len, 1));
    let sources = positions
        .equal(position)
        .select(size(n.g(), &len), positions.less(position).select(positions, positions - 1.0));
    Ok(Item::Stack(all.gather(sources)))
}

fn erase<'g>(n: &Node<'_, '_, 'g>) -> Result<Item<'g>> {
    if let Some((mut list, position)) = known_position(n, 1, 0)? {
        list.remove(position);
        return Ok(Item::List(list));
    }
    let all = stack(n)?;
    let position = computed_position(n.optional(1).unwrap_or(n.g().fill("i64[]", -1.0)), &all.dim(0), 0);
    let positions = iota(n.g(), &(all.dim(0) - 1));
    Ok(Item::Stack(all.gather(positions.less(position).select(positions, positions + 1.0))))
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
        let filled = parts.clone() * &each;
        let whole = with_length(x, axis, &filled)?;
        let stack = if keeps_axis { layout::unmerge(whole, axis, &[parts.clone(), each.clone()])? } else { whole };
        let stack = stack.moved(axis, 0);
        let [each, left] = [each, total.clone()].map(|dim| size(n.g(), &dim));
        let lengths = (left - iota(n.g(), &parts) * each).minimum(each);
        return Ok(if filled == total {
            Item::Stack(stack)
        } else {
            Item::Padded(PaddedStack { stack, axis, lengths })
        });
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
        Item::Padded(padded) if padded.axis == axis && !adds_axis => {
            let is_real = padded.stack.indices_along(axis as isize + 1).less(padded.lengths.unsqueeze(1));
            let all = layout::merge(padded.stack.moved(0, axis), axis..axis + 2)?;
            Ok(all.gather_along(axis, index::true_positions(is_real)))
        }
        _ if adds_axis => Ok(stack(n)?.moved(0, axis)),
        _ => layout::merge(stack(n)?.moved(0, axis), axis..axis + 2),
    }
}
