//! Memory planning: choosing a slot of the arena for each intermediate buffer.
//!
//! Two buffers share a slot only if the end of a stage separates their lifetimes, or if one call is the last to read
//! the first and can write the second over it. Real sizes are not known yet, so slots are matched to buffers by
//! typical sizes. A run then makes each slot as large as its largest buffer.

use std::collections::BTreeSet;

use super::plan::{Buffer, BufferId, KernelCall, Plan, Storage};
use crate::erased::IteratorExt;
use crate::ir::Atom;

/// The total length that a sequence level is assumed to have.
const TYPICAL_LEVEL: usize = 1000;
/// The value that any other symbolic size is assumed to have.
const TYPICAL_SYMBOL: usize = 50;
/// A buffer does not take a free slot that is more than this many times its size.
const MAX_WASTE: usize = 2;

/// Gives each buffer that has no storage yet a slot, in a scheduled plan and in the bodies of its scans.
pub(super) fn assign_slots(plan: &mut Plan) {
    plan.bodies_mut().for_each(assign_slots);

    let last_uses = last_uses(plan);
    let typical_value =
        &mut |atom: &Atom| if matches!(atom, Atom::Level { .. }) { TYPICAL_LEVEL } else { TYPICAL_SYMBOL };
    let typical_sizes: Vec<usize> = plan.sizes.dims.iter().map(|dim| dim.evaluate(typical_value)).collect_dyn();

    let mut allocator = SlotAllocator::default();
    for (stage, range) in plan.stages.iter().enumerate() {
        let calls = &plan.calls[range.clone()];
        for call in calls {
            for (output, access) in call.outputs.iter().enumerate() {
                let Buffer { bytes, storage: Storage::Unassigned, .. } = plan.buffers[access.buffer.0] else {
                    continue;
                };
                // An input's slot can be taken over if this call is the only one that still reads it.
                let is_reusable = |input: usize, old: BufferId| {
                    last_uses[old.0] == LastUse { stage, reads: 1 }
                        && plan.buffers[old.0].bytes == bytes
                        && call.kernel.can_run_in_place(input, output)
                };
                let inputs =
                    call.inputs.iter().enumerate().filter(|(input, access)| is_reusable(*input, access.buffer));
                let reused =
                    inputs.filter_map(|(_, input)| allocator.slot_owned_by(&plan.buffers, input.buffer)).next();

                let slot = allocator.allocate(access.buffer, typical_sizes[bytes.0], reused);
                plan.buffers[access.buffer.0].storage = Storage::Slot(slot);
                plan.slots.resize_with(allocator.slots.len(), Default::default);
                if !plan.slots[slot].contains(&bytes) {
                    plan.slots[slot].push(bytes);
                }
            }
        }
        // The calls of a stage may run in any order, so slots become free only once all of them have run.
        for access in calls.iter().flat_map(KernelCall::accesses) {
            if last_uses[access.buffer.0].stage == stage
                && let Some(slot) = allocator.slot_owned_by(&plan.buffers, access.buffer)
            {
                allocator.release(slot);
            }
        }
    }
}

/// When a buffer is last used.
#[derive(Clone, Copy, PartialEq)]
struct LastUse {
    stage: usize,
    /// How many inputs of that stage's calls are the buffer.
    reads: usize,
}

fn last_uses(plan: &Plan) -> Vec<LastUse> {
    let mut last_uses = vec![LastUse { stage: 0, reads: 0 }; plan.buffers.len()];
    for (stage, range) in plan.stages.iter().enumerate() {
        for call in &plan.calls[range.clone()] {
            for output in &call.outputs {
                last_uses[output.buffer.0] = LastUse { stage, reads: 0 };
            }
            for input in &call.inputs {
                let last = &mut last_uses[input.buffer.0];
                *last = LastUse { stage, reads: if last.stage == stage { last.reads + 1 } else { 1 } };
            }
        }
    }
    last_uses
}

#[derive(Default)]
struct SlotAllocator {
    slots: Vec<Slot>,
    /// The typical size and the index of each slot that has no owner.
    free: BTreeSet<(usize, usize)>,
}

struct Slot {
    /// The greatest typical size of the buffers that it has held.
    typical_size: usize,
    owner: Option<BufferId>,
}

impl SlotAllocator {
    /// Gives a buffer the `reused` slot if there is one, or else a free slot that suits it, or else a new one.
    fn allocate(&mut self, buffer: BufferId, typical_size: usize, reused: Option<usize>) -> usize {
        let index = reused.or_else(|| self.take_free(typical_size)).unwrap_or_else(|| {
            self.slots.push(Slot { typical_size: 0, owner: None });
            self.slots.len() - 1
        });
        let slot = &mut self.slots[index];
        slot.typical_size = slot.typical_size.max(typical_size);
        slot.owner = Some(buffer);
        index
    }

    /// Takes the smallest free slot that is large enough without being a waste, or else the largest smaller one.
    fn take_free(&mut self, size: usize) -> Option<usize> {
        let large_enough = self.free.range((size, 0)..=(size.saturating_mul(MAX_WASTE), usize::MAX)).next();
        let entry @ (_, index) = *large_enough.or_else(|| self.free.range(..(size, 0)).next_back())?;
        self.free.remove(&entry);
        Some(index)
    }

    fn release(&mut self, index: usize) {
        self.slots[index].owner = None;
        self.free.insert((self.slots[index].typical_size, index));
    }

    /// The slot of a buffer, unless it has none or another buffer has taken it over.
    fn slot_owned_by(&self, buffers: &[Buffer], buffer: BufferId) -> Option<usize> {
        let Storage::Slot(index) = buffers[buffer.0].storage else { return None };
        (self.slots[index].owner == Some(buffer)).then_some(index)
    }
}
