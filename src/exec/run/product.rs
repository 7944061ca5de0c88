//! Running f32 matrix products, and packing their operands.

use std::ops::Range;

use rillgraph_kernels::matmul::{self, Ahead, COLUMN_GRAIN, Epilogue, Operand, ROW_GRAIN, Right, Sink, packed_width};
use rillgraph_kernels::{Cell, Isa, View, region};

use super::call::{Call, Part, Worker};
use super::region::operand_rows;
use crate::exec::plan::{Product, RegionCall, Spacing};
use crate::ir::ops::RightLayout;
use crate::tensor::{elements, elements_mut};

pub(super) fn pack(call: &Call<'_>, transposed: bool, shape: [usize; 2], isa: Isa) {
    let b = Operand::new(call.matrix(call.step.inputs[0], Cell::Float, 0, shape), transposed);
    let [depth, cols] = b.shape();
    let share = call.part.of(cols, COLUMN_GRAIN);
    let [start, end] = [share.start, share.end].map(|col| packed_width(col) * depth * size_of::<f32>());
    call.with_output(start..end, |out| matmul::pack(isa, b.cols(share), elements_mut(out)));
}

pub(super) fn run(call: &Call<'_>, product: &Product, worker: &mut Worker) {
    let [count, rows, _, cols] = product.sizes.map(|size| call.frame[size]);
    let (matrices, part) = match call.part {
        part if count >= part.count => (part.of(count, 1), Part::WHOLE),
        part => (0..count, part),
    };
    // Each part reads all of one operand, and packs what it reads of the right one.
    let block = match product.layout.right {
        RightLayout::Packed(_) if rows < 4 * ROW_GRAIN * part.count => [0..rows, part.of(cols, COLUMN_GRAIN)],
        RightLayout::Plain | RightLayout::Transposed if cols > rows => [0..rows, part.of(cols, packed_width(1))],
        _ => [part.of(rows, ROW_GRAIN), 0..cols],
    };
    if !block.iter().any(Range::is_empty) {
        matrices.for_each(|matrix| multiply(call, product, matrix, block.clone(), worker));
    }
}

/// Computes a block of one product of the stack.
#[inline]
fn multiply(call: &Call<'_>, product: &Product, matrix: usize, [is, js]: [Range<usize>; 2], worker: &mut Worker) {
    let Worker { isa, products, regions, .. } = worker;
    let (step, [_, rows, depth, cols]) = (call.step, product.sizes.map(|size| call.frame[size]));
    let view = |access, shape: [usize; 2]| call.matrix(access, Cell::Float, matrix * shape[0] * shape[1], shape);
    let factor = |input: usize, [rows, cols]: [usize; 2], transposed: bool| {
        Operand::new(view(step.inputs[input], if transposed { [cols, rows] } else { [rows, cols] }), transposed)
    };
    let a = factor(0, [rows, depth], product.layout.transpose_left).rows(is.clone());
    let b = match product.layout.right {
        RightLayout::Packed(_) => Right::Packed(elements(call.input(1)), [depth, cols]),
        layout => Right::Plain(factor(1, [depth, cols], layout == RightLayout::Transposed)),
    }
    .cols(js.clone());

    let Some(epilogue) = &product.epilogue else {
        let c = view(step.outputs[0], [rows, cols]).rows(is).cols(js);
        return matmul::matmul(*isa, a, b, Sink::Matrix(c), products);
    };
    let finish = &mut Finish(Blocks { call, epilogue, rows, corner: [is.start, js.start], isa: *isa }, regions);
    matmul::matmul(*isa, a, b, Sink::Blocks(finish), products);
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
    fn expect(&self, block: [Range<usize>; 2], ahead: &mut Ahead) {
        // A loop fetches its own rows, and outputs are mostly written over inputs.
        if !self.0.call.step.label.in_loop {
            (1..self.0.call.step.inputs.len() - 1).for_each(|input| ahead.push(self.0.operand(input, &block)));
        }
    }

    fn finish(&mut self, block: [Range<usize>; 2], sums: View<'_>) {
        let (Finish(blocks, scratch), [height, width]) = (self, sums.shape());
        let operand = |index: usize| if index == 0 { sums } else { blocks.operand(index, &block) };
        blocks.epilogue.region.run(blocks.isa, height, &[width], operand, scratch);
    }
}
