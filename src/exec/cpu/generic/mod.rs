//! The generic kernels, which take any dtype. They run every op that has no fast kernel, or whose dtype has none.
//!
//! Each op implements `GenericKernel` in the file for its family.

mod ctc;
mod custom;
mod dispatch;
mod fourier;
mod index;
mod kernel;
mod movement;
mod nan;
mod narrow;
mod order;
mod reduce;
mod segment;
mod source;
mod suppression;
mod take;
mod window;

pub(super) use self::custom::run_custom;
pub(super) use self::dispatch::run;
pub(super) use self::index::check_indices_of;
pub(super) use self::kernel::sequence_of_row;
