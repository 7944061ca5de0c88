//! Running matmuls and convolutions with their epilogues, and prepacking weights.

use std::ops::Range;

use rillgraph_kernels::matmul::winograd::{Patches, TERMS};
use rillgraph_kernels::matmul::{
    self, COLUMN_MULTIPLE, Epilogue, Im2colRows, Operand, PrefetchQueue, ROW_MULTIPLE, RightOperand, Sink, packed_width,
};
use rillgraph_kernels::window::Im2col;
use rillgraph_kernels::{ElementKind, Isa, View, region};

use super::geometry::geometry_in;
use super::region::operand_rows;
use crate::exec::compile::{Im2colArgs, MatmulArgs, RegionArgs, WindowArgs};
use crate::exec::cpu::frame::Frame;
use crate::exec::cpu::invocation::Invocation;
use crate::exec::cpu::part::Part;
use crate::exec::cpu::thread_state::ThreadState;
use crate::ir::ops::RightLayout;
use crate::tensor::{elements, elements_mut};

/// Outside a scan, prepacked weights with this many floats have probably left the cache since they were last used.
const COLD_FLOATS: usize = 32 * 1024;

/// Prepacks a right operand. Threads divide its columns between them.
pub(crate) fn pack(invocation: &Invocation<'_>, transposed: bool, shape: [usize; 2], isa: Isa) {
    let matrix = Operand::new(invocation.matrix(invocation.call.inputs[0], ElementKind::F32, 0, shape), transposed);
    let [depth, cols] = matrix.shape();
    let share = invocation.part.share_of(cols, COLUMN_MULTIPLE);
    let byte_offset = |col: usize| packed_width(col) * depth * size_of::<f32>();
    invocation.with_output(byte_offset(share.start)..byte_offset(share.end), |out| {
        matmul::pack(isa, matrix.cols(share), elements_mut(out));
    });
}

/// The floating-point operations of a whole call, for a profile.
pub(crate) fn flops(frame: &Frame, args: &MatmulArgs) -> usize {
    let sizes = [args.batch, args.rows, args.depth, args.cols];
    let flops = sizes.iter().fold(2, |flops, &size| frame[size].saturating_mul(flops));
    // Winograd's method is counted as the 3×3 convolution that it replaces.
    if args.im2col.as_ref().is_some_and(|im2col| im2col.is_winograd) { flops / TERMS * 9 } else { flops }
}

pub(crate) fn run(invocation: &Invocation<'_>, args: &MatmulArgs, thread: &mut ThreadState) {
    if let Some(Im2colArgs { window, is_winograd: true }) = args.im2col.as_deref() {
        return run_winograd(invocation, args, window, thread);
    }
    let frame = invocation.frame;
    let batch = frame[args.batch];
    // Threads take whole matrices if there are enough, and otherwise each takes a block of every matrix.
    let (matrices, part_of_matrix) = match invocation.part {
        part if batch >= part.count => (part.share_of(batch, 1), Part::WHOLE),
        part => (0..batch, part),
    };
    let block = OutputBlock::of_part(part_of_matrix, args.layout.right, frame[args.rows], frame[args.cols]);
    if !block.rows.is_empty() && !block.cols.is_empty() {
        matrices.for_each(|matrix| multiply(invocation, args, matrix, block.clone(), thread));
    }
}

/// Some rows and columns of a matmul's product.
#[derive(Clone)]
struct OutputBlock {
    rows: Range<usize>,
    cols: Range<usize>,
}

impl OutputBlock {
    /// The block that a part computes of a product with this shape.
    ///
    /// If the rows are divided, every part reads the whole right operand, and packs it unless it is prepacked. If the
    /// columns are divided, every part reads the whole left one. This chooses what repeats less work.
    #[inline]
    fn of_part(part: Part, right: RightLayout, rows: usize, cols: usize) -> Self {
        let is_wide = cols >= COLUMN_MULTIPLE * part.count && 4 * rows <= cols;
        match right {
            RightLayout::Packed(_) if is_wide || rows < 4 * ROW_MULTIPLE * part.count => {
                Self { rows: 0..rows, cols: part.share_of(cols, COLUMN_MULTIPLE) }
            }
            RightLayout::Plain | RightLayout::Transposed if cols > rows => {
                Self { rows: 0..rows, cols: part.share_of(cols, packed_width(1)) }
            }
            _ => Self { rows: part.share_of(rows, ROW_MULTIPLE), cols: 0..cols },
        }
    }
}

