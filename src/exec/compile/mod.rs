//! From IR to plans.
//!
//! [`compile`] cuts a pruned program at its host ops into segments, and runs the passes on each. Then five steps
//! turn a segment's block into a [`Plan`]:
//!
//! | step | does |
//! | --- | --- |
//! | `lower` | chooses a kernel for each node, and makes a buffer for each value |
//! | `early_checks` | checks the indices of gradients before the backward pass, so that state need not wait for it |
//! | `schedule` | sorts the kernel calls into stages, and finds the state that can be updated in place |
//! | `slots` | gives each intermediate buffer a slot of the arena |
//! | `verify` | checks the result, in debug builds and in tests |

mod arguments;
mod compiler;
mod early_checks;
mod host_program;
mod lower;
mod plan;
mod precompute;
mod scatter;
mod schedule;
mod sizes;
mod slots;
mod verify;

pub(crate) use self::arguments::{
    AttentionArgs, BroadcastKind, CachedAttentionArgs, ChannelwiseArgs, Col2imArgs, CustomArgs, GenericArgs,
    Im2colArgs, MatmulArgs, PlanarArgs, RegionArgs, RegionOperand, RowMap, SequenceRows, TensorLayout, WindowArgs,
    element_kind, reduce_op,
};
pub(crate) use self::compiler::{Compilation, Observer, compile};
pub(crate) use self::host_program::{
    CompiledProgram, HostLoop, HostProgram, Phase, PhaseKind, Precomputed, Segment, WeightSource,
};
pub(crate) use self::plan::{
    Access, BufferId, Kernel, KernelCall, Label, Plan, Port, PrefetchedStack, ResultTarget, ScanArgs, ScanParam,
    ScanResult, Storage,
};
pub(crate) use self::sizes::{Level, LevelId, Size, SizeId, Term};
