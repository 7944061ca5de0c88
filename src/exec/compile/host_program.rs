//! A compiled program: segments with their plans, and the host ops between them.

use std::sync::{Arc, Mutex};

use super::plan::Plan;
use crate::exec::request::{PrunedProgram, SizeCheck};
use crate::exec::scope::VersionedTensor;
use crate::ir::ops::{Merge, Role, Rounds, Sizing, Yield};
use crate::ir::{Type, Value};
use crate::origin::Origin;
use crate::tensor::{Packing, Tensor};

/// All that compiling a request gives.
pub(crate) struct CompiledProgram {
    pub(crate) pruned: PrunedProgram,
    /// Takes the declarations. The new tensors that it gives are the fetches, and then the `created_state`.
    pub(crate) host_program: HostProgram,
    /// The names of the state that is updated without being read, and so cannot be written in place.
    pub(crate) created_state: Vec<String>,
}

/// A compiled block: some early phases, and a final segment that gives its results.
///
/// Only the final segment writes state, so a failure before it changes nothing. A block without host ops, which is
/// the usual case, has no early phases.
pub(crate) struct HostProgram {
    /// The parameters that the early phases read, each with its index.
    pub(crate) early_params: Vec<(usize, Value)>,
    pub(crate) early_phases: Vec<Phase>,
    /// The values that outlive the early phases. First come those that the final segment takes after the block's
    /// parameters, and then any that go [straight to the caller](super::Compilation::bypassing_results).
    pub(crate) early_results: Vec<Value>,
    pub(crate) final_segment: Segment,
}

/// A segment or a host op, with the values that it takes and gives.
pub(crate) struct Phase {
    pub(crate) kind: PhaseKind,
    pub(crate) inputs: Vec<Value>,
    pub(crate) outputs: Vec<Value>,
    /// Those of its inputs and outputs that no later phase reads, so that they can be freed.
    pub(crate) last_uses: Vec<Value>,
}

pub(crate) enum PhaseKind {
    Segment(Box<Segment>),
    /// Defines a size from data.
    Sizing(Sizing, Origin),
    Loop(Box<HostLoop>),
    /// Merges each operand, which has this type, over all replicas.
    Collective(Vec<(Merge, Type)>),
}

/// A compiled `while` or `cond`.
pub(crate) struct HostLoop {
    pub(crate) rounds: Rounds,
    pub(crate) body: HostProgram,
    /// The role of each operand.
    pub(crate) roles: Vec<Role>,
    /// For each operand, whether it is a carry that the body writes over.
    pub(crate) overwrites: Vec<bool>,
    /// How each result is yielded, with its type in the body.
    pub(crate) results: Vec<(Yield, Type)>,
}

/// A compiled block without host ops.
pub(crate) struct Segment {
    /// Its number among all segments of the compiled program.
    pub(crate) index: usize,
    /// How many parameters the caller gives. The precomputed values are numbered after these.
    pub(crate) param_count: usize,
    /// The checks of the block as it was written, so that optimising away an op does not hide its error.
    pub(crate) checks: Vec<SizeCheck>,
    pub(crate) precompute_plans: Vec<PrecomputePlan>,
    pub(crate) main_plan: Plan,
    /// Whether it has sizes that a host op defines, so that the feeds alone do not tell how much memory it needs.
    pub(crate) has_computed_sizes: bool,
}

impl Segment {
    /// Its plans, in the order in which they run.
    pub(crate) fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.precompute_plans.iter().map(|precompute| &precompute.plan).chain([&self.main_plan])
    }
}

/// Computes values that stay the same over many calls of a segment, such as prepacked weights. The later plans of
/// the segment take its results as further parameters.
pub(crate) struct PrecomputePlan {
    pub(crate) plan: Plan,
    /// The first results, which the plan takes as its last parameters. They need no kernel call, and may take the place
    /// of their source.
    pub(crate) weights: Vec<PrepackedWeight>,
    /// The indices of the parameters that it reads. It runs again when one of those has changed.
    pub(crate) sources: Vec<usize>,
    /// If its results stay valid from run to run, the latest ones. All threads that use the compiled program share
    /// these, so that there is one copy of the prepacked weights.
    pub(crate) shared_results: Option<Mutex<Option<Arc<Precomputed>>>>,
}

/// A weight whose prepacked form has just its elements, in another order.
pub(crate) struct PrepackedWeight {
    pub(crate) source: WeightSource,
    /// If the weight is one of several equal parts of its source, its index and their number.
    pub(crate) part: Option<[usize; 2]>,
    pub(crate) packing: Packing,
}

pub(crate) enum WeightSource {
    /// The parameter with this index.
    Param(usize),
    Constant(Tensor),
}

/// The results of a [`PrecomputePlan`].
pub(crate) struct Precomputed {
    /// The versions that its sources had, followed by the id of the run if the results are valid only within it.
    pub(crate) versions: Vec<u64>,
    pub(crate) results: Vec<VersionedTensor>,
}