/// Computes a block of the product with the index `matrix` in the batch.
#[inline]
fn multiply(
    invocation: &Invocation<'_>,
    args: &MatmulArgs,
    matrix: usize,
    block: OutputBlock,
    thread: &mut ThreadState,
) {
    let Invocation { frame, call, .. } = *invocation;
    let ThreadState { isa, matmul_scratch, region_scratch, .. } = thread;
    let [rows, depth, cols] = [args.rows, args.depth, args.cols].map(|size| frame[size]);
    let view =
        |access, shape: [usize; 2]| invocation.matrix(access, ElementKind::F32, matrix * shape[0] * shape[1], shape);
    let operand = |input: usize, [rows, cols]: [usize; 2], transposed: bool| {
        Operand::new(view(call.inputs[input], if transposed { [cols, rows] } else { [rows, cols] }), transposed)
    };
    let right = match args.layout.right {
        RightLayout::Packed(_) if call.label.in_loop || depth * cols < COLD_FLOATS => {
            RightOperand::Packed(elements(invocation.input(1)), [depth, cols])
        }
        RightLayout::Packed(_) => RightOperand::PackedCold(elements(invocation.input(1)), [depth, cols]),
        layout => RightOperand::Unpacked(operand(1, [depth, cols], layout == RightLayout::Transposed)),
    };
    let right = right.cols(block.cols.clone());

    let first_row = block.rows.start;
    let mut epilogue = args.epilogue.as_ref().map(|region| RegionEpilogue {
        operands: EpilogueOperands { invocation, region, total_rows: rows, first_row, first_col: block.cols.start },
        isa: *isa,
        scratch: region_scratch,
    });
    let sink = match &mut epilogue {
        Some(epilogue) => Sink::Epilogue(epilogue),
        None => Sink::Overwrite(view(call.outputs[0], [rows, cols]).rows(block.rows.clone()).cols(block.cols)),
    };

    let transposed = args.layout.transpose_left;
    match args.im2col.as_deref() {
        None => {
            matmul::matmul(*isa, operand(0, [rows, depth], transposed).rows(block.rows), right, sink, matmul_scratch)
        }
        Some(Im2colArgs { window, .. }) => {
            let im2col = Im2col { geometry: &geometry_in(frame, window), x: elements(invocation.input(0)) };
            let left = Im2colRows { im2col, transposed, first_row, shape: [block.rows.len(), depth] };
            matmul::matmul_im2col(*isa, left, right, sink, matmul_scratch);
        }
    }
}

/// Runs a convolution, or the gradient of its weights, by Winograd's method.
fn run_winograd(invocation: &Invocation<'_>, args: &MatmulArgs, window: &WindowArgs, thread: &mut ThreadState) {
    let Invocation { frame, call, part, .. } = *invocation;
    let ThreadState { isa, matmul_scratch, region_scratch, .. } = thread;
    let [rows, depth, cols] = [args.rows, args.depth, args.cols].map(|size| frame[size]);
    let im2col = Im2col { geometry: &geometry_in(frame, window), x: elements(invocation.input(0)) };
    let output = || invocation.matrix(call.outputs[0], ElementKind::F32, 0, [rows, cols]);

    if args.layout.transpose_left {
        assert!(args.epilogue.is_none(), "only another matmul reads the gradient's terms");
        // Each row of four terms shares a part of the input transform, so those stay together if threads are few.
        let terms = part.share_of(TERMS, if part.count <= 4 { 4 } else { 1 });
        let dy = invocation.matrix(call.inputs[1], ElementKind::F32, 0, [depth, cols]);
        return Patches::new(im2col, depth).weight_gradient(*isa, terms, dy, output(), matmul_scratch);
    }

    let patches = Patches::new(im2col, rows);
    // The rows of this block count patches, and not window positions.
    let block = OutputBlock::of_part(part, args.layout.right, patches.count(), cols);
    let mut epilogue = args.epilogue.as_ref().map(|region| RegionEpilogue {
        operands: EpilogueOperands { invocation, region, total_rows: rows, first_row: 0, first_col: block.cols.start },
        isa: *isa,
        scratch: region_scratch,
    });
    let sink = match &mut epilogue {
        Some(epilogue) => Sink::Epilogue(epilogue),
        None => Sink::Overwrite(output().cols(block.cols.clone())),
    };
    let weights = &elements(invocation.input(1))[block.cols.start * depth..];
    patches.convolve(*isa, block.rows, weights, block.cols.len(), sink, matmul_scratch);
}

/// Runs a region on each block of a product, as the matmul kernel finishes it.
struct RegionEpilogue<'a> {
    operands: EpilogueOperands<'a>,
    isa: Isa,
    scratch: &'a mut region::Scratch,
}

/// The operands of an epilogue. The kernel numbers rows and columns from the corner of this thread's part.
struct EpilogueOperands<'a> {
    invocation: &'a Invocation<'a>,
    region: &'a RegionArgs,
    total_rows: usize,
    first_row: usize,
    first_col: usize,
}

impl<'a> EpilogueOperands<'a> {
    /// What a block needs of the region's operand with this index. Operand 0 is the product, which has no buffer.
    #[inline(always)]
    fn view(&self, index: usize, block: &OutputBlock) -> View<'a> {
        let Self { invocation, region, total_rows, first_row, first_col } = *self;
        let operand = region.operands[index];
        // The call has the matmul's two operands where the region has their one product.
        let access = invocation.call.access(index + 1);
        let rows = first_row + block.rows.start..first_row + block.rows.end;
        let view = operand_rows(invocation, access, operand, total_rows, rows);
        if operand.broadcast.has_columns() {
            view.cols(first_col + block.cols.start..first_col + block.cols.end)
        } else {
            view
        }
    }
}

impl Epilogue for RegionEpilogue<'_> {
    fn prefetch(&self, rows: Range<usize>, cols: Range<usize>, queue: &mut PrefetchQueue) {
        let EpilogueOperands { invocation, region, .. } = self.operands;
        // A scan prefetches its own rows.
        if invocation.call.label.in_loop {
            return;
        }
        let block = OutputBlock { rows, cols };
        let buffer = |index: usize| invocation.buffer(invocation.call.access(index + 1));
        for index in 1..region.operands.len() {
            if !(1..index).any(|earlier| buffer(earlier).aliases(buffer(index))) {
                queue.push(self.operands.view(index, &block));
            }
        }
    }

    fn apply(&mut self, rows: Range<usize>, cols: Range<usize>, product: View<'_>) {
        let Self { operands, isa, scratch } = self;
        let block = OutputBlock { rows, cols };
        let [height, width] = product.shape();
        let operand = |index: usize| if index == 0 { product } else { operands.view(index, &block) };
        operands.region.program.run(*isa, height, &[width], operand, scratch);
    }
}
