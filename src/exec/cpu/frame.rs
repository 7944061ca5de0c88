//! The numbers that a plan leaves open: its sizes, offsets and addresses in one run, or in one time step of a scan.

use std::ops::Index;

use rillgraph_kernels::AlignedBytes;

use super::budget::MemoryBudget;
use super::raw_buffer::RawBuffer;
use super::undo::UndoLog;
use crate::error::Result;
use crate::exec::compile::{BufferId, Level, LevelId, Plan, Size, SizeId, Storage, Term};
use crate::exec::request::{Bindings, longest_length};

/// The values of a plan's size table, and the address of each of its buffers.
///
/// Index it with a [`SizeId`] for a size, and with a [`LevelId`] for the offsets of a level.
pub(super) struct Frame {
    sizes: Vec<usize>,
    pub(super) levels: Vec<Vec<usize>>,
    /// Where each slot starts in the arena, followed by where the last one ends.
    slot_offsets: Vec<usize>,
    buffers: Vec<RawBuffer>,
    arena: RawBuffer,
    /// Whether there are gaps between the slots, which [`Frame::with_arena_check`] watches.
    pub(super) checks_arena: bool,
    /// The memory that the plan's scans may allocate.
    pub(super) budget: MemoryBudget,
    pub(super) undo_log: UndoLog,
}

/// Where a frame gets the sizes that it does not compute.
#[derive(Clone, Copy)]
pub(super) enum SizeSource<'a> {
    Run(&'a Bindings<'a>),
    /// For a scan's body: the frame of the enclosing plan, and the number of running sequences.
    Scan {
        outer: &'a Frame,
        active: usize,
    },
}

impl Frame {
    pub(super) fn new(plan: &Plan, checks_arena: bool) -> Self {
        let fixed = |size: &Size| if let Size::Fixed(size) = size { *size } else { 0 };
        Self {
            sizes: plan.sizes.sizes.iter().map(fixed).collect(),
            levels: vec![Vec::new(); plan.sizes.levels.len()],
            slot_offsets: vec![0; plan.slots.len() + 1],
            buffers: vec![RawBuffer::EMPTY; plan.buffers.len()],
            arena: RawBuffer::EMPTY,
            checks_arena,
            budget: MemoryBudget::default(),
            undo_log: UndoLog::default(),
        }
    }

    /// Evaluates and checks the sizes for a run of a plan that is not the body of a scan.
    pub(super) fn start_run(&mut self, plan: &Plan, bindings: &Bindings<'_>) -> Result<()> {
        for (offsets, level) in self.levels.iter_mut().zip(&plan.sizes.levels) {
            let Level::Bound(name) = level else { unreachable!("only the bodies of scans have inner levels") };
            bindings.named_offsets(name).clone_into(offsets);
        }
        self.evaluate_sizes(plan, SizeSource::Run(bindings));
        self.check_sizes(plan)
    }

    /// Computes the sizes, once the levels have been set, and lays out the slots.
    ///
    /// Sizes saturate, so one that overflows leads to an allocation that fails.
    pub(super) fn evaluate_sizes(&mut self, plan: &Plan, source: SizeSource<'_>) {
        for &id in &plan.sizes.varying {
            self.sizes[id.0] = match (&plan.sizes.sizes[id.0], source) {
                (Size::Sum(terms), _) => self.polynomial(terms),
                (Size::Level(level), _) => self[*level].last().copied().unwrap_or(0),
                (Size::Longest(level), _) => match (&plan.sizes.levels[level.0], source) {
                    (Level::Bound(name), SizeSource::Run(bindings)) => bindings.named_longest(name),
                    _ => longest_length(&self[*level]),
                },
                (Size::Apply(function, sizes), _) => function.apply(sizes.iter().map(|&size| self[size])),
                (Size::Bound(name), SizeSource::Run(bindings)) => bindings.named_size(name),
                (Size::Outer(size), SizeSource::Scan { outer, .. }) => outer[*size],
                (Size::Active, SizeSource::Scan { active, .. }) => active,
                (size, _) => unreachable!("{size:?} has no meaning here"),
            };
        }
        let gap = if self.checks_arena { AlignedBytes::ALIGN } else { 0 };
        for slot in 0..plan.slots.len() {
            let end = self.slot_end(plan, slot).saturating_add(gap);
            self.slot_offsets[slot + 1] = end.checked_next_multiple_of(AlignedBytes::ALIGN).unwrap_or(usize::MAX);
        }
    }

