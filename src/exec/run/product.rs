//! Running f32 matrix products, and packing their operands.

use std::ops::Range;

use rillgraph_kernels::matmul::winograd::{Patches, TERMS};
use rillgraph_kernels::matmul::{
    self, COLUMN_MULTIPLE, Epilogue, Im2colRows, Operand, PrefetchQueue, ROW_MULTIPLE, RightOperand, Sink, packed_width,
};
use rillgraph_kernels::window::Im2col;
use rillgraph_kernels::{ElementKind, Isa, View, region};

use super::call::{Call, Part, Worker};
use super::region::operand_rows;
use super::window::geometry;
use crate::exec::plan::{Product, RegionCall, Spacing, Window};
use crate::ir::ops::RightLayout;
use crate::tensor::{elements, elements_mut};

/// Outside a loop, packed weights of so many floats have probably left the cache since their last use.
const COLD_FLOATS: usize = 32 * 1024;

pub(super) fn pack(call: &Call<'_>, transposed: bool, shape: [usize; 2], isa: Isa) {
    let b = Operand::new(call.matrix(call.step.inputs[0], ElementKind::F32, 0, shape), transposed);
    let [depth, cols] = b.shape();
    let share = call.part.of(cols, COLUMN_MULTIPLE);
    let [start, end] = [share.start, share.end].map(|col| packed_width(col) * depth * size_of::<f32>());
    call.with_output(start..end, |out| matmul::pack(isa, b.cols(share), elements_mut(out)));
}

pub(super) fn run(call: &Call<'_>, product: &Product, worker: &mut Worker) {
    let [count, rows, _, cols] = product.sizes.map(|size| call.frame[size]);
    if let Some((window, true)) = product.unfolds.as_deref() {
        return winograd(call, product, window, worker);
    }
    let (matrices, part) = match call.part {
        part if count >= part.count => (part.of(count, 1), Part::WHOLE),
        part => (0..count, part),
    };
    let block = share(part, product.layout.right, [rows, cols]);
    if !block.iter().any(Range::is_empty) {
        matrices.for_each(|matrix| multiply(call, product, matrix, block.clone(), worker));
    }
}

/// Each part reads all of one operand, and packs what it reads of the right one.
#[inline]
fn share(part: Part, right: RightLayout, [rows, cols]: [usize; 2]) -> [Range<usize>; 2] {
    let is_wide = cols >= COLUMN_MULTIPLE * part.count && 4 * rows <= cols;
    match right {
        RightLayout::Packed(_) if is_wide || rows < 4 * ROW_MULTIPLE * part.count => {
            [0..rows, part.of(cols, COLUMN_MULTIPLE)]
        }
        RightLayout::Plain | RightLayout::Transposed if cols > rows => [0..rows, part.of(cols, packed_width(1))],
        _ => [part.of(rows, ROW_MULTIPLE), 0..cols],
    }
}

/// Computes a block of one product of the stack.
#[inline]
fn multiply(call: &Call<'_>, product: &Product, matrix: usize, [is, js]: [Range<usize>; 2], worker: &mut Worker) {
    let Worker { isa, products, regions, .. } = worker;
    let (step, [_, rows, depth, cols]) = (call.step, product.sizes.map(|size| call.frame[size]));
    let view = |access, shape: [usize; 2]| call.matrix(access, ElementKind::F32, matrix * shape[0] * shape[1], shape);
    let factor = |input: usize, [rows, cols]: [usize; 2], transposed: bool| {
        Operand::new(view(step.inputs[input], if transposed { [cols, rows] } else { [rows, cols] }), transposed)
    };
    let b = match product.layout.right {
        RightLayout::Packed(_) if step.label.in_loop || depth * cols < COLD_FLOATS => {
            RightOperand::Packed(elements(call.input(1)), [depth, cols])
        }
        RightLayout::Packed(_) => RightOperand::PackedCold(elements(call.input(1)), [depth, cols]),
        layout => RightOperand::Unpacked(factor(1, [depth, cols], layout == RightLayout::Transposed)),
    }
    .cols(js.clone());

    let (corner, transposed) = ([is.start, js.start], product.layout.transpose_left);
    let blocks = product.epilogue.as_ref().map(|epilogue| Blocks { call, epilogue, rows, corner, isa: *isa });
    let mut finish = blocks.map(|blocks| Finish(blocks, regions));
    let sink = match &mut finish {
        Some(finish) => Sink::Epilogue(finish),
        None => Sink::Overwrite(view(step.outputs[0], [rows, cols]).rows(is.clone()).cols(js)),
    };
    let Some((Window { window_axes, shape }, _)) = product.unfolds.as_deref() else {
        return matmul::matmul(*isa, factor(0, [rows, depth], transposed).rows(is), b, sink, products);
    };
    let im2col =
        Im2col { geometry: &geometry(window_axes, |axis| call.frame[shape[axis]]), x: elements(call.input(0)) };
    matmul::matmul_im2col(
        *isa,
        Im2colRows { im2col, transposed, first_row: is.start, shape: [is.len(), depth] },
        b,
        sink,
        products,
    );
}

