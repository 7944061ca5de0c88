//! Running a plan on the CPU.
//!
//! [`CpuBackend::run`] evaluates the plan's sizes into a `Frame`, which also holds the address of each buffer. It then
//! runs the kernel calls on the caller's thread or, if the work is large enough, through the `Scheduler`. Either way,
//! `dispatch::run_call` hands an `Invocation` to a kernel in `fast` or `generic`, or to `scan`.
//!
//! Kernels reach their buffers through raw addresses, because several threads write different parts of one buffer at
//! once. `invocation` says why that is sound. `CpuBackend::run` is the safe wrapper: it borrows all the memory involved
//! until every thread is done.

mod arena;
mod backend;
mod budget;
mod cursor;
mod dispatch;
mod fast;
mod frame;
mod generic;
mod invocation;
mod load_balancer;
mod pages;
mod part;
mod raw_buffer;
mod recorder;
mod rollback;
mod scan;
mod scheduler;
mod tasks;
mod team;
mod thread_state;
mod transfer;
mod undo;
mod wait;

pub(crate) use self::backend::{Argument, CpuBackend, PlanRun, PlanState, new_result_bytes, working_bytes, zeros};
pub(crate) use self::budget::{Charge, MemoryBudget, SharedBudget};
pub(crate) use self::pages::PagedCache;
pub(crate) use self::recorder::{CallTotal, Recorder};
pub(crate) use self::scheduler::thread_pool;
