//! From IR to plans.
//!
//! [`compile`] cuts a pruned program at its host ops into segments, and runs the passes on each. Then four steps
//! turn a segment's block into a [`Plan`]:
//!
//! | step | does |
//! | --- | --- |
//! | `lower` | chooses a kernel for each node, and makes a buffer for each value |
//! | `schedule` | sorts the kernel calls into stages, and finds the state that can be updated in place |
//! | `slots` | gives each intermediate buffer a slot of the arena |
//! | `verify` | checks the result, in debug builds and in tests |

mod arguments;
mod compiler;
mod host_program;
mod lower;
mod plan;
mod schedule;
mod sizes;
mod slots;
mod verify;

pub(crate) use self::arguments::{
    AttentionArgs, BroadcastKind, ChannelwiseArgs, GenericArgs, Im2colArgs, MatmulArgs, RegionArgs, RegionOperand,
    SequenceRows, WindowArgs, reduce_op,
};
pub(crate) use self::compiler::{Compilation, Observer, compile};
pub(crate) use self::host_program::{CompiledProgram, HostLoop, HostProgram, Phase, PhaseKind, Precomputed, Segment};
pub(crate) use self::plan::{
    Access, BufferId, Kernel, KernelCall, Label, Plan, Port, PrefetchedStack, ResultTarget, ScanArgs, ScanParam,
    ScanResult, Storage,
};
pub(crate) use self::sizes::{Level, LevelId, Size, SizeId, Term};
