//! A scan as a `while` over time, whose rounds look up the rows of the sequences that are still running.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Densifier;
use super::levels::{Level, Sizes, size};
use crate::erased::{IteratorExt, SliceExt};
use crate::ir::ops::{Fill, Role, Scan, Scatter, ScatterAdd, Slice, Yield};
use crate::ir::{Atom, Dim, Type, Var};
use crate::passes::loops::sizes_used;
use crate::tensor::{DType, Scalar};

/// Where the running sequences are in one round.
struct Round<'g> {
    /// The indices of the running sequences.
    sequences: Var<'g>,
    /// Their entries in the loop's level.
    items: Var<'g>,
    /// For each level under `active`, the index of each of its rows in the value outside the loop.
    entries: FxHashMap<Dim, Var<'g>>,
}

impl<'g> Round<'g> {
    /// The indices, in a value outside the loop, of the rows that the body sees on the axis `rows`.
    fn rows(&self, rows: &Dim, role: Role) -> Var<'g> {
        self.entries.get(rows).copied().unwrap_or(if role == Role::Step { self.items } else { self.sequences })
    }
}

/// The levels under `active` that a body needs, parents first.
fn inner_levels(scan: &Scan) -> Vec<Dim> {
    let body = &scan.body;
    let mut levels = BTreeSet::new();
    let params = body.params.iter().flat_map(|&param| body.types[param].shape()).cloned();
    for dim in body.nodes.iter().flat_map(|node| sizes_used(body, node)).chain(params) {
        dim.any_atom(&mut |atom: &Atom| {
            let level = Dim::from(atom.clone());
            levels.extend((level.is_ragged() && level.mentions_active()).then(|| (level.levels().len(), atom.clone())));
            false
        });
    }
    levels.into_iter().map(|(_, level)| level.into()).collect_dyn()
}

impl<'g> Densifier<'_, 'g> {
    /// Rebuilds a scan as a `while`. `types` are the types of its results.
    pub(super) fn scan(&self, scan: &Scan, operands: &[Var<'g>], types: &[&Type], outer: &Sizes<'g>) -> Vec<Var<'g>> {
        let g = self.g;
        let Scan { span, body, .. } = scan;
        let level = &outer.levels[&span.level];
        let batch = outer.dim(span.batch());
        let zeros = |ty: &Type| {
            let ty = ty.with_shape(ty.shape().iter().map(|dim| outer.dim(dim)));
            g.source(Fill { value: Scalar::of(ty.dtype(), 0.0), ty })
        };
        // A stack with a row for each sequence is collected by round. All other results are carried.
        let is_by_round = |&result: &usize| {
            scan.yields[result] == Yield::Stack && !body.types[body.results[result]].shape()[0].is_ragged()
        };
        let (stacked, carried): (Vec<_>, Vec<_>) = (0..types.len()).partition(is_by_round);
        let start = |&result: &usize| match scan.yields[result] {
            Yield::Carry(operand) => operands[operand],
            // Sums are kept in f32, since a half-precision one stops growing after a few hundred terms.
            Yield::Sum => zeros(&types[result].with_dtype(types[result].dtype().widened())),
            Yield::Stack => zeros(types[result]),
        };
        let initial: Vec<_> = carried.iter().map(start).chain([g.fill("i64[]", 0.0)]).collect_dyn();
        let order = (-level.lengths).argsort(0);
        let longest = size(g, &level.longest);

        let (last, stacks) = g.while_loop(
            initial,
            |state| state[carried.len()].less(longest),
            |state| {
                let time = state[carried.len()];
                let (round, mut sizes) = enter(scan, outer, order, time);
                let param = |(operand, (param, role))| {
                    let carry = carried.iter().position(|&result| scan.yields[result] == Yield::Carry(operand));
                    let (whole, ty): (Var<'g>, &Type) =
                        (carry.map_or(operands[operand], |carry| state[carry]), &body.types[param]);
                    if role == Role::Invariant { whole } else { whole.gather(round.rows(&ty.shape()[0], role)) }
                };
                let yielded =
                    self.block(body, &scan.params().enumerate().map(param).collect_dyn::<Vec<_>>(), &mut sizes);
                if g.has_failed() {
                    return (state, Vec::new());
                }
                let next = |(&result, &whole): (&usize, &Var<'g>)| {
                    let value = yielded[result];
                    let ty = &body.types[body.results[result]];
                    let how = scan.yields[result];
                    let value = value.cast(whole.ty().dtype());
                    let rows =
                        || round.rows(&ty.shape()[0], if how == Yield::Stack { Role::Step } else { Role::Static });
                    match how {
                        Yield::Sum if !ty.mentions_active() => whole + value,
                        Yield::Sum => whole + value.apply_with(ScatterAdd { rows: whole.dim(0) }, rows()),
                        _ => g.emit(Scatter, &[whole, rows(), value])[0],
                    }
                };
                let padded = |&result: &usize| {
                    g.emit(
                        Scatter,
                        &[super::levels::zero_rows(yielded[result], &batch), round.sequences, yielded[result]],
                    )[0]
                };
                (
                    carried.iter().zip(&state).map(next).chain([time + 1.0]).collect_dyn(),
                    stacked.iter().map(padded).collect_dyn::<Vec<_>>(),
                )
            },
        );

        let times =
            if span.reverse { (level.lengths - 1.0).gather(level.owners) - level.positions } else { level.positions };
        let unpadded = |stack: Var<'g>| {
            let [rounds, _, row @ ..] = &stack.ty().shape().to_vec()[..] else { return stack };
            stack.reshaped(&[&[rounds.clone() * &batch], row].concat()).gather(times * size(g, &batch) + level.owners)
        };
        let mut results: Vec<_> = carried
            .into_iter()
            .zip(last)
            .chain(stacked.into_iter().zip(stacks.into_iter().map(unpadded)))
            .collect_dyn();
        results.sort_dyn_by_key(|&(result, _)| result);
        results.into_iter().map(|(result, var)| var.cast(types[result].dtype())).collect_dyn()
    }
}

/// Finds the running sequences, which are the first of `order`, and the sizes of the body.
fn enter<'g>(scan: &Scan, outer: &Sizes<'g>, order: Var<'g>, time: Var<'g>) -> (Round<'g>, Sizes<'g>) {
    let span = &scan.span;
    let level = &outer.levels[&scan.span.level];
    let active = level.lengths.greater(time).cast(DType::I64).sum().to_size("running");
    let sequences = order.apply(Slice { axis: 0, bounds: [0.into(), active.clone()] });
    let steps = if span.reverse { level.lengths.gather(sequences) - 1.0 - time } else { time };
    let mut round = Round { sequences, items: level.starts.gather(sequences) + steps, entries: FxHashMap::default() };
    let mut sizes = Sizes { active: Some(active), ..outer.clone() };
    for inner in inner_levels(scan) {
        let role = span.role_of_level(&inner);
        let whole = &outer.levels[&span.outer_dim(&inner, role).expect("a level has its own role")];
        let groups = round.rows(inner.parent().expect("a level has a parent"), role);
        let own = Level::new(whole.lengths.gather(groups), None);
        round.entries.insert(inner.clone(), whole.starts.gather(groups).gather(own.owners) + own.positions);
        sizes.levels.insert(inner, own);
    }
    (round, sizes)
}
