//! Running matmuls and convolutions with their epilogues, and prepacking weights.

use std::ops::Range;

use rillgraph_kernels::matmul::narrow;
use rillgraph_kernels::matmul::typed::{Matrix, Typed};
use rillgraph_kernels::matmul::winograd::{Patches, TERMS};
use rillgraph_kernels::matmul::{
    self, COLUMN_MULTIPLE, Epilogue, Im2colRows, Operand, PrefetchQueue, ROW_MULTIPLE, RightOperand, Sink, packed_width,
};
use rillgraph_kernels::window::Im2col;
use rillgraph_kernels::window::col2im::Col2im;
use rillgraph_kernels::{ElementKind, Isa, View};

use super::geometry::geometry_in;
use super::region::RegionOperands;
use super::tiling::{OutputBlock, Tiling};
use crate::exec::compile::{Access, Col2imArgs, Im2colArgs, MatmulArgs, RegionArgs, SizeId, WindowArgs, element_kind};
use crate::exec::cpu::frame::Frame;
use crate::exec::cpu::invocation::{Cooperation, Invocation};
use crate::exec::cpu::part::{Part, cut_at_multiples};
use crate::exec::cpu::raw_buffer::RawBuffer;
use crate::exec::cpu::thread_state::{RegionScratch, ThreadState};
use crate::ir::ops::{RightLayout, has_fast_kernels};
use crate::tensor::{elements, elements_mut};

/// Outside a scan, prepacked weights with this many floats have probably left the cache since they were last used.
const COLD_FLOATS: usize = 32 * 1024;

/// Prepacks a right operand. Threads divide its columns between them.
pub(crate) fn pack(invocation: &Invocation<'_>, transposed: bool, shape: [usize; 2], isa: Isa) {
    let matrix = Operand::new(invocation.matrix(invocation.call.inputs[0], ElementKind::F32, 0, shape), transposed);
    let (share, bytes) = packing_share(invocation.part, matrix);
    invocation.with_output(bytes, |out| matmul::pack(isa, matrix.cols(share), elements_mut(out)));
}

/// The columns that a part packs, and their bytes in the packed matrix.
fn packing_share(part: Part, matrix: Operand<'_>) -> (Range<usize>, Range<usize>) {
    let [depth, cols] = matrix.shape();
    let share = part.share_of(cols, COLUMN_MULTIPLE);
    let byte_offset = |col: usize| packed_width(col) * depth * size_of::<f32>();
    (share.clone(), byte_offset(share.start)..byte_offset(share.end))
}

/// The floating-point operations of a whole call, for a profile.
pub(crate) fn flops(frame: &Frame, args: &MatmulArgs) -> usize {
    let sizes = [args.batch, args.rows, args.depth, args.cols];
    let flops = sizes.iter().fold(2, |flops, &size| frame[size].saturating_mul(flops));
    // Winograd's method is counted as the 3×3 convolution that it replaces.
    if args.im2col.as_ref().is_some_and(|im2col| im2col.is_winograd) { flops / TERMS * 9 } else { flops }
}

pub(crate) fn run(invocation: &Invocation<'_>, args: &MatmulArgs, thread: &mut ThreadState) {
    if !has_fast_kernels(args.dtype) && !args.layout.is_of_bytes() {
        return run_typed(invocation, args, thread);
    }
    if let Some(Im2colArgs { window, is_winograd: true }) = args.im2col.as_deref() {
        return run_winograd(invocation, args, window, thread);
    }
    let Invocation { frame, part, cooperation, .. } = *invocation;
    let matrices = |index: usize| Matrices { invocation, args, index };
    let mut tiling = Tiling::of(frame, args);
    match cooperation {
        Cooperation::PacksInto(&memory) => return pack_together(matrices(0), memory, thread.isa),
        Cooperation::Packed(_) => tiling.is_packed = true,
        Cooperation::None | Cooperation::Leads(_) => {}
    }
    let batch = frame[args.batch];
    if batch < part.count || batch == 1 {
        let block = tiling.block_of(part);
        if !block.rows.is_empty() && !block.cols.is_empty() {
            (0..batch).for_each(|index| matrices(index).multiply(block.clone(), thread));
        }
        return;
    }
    // Threads take whole matrices if there are so many that the shares are then even enough.
    let multiple = if batch >= 8 * part.count { tiling.rows } else { ROW_MULTIPLE };
    for (index, rows) in cut_at_multiples(part.share_of(batch * tiling.rows, multiple), tiling.rows) {
        matrices(index).multiply(OutputBlock { rows, cols: 0..tiling.cols }, thread);
    }
}