    /// The value of a sum of terms, or zero if that is negative.
    #[inline]
    fn polynomial(&self, terms: &[Term]) -> usize {
        let mut added = 0usize;
        let mut subtracted = 0usize;
        for Term { coefficient, factors } in terms {
            let magnitude = usize::try_from(coefficient.unsigned_abs()).unwrap_or(usize::MAX);
            let term = factors.iter().fold(magnitude, |term, &factor| term.saturating_mul(self[factor]));
            let side = if *coefficient < 0 { &mut subtracted } else { &mut added };
            *side = side.saturating_add(term);
        }
        if added == usize::MAX { added } else { added.saturating_sub(subtracted) }
    }

    /// Where the largest buffer of a slot ends in the arena.
    #[inline]
    fn slot_end(&self, plan: &Plan, slot: usize) -> usize {
        self.slot_offsets[slot].saturating_add(plan.slots[slot].iter().map(|&bytes| self[bytes]).max().unwrap_or(0))
    }

    /// Runs the plan's checks on the sizes that have been evaluated.
    pub(super) fn check_sizes(&self, plan: &Plan) -> Result<()> {
        plan.checks.iter().try_for_each(|planned| {
            let offsets = |side: usize| planned.levels[side].map_or(&[][..], |level| &self[level]);
            planned.check.run_on(planned.sizes.map(|size| self[size]), offsets)
        })
    }

    /// The size of the arena that the evaluated sizes need.
    pub(super) fn arena_bytes(&self) -> usize {
        self.slot_offsets[self.slot_offsets.len() - 1]
    }

    /// Gives each buffer its address. The caller's memory may be longer than a buffer needs.
    pub(super) fn bind(&mut self, plan: &Plan, arena: RawBuffer, params: &[RawBuffer], results: &[RawBuffer]) {
        self.arena = arena;
        for (bound, buffer) in self.buffers.iter_mut().zip(&plan.buffers) {
            let (memory, start) = match &buffer.storage {
                Storage::Slot(slot) => (arena, self.slot_offsets[*slot]),
                Storage::Param(param) | Storage::Scattered(param) => (params[*param], 0),
                Storage::Result(result) => (results[*result], 0),
                Storage::Constant(tensor) => (RawBuffer::read_only(tensor.as_bytes()), 0),
                Storage::Unassigned => continue,
            };
            *bound = if buffer.is_indexed { memory } else { memory.slice(start..start + self.sizes[buffer.bytes.0]) };
        }
    }

    /// Gives one parameter or result another address, if it has a buffer.
    #[inline]
    pub(super) fn rebind(&mut self, plan: &Plan, buffer: Option<BufferId>, memory: RawBuffer) {
        if let Some(buffer) = buffer {
            self.buffers[buffer.0] = memory.slice(0..self[plan.buffer(buffer).bytes]);
        }
    }

    #[inline]
    pub(super) fn buffer(&self, buffer: BufferId) -> RawBuffer {
        self.buffers[buffer.0]
    }

    /// Runs the plan's calls through `run_calls`.
    ///
    /// If the frame checks its arena, it first fills that with NaNs, so that reading what no call wrote shows in the
    /// results. Afterwards it panics if a call wrote in the gaps between the slots.
    ///
    /// # Safety
    /// The arena that the frame was last bound to must be alive, and nothing but `run_calls` may use it.
    #[inline(always)]
    pub(super) unsafe fn with_arena_check(&self, plan: &Plan, run_calls: impl FnOnce() -> Result<()>) -> Result<()> {
        const POISON: u8 = 0xff;

        if self.checks_arena {
            // SAFETY: the arena is alive, and the calls have not begun.
            unsafe { self.arena.write().fill(POISON) };
        }
        run_calls()?;
        if self.checks_arena {
            for slot in 0..plan.slots.len() {
                // SAFETY: the arena is alive, and the calls have ended.
                let gap = unsafe { self.arena.slice(self.slot_end(plan, slot)..self.slot_offsets[slot + 1]).read() };
                assert!(gap.iter().all(|&byte| byte == POISON), "a kernel wrote past the end of slot {slot}");
            }
        }
        Ok(())
    }
}

impl Index<SizeId> for Frame {
    type Output = usize;

    fn index(&self, size: SizeId) -> &usize {
        &self.sizes[size.0]
    }
}

impl Index<LevelId> for Frame {
    type Output = [usize];

    fn index(&self, level: LevelId) -> &[usize] {
        &self.levels[level.0]
    }
}