fn winograd(call: &Call<'_>, product: &Product, Window { window_axes, shape }: &Window, worker: &mut Worker) {
    let (Worker { isa, products, regions, .. }, step) = (worker, call.step);
    let [_, rows, depth, cols] = product.sizes.map(|size| call.frame[size]);
    let im2col =
        Im2col { geometry: &geometry(window_axes, |axis| call.frame[shape[axis]]), x: elements(call.input(0)) };
    let output = || call.matrix(step.outputs[0], ElementKind::F32, 0, [rows, cols]);
    if product.layout.transpose_left {
        assert!(product.epilogue.is_none(), "only a product reads the terms");
        // The terms of a row of four share their sums.
        let terms = call.part.of(TERMS, if call.part.count <= 4 { 4 } else { 1 });
        let dy = call.matrix(step.inputs[1], ElementKind::F32, 0, [depth, cols]);
        return Patches::new(im2col, depth).weight_gradient(*isa, terms, dy, output(), products);
    }
    let all = Patches::new(im2col, rows);
    let [patches, js] = share(call.part, product.layout.right, [all.count(), cols]);
    let blocks =
        product.epilogue.as_ref().map(|epilogue| Blocks { call, epilogue, rows, corner: [0, js.start], isa: *isa });
    let mut finish = blocks.map(|blocks| Finish(blocks, regions));
    let sink =
        finish.as_mut().map_or_else(|| Sink::Overwrite(output().cols(js.clone())), |finish| Sink::Epilogue(finish));
    all.convolve(*isa, patches, &elements(call.input(1))[js.start * depth..], js.len(), sink, products);
}

/// Runs a region on the blocks of a product.
struct Finish<'a>(Blocks<'a>, &'a mut region::Scratch);

/// The operands of an epilogue, for the part of a product from `corner` on.
#[derive(Clone, Copy)]
struct Blocks<'a> {
    call: &'a Call<'a>,
    epilogue: &'a RegionCall,
    rows: usize,
    corner: [usize; 2],
    isa: Isa,
}

impl<'a> Blocks<'a> {
    /// What a block needs of an operand of the region other than the product.
    #[inline(always)]
    fn operand(&self, index: usize, [is, js]: &[Range<usize>; 2]) -> View<'a> {
        let (call, operand, [top, left]) = (self.call, self.epilogue.operands[index], self.corner);
        let view = operand_rows(call, call.step.access(index + 1), operand, self.rows, top + is.start..top + is.end);
        if matches!(operand.spacing, Spacing::Full | Spacing::Row) {
            view.cols(left + js.start..left + js.end)
        } else {
            view
        }
    }
}

impl Epilogue for Finish<'_> {
    fn prefetch(&self, rows: Range<usize>, cols: Range<usize>, prefetch_queue: &mut PrefetchQueue) {
        let block = [rows, cols];
        let Blocks { call, epilogue, .. } = self.0;
        // A loop fetches its own rows.
        for index in (1..epilogue.operands.len()).filter(|_| !call.step.label.in_loop) {
            let address = |index: usize| call.place(call.step.access(index + 1)).address(0);
            if (1..index).all(|earlier| address(earlier) != address(index)) {
                prefetch_queue.push(self.0.operand(index, &block));
            }
        }
    }

    fn apply(&mut self, rows: Range<usize>, cols: Range<usize>, sums: View<'_>) {
        let block = [rows, cols];
        let (Finish(blocks, scratch), [height, width]) = (self, sums.shape());
        let operand = |index: usize| if index == 0 { sums } else { blocks.operand(index, &block) };
        blocks.epilogue.region.run(blocks.isa, height, &[width], operand, scratch);
    }
}
