//! One part of one step, and the only door from kernels to a frame's memory.
//!
//! The accessors are sound because of three facts. A frame is bound to live memory while its steps
//! run. Steps that run together share no buffer that one of them writes, and only a region, which
//! uses views alone, and a scatter write over their own input. The parts of a step write different elements.

use std::ops::Range;

use rillgraph_kernels::{ElementKind, Isa, RowIndices, View, attention, matmul, region};

use super::frame::Frame;
use super::memory::Bytes;
use super::pace::Stint;
use crate::error::{ErrorKind, Result};
use crate::exec::plan::{Access, Kernel, Plan, Step};
use crate::exec::profile::Recorder;
use crate::tensor::elements;

/// What one thread needs to run steps.
pub(super) struct Worker {
    pub(super) isa: Isa,
    pub(super) products: matmul::Scratch,
    pub(super) regions: region::Scratch,
    pub(super) heads: attention::Scratch,
    pub(super) recorder: Option<Recorder>,
    pub(super) stint: Stint,
}

impl Worker {
    pub(super) fn new(isa: Isa) -> Self {
        let (products, regions, heads, stint) = Default::default();
        Self { isa, products, regions, heads, recorder: None, stint }
    }
}

/// One share of a step's work.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub(super) index: usize,
    pub(super) count: usize,
    /// Where it starts and ends, as fractions of the work.
    pub(super) bounds: [f64; 2],
}

impl Part {
    pub(super) const WHOLE: Part = Part { index: 0, count: 1, bounds: [0.0, 1.0] };

    pub(super) fn fraction(self) -> f64 {
        self.bounds[1] - self.bounds[0]
    }

    /// This share of `0..len`, cut at multiples of `grain`.
    #[inline]
    pub(super) fn of(self, len: usize, grain: usize) -> Range<usize> {
        if self.count == 1 {
            return 0..len;
        }
        let edge = |bound: f64| {
            if bound == 1.0 { len } else { len.min((bound * len as f64 / grain as f64 + 0.5) as usize * grain) }
        };
        edge(self.bounds[0])..edge(self.bounds[1])
    }
}

pub(super) struct Call<'a> {
    pub(super) plan: &'a Plan,
    pub(super) frame: &'a Frame,
    pub(super) step: &'a Step,
    /// In a loop, the row of a stack of steps that each running sequence is at.
    pub(super) picks: RowIndices<'a>,
    pub(super) part: Part,
}

impl<'a> Call<'a> {
    pub(super) fn run(&self, worker: &mut Worker) -> Result<()> {
        let step = self.step;
        // Without elements, an axis can be longer than any loop over it could last.
        if step.outputs.iter().all(|&output| self.place(output).len() == 0) && !step.can_fail {
            return Ok(());
        }
        let started = worker.recorder.as_ref().map(|_| std::time::Instant::now());
        match &step.kernel {
            &Kernel::Copy { row_bytes } => self.transfer(self.frame[row_bytes], |from, to| to.copy_from_slice(from)),
            &Kernel::Accumulate { dtype, row_bytes } => {
                self.transfer(self.frame[row_bytes], |from, to| super::plain::add_to(worker.isa, dtype, from, to));
            }
            &Kernel::Pack { transposed, shape } => super::product::pack(self, transposed, shape, worker.isa),
            Kernel::Region(region) => super::region::run(self, region, worker),
            Kernel::Product(product) => super::product::run(self, product, worker),
            Kernel::Channelwise(work) => super::window::run(self, &work.0, &work.1, worker.isa),
            Kernel::Loop(scan) => super::scan::run(self, scan, worker)?,
            Kernel::Attention(heads) => super::attention::run(self, heads, worker),
            &Kernel::Scatter { row_bytes } => self.scatter(self.frame[row_bytes]),
            Kernel::Plain(plain) => super::plain::run(self, plain, worker.isa).map_err(|error| match error.kind() {
                ErrorKind::Nan => error.at(step.label.origin),
                _ => error.in_op(step.label.op, step.label.origin),
            })?,
        }
        if let (Some(recorder), Some(started)) = (&mut worker.recorder, started) {
            recorder.record(&step.label, started, (self.part.index == 0).then(|| self.flops()));
        }
        Ok(())
    }

