//! What one thread needs in order to run kernels.

use rillgraph_kernels::{Isa, attention, matmul, region};

use super::load_balancer::ThreadTiming;
use super::recorder::Recorder;

/// One thread's scratch memory and measurements, which it keeps from run to run.
pub(super) struct ThreadState {
    pub(super) isa: Isa,
    pub(super) matmul_scratch: matmul::Scratch,
    pub(super) region_scratch: region::Scratch,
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
            region_scratch: region::Scratch::default(),
            attention_scratch: attention::Scratch::default(),
            recorder,
            timing: ThreadTiming::default(),
        }
    }
}