/// Packs this part's share of a right operand, for all parts of the matmul to read in the next stage.
fn pack_together(matrices: Matrices<'_>, memory: RawBuffer, isa: Isa) {
    let RightOperand::Unpacked(matrix) = matrices.right() else { unreachable!("only a plain operand is packed") };
    let (share, bytes) = packing_share(matrices.invocation.part, matrix);
    // SAFETY: the scheduler keeps the memory alive for this call alone, and its parts have different ranges of it.
    matmul::pack(isa, matrix.cols(share), elements_mut(unsafe { memory.slice(bytes).write() }));
}

/// The operands of one matmul of a batch.
#[derive(Clone, Copy)]
struct Matrices<'a> {
    invocation: &'a Invocation<'a>,
    args: &'a MatmulArgs,
    index: usize,
}

impl<'a> Matrices<'a> {
    #[inline(always)]
    fn view(self, access: Access, kind: ElementKind, shape: [SizeId; 2]) -> View<'a> {
        let [rows, cols] = [self.invocation.frame[shape[0]], self.invocation.frame[shape[1]]];
        self.invocation.matrix(access, kind, self.index * rows * cols, [rows, cols])
    }

    #[inline(always)]
    fn operand(self, input: usize, [rows, cols]: [SizeId; 2], transposed: bool) -> Operand<'a> {
        let shape = if transposed { [cols, rows] } else { [rows, cols] };
        Operand::new(self.view(self.invocation.call.inputs[input], ElementKind::F32, shape), transposed)
    }

    #[inline(always)]
    fn left(self) -> Operand<'a> {
        self.operand(0, [self.args.rows, self.args.depth], self.args.layout.transpose_left)
    }

    #[inline(always)]
    fn right(self) -> RightOperand<'a> {
        let Self { invocation, args, .. } = self;
        let shape @ [depth, cols] = [invocation.frame[args.depth], invocation.frame[args.cols]];
        if let Cooperation::Packed(memory) = invocation.cooperation {
            // SAFETY: the scheduler keeps the memory alive, and nothing writes it in this stage.
            return RightOperand::Packed(elements(unsafe { memory.read() }), shape);
        }
        match args.layout.right {
            RightLayout::Packed(_) if invocation.call.label.in_loop || depth * cols < COLD_FLOATS => {
                RightOperand::Packed(elements(invocation.input(1)), shape)
            }
            RightLayout::Packed(_) => RightOperand::PackedCold(elements(invocation.input(1)), shape),
            RightLayout::Narrow(format, shape) => {
                let weights = narrow::Matrix::new(format, shape, elements(invocation.input(1)));
                RightOperand::Narrow(weights.allowing_bf16(args.layout.allows_bf16))
            }
            layout => {
                let matrix = self.operand(1, [args.depth, args.cols], layout == RightLayout::Transposed);
                if args.layout.allows_bf16 {
                    RightOperand::AllowingBf16(matrix)
                } else {
                    RightOperand::Unpacked(matrix)
                }
            }
        }
    }

    /// Computes a block of the product.
    #[inline]
    fn multiply(self, block: OutputBlock, thread: &mut ThreadState) {
        let Self { invocation, args, index } = self;
        let Invocation { frame, call, .. } = *invocation;
        let ThreadState { isa, matmul_scratch, region_scratch, .. } = thread;
        let right = self.right().cols(block.cols.clone());
        let corner = [block.rows.start, block.cols.start];
        let mut epilogue = args.epilogue.as_ref().map(|region| RegionEpilogue {
            invocation,
            region,
            corner,
            isa: *isa,
            scratch: region_scratch,
        });
        let sink = match &mut epilogue {
            Some(epilogue) => Sink::Epilogue(epilogue),
            None => {
                let kind = if args.layout.is_of_bytes() { ElementKind::I32 } else { ElementKind::F32 };
                let product = self.view(call.outputs[0], kind, [args.rows, args.cols]);
                Sink::Overwrite(product.rows(block.rows.clone()).cols(block.cols))
            }
        };
        match (args.im2col.as_deref(), right) {
            (_, RightOperand::Narrow(weights)) if args.layout.is_of_bytes() => {
                let left = self.view(call.inputs[0], ElementKind::U8, [args.rows, args.depth]);
                matmul::matmul_bytes(*isa, left.rows(block.rows), weights, sink, matmul_scratch);
            }
            (None, _) => matmul::matmul(*isa, self.left().rows(block.rows), right, sink, matmul_scratch),
            (Some(Im2colArgs { window, .. }), _) => {
                let images: &[f32] = elements(invocation.input(0));
                let x = &images[index * (images.len() / frame[args.batch])..];
                let left = Im2colRows {
                    im2col: Im2col { geometry: &geometry_in(frame, window), x },
                    transposed: args.layout.transpose_left,
                    first_row: block.rows.start,
                    shape: [block.rows.len(), frame[args.depth]],
                };
                matmul::matmul_im2col(*isa, left, right, sink, matmul_scratch);
            }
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
    let block = Tiling { rows: patches.count(), ..Tiling::of(frame, args) }.block_of(part);
    let mut epilogue = args.epilogue.as_ref().map(|region| RegionEpilogue {
        invocation,
        region,
        corner: [0, block.cols.start],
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

/// Runs a matmul in a dtype that has no tuned kernel. Threads divide the rows of all its matrices between them.
fn run_typed(invocation: &Invocation<'_>, args: &MatmulArgs, thread: &mut ThreadState) {
    let [batch, rows, depth, cols] = [args.batch, args.rows, args.depth, args.cols].map(|size| invocation.frame[size]);
    let a_strides = if args.layout.transpose_left { [1, rows] } else { [depth, 1] };
    let b_strides = if args.layout.right == RightLayout::Transposed { [1, depth] } else { [cols, 1] };
    let size = args.dtype.size();
    let operand = |input: usize, first: usize, strides| Matrix {
        bytes: invocation.input(input).get(first * size..).unwrap_or_default(),
        strides,
    };
    for (matrix, own) in cut_at_multiples(invocation.part.share_of(batch * rows, ROW_MULTIPLE), rows) {
        let a = operand(0, matrix * rows * depth + own.start * a_strides[0], a_strides);
        let b = operand(1, matrix * depth * cols, b_strides);
        let product = Typed { kind: element_kind(args.dtype), a, b, sizes: [own.len(), depth, cols] };
        let byte_offset = |row: usize| (matrix * rows + row) * cols * size;
        invocation.with_output(byte_offset(own.start)..byte_offset(own.end), |out| {
            product.multiply(thread.isa, out, &mut thread.matmul_scratch);
        });
    }
}

/// Runs a transposed convolution. Threads divide the slices of its images between them.
pub(crate) fn run_col2im(invocation: &Invocation<'_>, args: &Col2imArgs, thread: &mut ThreadState) {
    let frame = invocation.frame;
    let geometry = &geometry_in(frame, &args.window);
    let slices = frame[args.window.image_shape[0]] * geometry.slices();
    let slices_per_group = slices / frame[args.matmul.batch];
    let slice_bytes = geometry.pixels() / geometry.slices() * geometry.channels * size_of::<f32>();
    for (group, own) in cut_at_multiples(invocation.part.share_of(slices, 1), slices_per_group) {
        let matrices = Matrices { invocation, args: &args.matmul, index: group };
        let kernel = Col2im { geometry, y: matrices.left(), weights: matrices.right() };
        let byte_offset = |slice: usize| (group * slices_per_group + slice) * slice_bytes;
        invocation.with_output(byte_offset(own.start)..byte_offset(own.end), |out| {
            kernel.run(thread.isa, own, elements_mut(out), &mut thread.col2im_scratch, &mut thread.matmul_scratch);
        });
    }
}

/// Runs a region on each block of a product, as the matmul kernel finishes it.
struct RegionEpilogue<'a> {
    invocation: &'a Invocation<'a>,
    region: &'a RegionArgs,
    /// The first row and column of this thread's part, from which the kernel numbers those of its blocks.
    corner: [usize; 2],
    isa: Isa,
    scratch: &'a mut RegionScratch,
}

impl RegionEpilogue<'_> {
    #[inline(always)]
    fn in_whole_product(&self, rows: Range<usize>, cols: Range<usize>) -> [Range<usize>; 2] {
        let [top, left] = self.corner;
        [top + rows.start..top + rows.end, left + cols.start..left + cols.end]
    }
}

impl Epilogue for RegionEpilogue<'_> {
    fn prefetch(&self, rows: Range<usize>, cols: Range<usize>, queue: &mut PrefetchQueue) {
        let Self { invocation, region, .. } = *self;
        // A scan prefetches its own rows.
        if invocation.call.label.in_loop {
            return;
        }
        let [rows, cols] = self.in_whole_product(rows, cols);
        let operands = RegionOperands { invocation, region, product: Some(View::new(&[], [0, 0])) };
        let buffer = |index: usize| invocation.buffer(invocation.call.access(index + 1));
        for index in (1..region.operands.len()).filter(|&index| region.operands[index].broadcast.has_rows()) {
            if !(1..index).any(|earlier| buffer(earlier).aliases(buffer(index))) {
                queue.push(operands.view(index, rows.clone(), Some(cols.clone()), &[]));
            }
        }
    }

    fn apply(&mut self, rows: Range<usize>, cols: Range<usize>, product: View<'_>) {
        let [rows, cols] = self.in_whole_product(rows, cols);
        let operands = RegionOperands { invocation: self.invocation, region: self.region, product: Some(product) };
        operands.run(rows, Some(cols), self.isa, self.scratch);
    }
}
