//! Passes: IR in, IR out. None knows of threads or buffers.
//!
//! No pass lets the bits of a value depend on who else reads it, so a result is the same whatever
//! is fetched beside it. The exception is decomposed attention, which is not recognised across a host op.

mod advice;
mod annotations;
mod attention;
mod backward;
mod call;
mod convolve;
mod dataflow;
mod decompose;
#[cfg(feature = "formats")]
mod densify;
#[cfg(all(test, feature = "formats"))]
mod filetests;
mod fold;
mod fuse;
mod integer;
mod loops;
mod lower;
mod nan;
mod narrow;
mod phases;
mod precompute;
mod prune;
mod rewrite;
mod shard;
mod simplify;
mod specialize;
mod stream;
mod trim;
mod unpad;
mod user;

pub(crate) use self::annotations::drop_annotations;
pub use self::backward::{Backward, Gradients, append_backward};
#[cfg(feature = "formats")]
pub(crate) use self::dataflow::{Dataflow, Definition, FlowId, FlowValue};
#[cfg(feature = "formats")]
pub(crate) use self::densify::{densify, levels_of};
pub(crate) use self::fold::Evaluator;
pub(crate) use self::nan::check_for_nan;
pub(crate) use self::phases::{Phase, split_at_host_ops};
pub(crate) use self::precompute::{Constancy, split_precomputed};
pub(crate) use self::prune::prune;
pub(crate) use self::shard::{GlobalSize, Sharding, shard};
pub(crate) use self::specialize::specialize;
pub(crate) use self::stream::{CacheShape, StreamInputs, Streamed, stream};
#[cfg(feature = "formats")]
pub(crate) use self::trim::trimmed;
pub(crate) use self::trim::{drop_weights, keeping_updates};
pub use self::unpad::UnpadReport;
pub use self::user::Site;
use crate::error::Result;
use crate::ir::{Block, Op, verify};

/// Runs passes over a block without host ops, showing each result to an observer.
pub(crate) struct Pipeline<'a> {
    pub(crate) evaluator: Evaluator<'a>,
    /// For each parameter of the block, how long it keeps its value.
    pub(crate) constancy: &'a [Constancy],
    /// Whether the CPU multiplies `bf16` faster than f32.
    pub(crate) has_fast_bf16: bool,
    pub(crate) observer: &'a mut dyn FnMut(&'static str, &Block),
}

impl Pipeline<'_> {
    fn run(&mut self, name: &'static str, block: &mut Block, pass: impl FnOnce(&Block) -> Result<Block>) -> Result<()> {
        *block = prune(&pass(block)?);
        if cfg!(debug_assertions) {
            verify(block).map_err(|error| error.context(format_args!("after the pass {name}")))?;
        }
        (self.observer)(name, block);
        Ok(())
    }

    /// Finds the matmuls of quantised values. This comes first, while they are still as an importer has written them.
    fn find_integers(&mut self, mut block: Block) -> Result<Block> {
        if integer::has_byte_casts(&block) {
            self.run("find integer matmuls", &mut block, integer::find_integer_matmuls)?;
        }
        Ok(block)
    }

    /// Joins ops into larger ones that have kernels. This comes before softmax is decomposed.
    fn recognize(&mut self, mut block: Block) -> Result<Block> {
        let evaluator = self.evaluator;
        let simplify = |block: &Block| simplify::simplify_legal(block, evaluator);
        if attention::may_have_attention(&block) {
            self.run("simplify", &mut block, simplify)?;
            self.run("find attention", &mut block, attention::find_attention)?;
        }
        if block.any_op(&|op| matches!(op, Op::Attention(_) | Op::AttentionGrad(_))) {
            self.run("simplify", &mut block, simplify)?;
            self.run("compact attention", &mut block, attention::compact_attention)?;
        }
        Ok(block)
    }

    /// Leaves only ops that have kernels, and does nothing else.
    pub(crate) fn legalize(&mut self, block: Block) -> Result<Block> {
        let mut block = self.lower(block)?;
        self.run("isolate", &mut block, |block| Ok(fuse::isolate(block)))?;
        Ok(block)
    }

    /// Leaves only ops that have kernels, or that a region can compute.
    fn lower(&mut self, mut block: Block) -> Result<Block> {
        self.run("widen", &mut block, decompose::widen_halves)?;
        if !self.has_fast_bf16 && block.any_op(&Op::allows_bf16) {
            self.run("ignore bf16", &mut block, narrow::ignore_bf16)?;
        }
        self.run("lower", &mut block, lower::lower)?;
        if narrow::has_narrow_weights(&block) {
            self.run("narrow kernels", &mut block, narrow::choose_narrow_kernels)?;
        }
        self.run("decompose", &mut block, decompose::decompose)?;
        Ok(block)
    }

    /// Runs all passes, which leave only ops that have kernels and make the block fast.
    pub(crate) fn optimize(&mut self, block: Block) -> Result<Block> {
        let block = self.find_integers(block)?;
        let block = self.recognize(block)?;
        let mut block = self.lower(block)?;
        let Self { evaluator, constancy, .. } = *self;
        let simplify = |block: &Block| simplify::simplify(block, evaluator);
        self.run("simplify", &mut block, simplify)?;
        let depth = loop_depth(&block);
        if depth > 0 {
            self.run("split matmuls", &mut block, loops::split_matmuls)?;
            // Each round moves work out of one more loop.
            for _ in 0..depth {
                self.run("hoist", &mut block, loops::hoist)?;
                self.run("sink", &mut block, loops::sink)?;
            }
            self.run("merge matmuls", &mut block, loops::merge_matmuls)?;
            self.run("simplify", &mut block, simplify)?;
            self.run("carry sums", &mut block, loops::carry_sums)?;
        }
        if block.any_op(&|op| matches!(op, Op::Im2col(_) | Op::Col2im(_))) {
            self.run("convolve", &mut block, convolve::convolve)?;
        }
        self.run("pack", &mut block, |block| precompute::prepack_weights(block, constancy))?;
        if block.any_op(&|op| matches!(op, Op::PackNarrow(_))) {
            self.run("share tables", &mut block, narrow::share_tables)?;
        }
        self.run("fuse", &mut block, |block| Ok(fuse::fuse(block)))?;
        Ok(block)
    }
}

fn loop_depth(block: &Block) -> usize {
    let depth = |op: &Op| if let Op::Scan(scan) = op { 1 + loop_depth(&scan.body) } else { 0 };
    block.nodes.iter().map(|node| depth(&node.op)).max().unwrap_or(0)
}
