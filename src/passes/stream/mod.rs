//! Deriving the step-by-step form of a causal program.
//!
//! The program is cut in two. The *opening* computes what depends on no step, once for each sequence. The *step program*
//! takes only the new steps, and the state that stands for the earlier ones.
//!
//! | what looks back | its state |
//! | --- | --- |
//! | `positions` | the number of steps so far |
//! | a forward scan | its carries |
//! | a lookup at a bounded distance, as in a causal convolution | a carry with the last few rows |
//! | causal attention | a cache of keys and values |
//!
//! Every node keeps its arithmetic, so the results have the bits of one run over the whole sequence.

mod analysis;
mod axes;
mod branches;
mod forms;
mod mask;
mod offsets;
mod opening;
mod step;

use self::analysis::Analysis;
use self::axes::Axes;
use self::branches::inline_known_branches;
use super::{drop_annotations, prune};
use crate::error::Result;
use crate::ir::{Block, Graph, Value};

/// A program that has been cut for streaming. Both graphs begin with its declarations, in their order.
pub(crate) struct Streamed {
    /// Its last input has an empty row for the one sequence that is being opened.
    pub(crate) opening: Graph,
    /// The first value of each carry, then the static values, and then the keys and values of each static cache.
    pub(crate) opening_results: Vec<Value>,
    /// The positions of the user's inputs that the opening needs.
    pub(crate) static_inputs: Vec<usize>,
    pub(crate) step: Graph,
    /// The outputs for the wanted steps, and then the next value of each carry.
    pub(crate) step_results: Vec<Value>,
    pub(crate) inputs: StreamInputs,
    pub(crate) caches: Vec<CacheShape>,
    /// The most steps that the program's tables of positions allow.
    pub(crate) max_length: Option<usize>,
}

/// The positions of the step program's inputs among its declarations.
pub(crate) struct StreamInputs {
    /// Those of the user's inputs that have rows for the new steps, or that all sequences share.
    pub(crate) of_user: Vec<usize>,
    /// `i64[seqs]`: how many steps each sequence has had.
    pub(crate) past: usize,
    /// `i64[seqs/wanted]`: the new steps whose outputs are wanted, counted from each sequence's first new one.
    pub(crate) wanted: usize,
    /// `bool[longest, cached, 0]`, which only binds two sizes: the greatest length of a sequence with its new steps, and
    /// that of any cache.
    pub(crate) lengths: usize,
    /// The carries, each with one row for each sequence.
    pub(crate) carries: Vec<usize>,
    /// The *static* values, which the opening has computed for each sequence, and all its steps see.
    pub(crate) statics: Vec<usize>,
}

/// What the cache of an attention op holds.
#[derive(Clone, Copy)]
pub(crate) struct CacheShape {
    pub(crate) heads: usize,
    pub(crate) key_width: usize,
    pub(crate) value_width: usize,
    /// The most keys that a query sees.
    pub(crate) window: Option<usize>,
    /// Whether the opening fills it, for cross-attention. Otherwise each step adds to it.
    pub(crate) is_static: bool,
}

/// Cuts a program that has been pruned to `outputs`, or names the first op that is not causal.
pub(crate) fn stream(graph: &Graph, outputs: &[Value]) -> Result<Streamed> {
    let mut block = Block { results: outputs.to_vec(), ..graph.block.clone() };
    drop_annotations(&mut block);
    let mut block = prune(&block);
    inline_known_branches(&mut block);
    let block = prune(&block);
    let axes = Axes::of_outputs(graph, outputs)?;
    let analysis = Analysis::new(graph, &block, &axes)?;
    let opening = opening::build(graph, &analysis)?;
    step::build(graph, &analysis, opening)
}
