//! Assigning buffers to slots of the arena.
//!
//! Two buffers share a slot only if a barrier between stages separates their lives, or if one step
//! is the last to read the first and can write the second over it. Sizes are not known yet, so the
//! choice goes by typical ones; a run makes each slot as large as its largest buffer.

use std::collections::BTreeSet;

use super::{BufferId, Home, Plan};
use crate::ir::Atom;

/// When a buffer is last used.
#[derive(Clone, Copy)]
struct LastUse {
    stage: usize,
    /// How many inputs of that stage's steps it is.
    reads: usize,
}

pub(super) fn assign_slots(plan: &mut Plan) {
    let Plan { sizes, buffers, slots, steps, stages, .. } = plan;
    let mut last_uses = vec![LastUse { stage: 0, reads: 0 }; buffers.len()];
    for (stage, range) in stages.iter().enumerate() {
        for step in &steps[range.clone()] {
            step.outputs.iter().for_each(|output| last_uses[output.buffer.0] = LastUse { stage, reads: 0 });
            for input in &step.inputs {
                let last = &mut last_uses[input.buffer.0];
                *last = LastUse { stage, reads: if last.stage == stage { last.reads + 1 } else { 1 } };
            }
        }
    }
    let typical = &mut |atom: &Atom| if matches!(atom, Atom::Level { .. }) { 1000 } else { 50 };
    let typical: Vec<usize> = sizes.dims.iter().map(|dim| dim.evaluate(typical)).collect();

    // Each slot's typical size and present owner, and the free ones by size.
    let mut tenancies: Vec<(usize, Option<BufferId>)> = Vec::new();
    let mut free = BTreeSet::<(usize, usize)>::new();
    for (stage, range) in stages.iter().enumerate() {
        for step in &steps[range.clone()] {
            for (position, output) in step.outputs.iter().enumerate() {
                let (id, bytes) = (output.buffer, buffers[output.buffer.0].bytes);
                if !matches!(buffers[id.0].home, Home::Nowhere) {
                    continue;
                }
                let inherited = step.inputs.iter().enumerate().find_map(|(at, input)| {
                    let (old, last) = (&buffers[input.buffer.0], last_uses[input.buffer.0]);
                    let Home::Slot(slot) = old.home else { return None };
                    let dies_here = (last.stage, last.reads) == (stage, 1) && tenancies[slot].1 == Some(input.buffer);
                    (dies_here && old.bytes == bytes && step.kernel.may_overwrite(at, position)).then_some(slot)
                });
                let wanted = typical[bytes.0];
                let slot = inherited.or_else(|| take_free(&mut free, wanted)).unwrap_or_else(|| {
                    tenancies.push((0, None));
                    slots.push(Default::default());
                    slots.len() - 1
                });
                tenancies[slot] = (tenancies[slot].0.max(wanted), Some(id));
                if !slots[slot].contains(&bytes) {
                    slots[slot].push(bytes);
                }
                buffers[id.0].home = Home::Slot(slot);
            }
        }
        for access in steps[range.clone()].iter().flat_map(|step| step.inputs.iter().chain(&step.outputs)) {
            let Home::Slot(slot) = buffers[access.buffer.0].home else { continue };
            if last_uses[access.buffer.0].stage == stage && tenancies[slot].1 == Some(access.buffer) {
                tenancies[slot].1 = None;
                free.insert((tenancies[slot].0, slot));
            }
        }
    }
}

/// The smallest free slot that is large enough without being a waste, or else the largest below.
fn take_free(free: &mut BTreeSet<(usize, usize)>, wanted: usize) -> Option<usize> {
    const MOST_WASTE: usize = 2;

    let above = free.range((wanted, 0)..=(wanted.saturating_mul(MOST_WASTE), usize::MAX)).next();
    let found = *above.or_else(|| free.range(..(wanted, 0)).next_back())?;
    free.remove(&found);
    Some(found.1)
}