    fn flops(&self) -> usize {
        let Kernel::Product(product) = &self.step.kernel else { return 0 };
        let flops = product.sizes.iter().fold(2, |flops, &size| self.frame[size].saturating_mul(flops));
        // Winograd's method counts as what it replaces.
        if matches!(product.unfolds.as_deref(), Some((_, true))) { flops / matmul::winograd::TERMS * 9 } else { flops }
    }

    #[inline]
    pub(super) fn place(&self, access: Access) -> Bytes {
        self.frame.place(access.buffer)
    }

    #[inline]
    pub(super) fn is_picked(&self, access: Access) -> bool {
        self.plan.buffers[access.buffer.0].picked
    }

    /// All of an input that is not picked, and that no output overwrites.
    pub(super) fn input(&self, index: usize) -> &'a [u8] {
        // SAFETY: by the module's facts the memory lives, and nothing writes it during this step.
        unsafe { self.place(self.step.inputs[index]).read() }
    }

    /// Lends `write` some bytes of the only output, which must be this part's alone.
    pub(super) fn with_output<T>(&self, bytes: Range<usize>, write: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: by the module's facts the memory lives, and no other step or part uses it.
        write(unsafe { self.place(self.step.outputs[0]).part(bytes).write() })
    }

    /// An input or output as a matrix, which begins `skip` elements into the buffer.
    #[inline(always)]
    pub(super) fn matrix(&self, access: Access, cell: ElementKind, skip: usize, [rows, cols]: [usize; 2]) -> View<'a> {
        let (place, picked) = (self.place(access), self.is_picked(access));
        let rows = if picked { self.picks.bound() } else { rows };
        // SAFETY: by the module's facts the memory lives, and other threads neither write what this
        // part reads nor use what it writes. No reference to an output exists beside a view.
        let view = unsafe { place.part(skip * cell.size()..place.len()).view(cell, [rows, cols]) };
        if picked { view.index_rows(self.picks) } else { view }
    }

    /// Replaces rows of a table, which is copied first unless it is the output itself.
    fn scatter(&self, row_bytes: usize) {
        let (table, output) = (self.place(self.step.inputs[0]), self.place(self.step.outputs[0]));
        self.with_output(0..output.len(), |target| {
            if table.address(0) != output.address(0) {
                target.copy_from_slice(self.input(0));
            }
            let count = target.len() / row_bytes;
            for (&index, row) in elements::<i64>(self.input(1)).iter().zip(self.input(2).chunks(row_bytes)) {
                if let Some(index) = usize::try_from(index).ok().filter(|&index| index < count) {
                    target[index * row_bytes..][..row_bytes].copy_from_slice(row);
                }
            }
        });
    }

    /// Applies `apply` to corresponding stretches of the only input and output.
    fn transfer(&self, row_bytes: usize, apply: impl Fn(&[u8], &mut [u8])) {
        let (from, to) = (self.step.inputs[0], self.step.outputs[0]);
        let (source, picked) = (self.place(from), [self.is_picked(from), self.is_picked(to)]);
        let stretch = |from: usize, to: usize, len: usize| {
            // SAFETY: by the module's facts the memory lives, and nothing writes these bytes now.
            let source = unsafe { source.part(from..from + len).read() };
            self.with_output(to..to + len, |target| apply(source, target));
        };
        if picked == [false; 2] {
            let share = self.part.of(source.len(), rillgraph_kernels::AlignedBytes::ALIGN);
            return stretch(share.start, share.start, share.len());
        }
        for (row, &pick) in self.picks.rows().iter().enumerate() {
            let [from, to] = picked.map(|picked| if picked { pick } else { row } * row_bytes);
            stretch(from, to, row_bytes);
        }
    }
}
