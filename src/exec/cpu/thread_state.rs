//! What one thread needs in order to run kernels.

use rillgraph_kernels::window::{col2im, planar};
use rillgraph_kernels::{Isa, attention, matmul, region};

use super::load_balancer::ThreadTiming;
use super::recorder::Recorder;

/// One thread's scratch memory and measurements, which it keeps from run to run.
pub(super) struct ThreadState {
    pub(super) isa: Isa,
    pub(super) matmul_scratch: matmul::Scratch,
    pub(super) region_scratch: RegionScratch,
    pub(super) col2im_scratch: col2im::Scratch,
    pub(super) planar_scratch: planar::Scratch,
    pub(super) attention_scratch: attention::Scratch,
    /// Present while a profile is being taken.
    pub(super) recorder: Option<Recorder>,
    pub(super) timing: ThreadTiming,
}

impl ThreadState {
    pub(super) fn new(isa: Isa, recorder: Option<Recorder>) -> Self {
        Self {
            isa,
            matmul_scratch: matmul::Scratch::default(),
            region_scratch: RegionScratch::default(),
            col2im_scratch: col2im::Scratch::default(),
            planar_scratch: planar::Scratch::default(),
            attention_scratch: attention::Scratch::default(),
            recorder,
            timing: ThreadTiming::default(),
        }
    }
}

/// One thread's working memory for regions.
pub(crate) struct RegionScratch {
    pub(super) kernel: region::Scratch,
    /// For each row map in turn, the operand's row for each row of a block.
    pub(super) listed_rows: Vec<usize>,
}

impl RegionScratch {
    /// How many rows of a region with stretched operands are listed at a time.
    pub(super) const LISTED_ROWS: usize = 512;
}

impl Default for RegionScratch {
    fn default() -> Self {
        Self { kernel: region::Scratch::default(), listed_rows: Vec::with_capacity(8 * Self::LISTED_ROWS) }
    }
}
