//! What a caller asks of a run: feeds and fetches, the part of the program that they need, the sizes that the feeds
//! bind, and batches from readers. The executors and the reference interpreter share all of this.

mod assumptions;
mod bindings;
mod declared;
mod feeds;
mod fetches;
mod pruned;
mod readers;
mod size_check;
mod strict;

pub(crate) use self::bindings::{Bindings, longest_length};
pub(crate) use self::declared::{Declared, require_state};
pub(crate) use self::feeds::{Feed, FeedList, Request};
pub use self::fetches::{Fetches, NO_FEEDS, NO_FETCHES};
pub(crate) use self::pruned::PrunedProgram;
pub(crate) use self::readers::Batches;
pub(crate) use self::size_check::SizeCheck;
pub(crate) use self::strict::require_exact_state;
