//! What one thread needs in order to run kernels.

use rillgraph_kernels::window::{col2im, planar};
use rillgraph_kernels::{Isa, attention, matmul};

use super::fast::region::RegionScratch;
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
