//! The processes of a job, and what they do together.
//!
//! Whatever ranks do together starts with a *rendezvous*, at which each sends all others a few tensors. A rank that has
//! failed goes to the next rendezvous with its error message instead. So all ranks fail at the same point, and none
//! waits for ever.

mod collectives;
mod rendezvous;
mod start;
mod state;
mod transport;
mod wire;

pub(super) use self::collectives::Reduced;
pub(crate) use self::rendezvous::Ranks;
pub(super) use self::start::Signature;
pub(crate) use self::transport::Transport;
