//! Running a region with narrow rows by columns.
//!
//! A row of two or three elements leaves most of a vector empty, and each instruction then pays its overhead for
//! every row. So such a region is rewritten with a value for each column: slices and concatenations disappear, and a
//! reduction becomes a chain of elementwise operations. Blocks of rows are transposed on the way in and out.

use bytemuck::Pod;
use pulp::{Simd, WithSimd};

use super::build::{Builder, Def, ValueId};
use super::run::{OperandLayout, TileScratch};
use super::sweep::NARROW_WIDTH;
use super::{Opcode, Region, Width};
use crate::element::with_bits;
use crate::lanewise::identity;
use crate::{AlignedBytes, Isa};

/// The number of rows that are transposed at a time.
const BLOCK_ROWS: usize = 256;
/// With fewer rows, the longer program costs more than it saves.
const MIN_ROWS: usize = 32;
/// The most columns that all operands together may have, so that a block stays in a near cache.
const MAX_COLUMNS: usize = 64;
/// The room for one column of a block.
const COLUMN_BYTES: usize = BLOCK_ROWS * size_of::<u64>();

#[derive(Clone, Debug)]
pub(super) struct ByColumns {
    /// It has an operand for each column of each original operand, and one row that is as wide as a block is high.
    program: Region,
    /// The original's dynamic widths, which this form is only for.
    dynamic_widths: Vec<usize>,
    /// The original's inputs, and then its outputs.
    operands: Vec<RowShape>,
    inputs: usize,
}

#[derive(Clone, Copy, Debug)]
struct RowShape {
    cols: usize,
    element_size: usize,
}

/// The columns of one block.
pub(super) struct ColumnScratch {
    memory: AlignedBytes,
    layouts: Vec<OperandLayout>,
}

impl Default for ColumnScratch {
    fn default() -> Self {
        Self { memory: AlignedBytes::zeroed(MAX_COLUMNS * COLUMN_BYTES), layouts: Vec::with_capacity(MAX_COLUMNS) }
    }
}

impl ByColumns {
    /// Rewrites a region, if all its values are narrow at these dynamic widths.
    pub(super) fn new(graph: &Builder, dynamic_widths: &[usize]) -> Option<Self> {
        let cols_of = |width: Width| width.resolve(dynamic_widths);
        let operands = graph.inputs.iter().chain(graph.outputs.iter().map(|output| &output.operand));
        let operands: Vec<_> =
            operands.map(|it| RowShape { cols: cols_of(it.width), element_size: it.kind.size() }).collect();
        let mut widths = graph.values.iter().map(|value| cols_of(value.width)).chain(operands.iter().map(|it| it.cols));
        if !widths.all(|cols| (1..=NARROW_WIDTH).contains(&cols))
            || operands.iter().map(|operand| operand.cols).sum::<usize>() > MAX_COLUMNS
        {
            return None;
        }

        const BLOCK: Width = Width::Dynamic(0);
        let mut builder = Builder::default();
        // The columns of each value. A splat has one, which stands for all.
        let mut columns: Vec<Vec<ValueId>> = Vec::with_capacity(graph.values.len());
        for value in &graph.values {
            let column = |id: ValueId, col: usize| columns[id.0][if graph.values[id.0].splat { 0 } else { col }];
            let own = 0..if value.splat { 1 } else { cols_of(value.width) };
            let translated = match &value.def {
                Def::Input(_) => own.map(|_| builder.input(value.kind, BLOCK)).collect(),
                Def::Constant(element) => vec![builder.constant(value.kind, element)],
                Def::Compute(Opcode::Splat, operands) => vec![column(operands[0], 0)],
                Def::Compute(Opcode::Reduce(op), operands) => {
                    let start = builder.constant(value.kind, &identity(*op, value.kind));
                    let terms = (0..cols_of(value.width)).map(|col| column(operands[0], col));
                    vec![terms.fold(start, |total, term| builder.map(op.combiner(), &[total, term]))]
                }
                Def::Compute(opcode, operands) => {
                    let at = |col| operands.iter().map(|&id| column(id, col)).collect();
                    own.map(|col| builder.compute(*opcode, at(col), value.kind)).collect()
                }
                Def::Slice(x, start) => own.map(|col| builder.convert(column(*x, start + col), value.kind)).collect(),
                Def::Concat(parts) => {
                    parts.iter().flat_map(|&(part, cols)| (0..cols).map(move |col| column(part, col))).collect()
                }
            };
            columns.push(translated);
        }
        for output in &graph.outputs {
            for &column in columns[output.value.0].iter().cycle().take(cols_of(output.operand.width)) {
                builder.output(column, output.operand.kind, BLOCK);
            }
        }
        Some(Self {
            program: builder.finish(),
            dynamic_widths: dynamic_widths.to_vec(),
            operands,
            inputs: graph.inputs.len(),
        })
    }

    /// Whether this form is the one for a call.
    #[inline]
    pub(super) fn suits(&self, rows: usize, dynamic_widths: &[usize]) -> bool {
        rows >= MIN_ROWS && self.dynamic_widths.iter().eq(dynamic_widths)
    }

    /// Runs the region. A block is read whole before any of it is written, so an output may be an input.
    ///
    /// # Safety
    /// Each operand must have these rows and its width, in aligned elements of its kind. Outputs must be writable.
    pub(super) unsafe fn run(
        &self,
        isa: Isa,
        rows: usize,
        operands: &[OperandLayout],
        scratch: &mut ColumnScratch,
        tiles: &mut TileScratch,
    ) {
        let ColumnScratch { memory, layouts } = scratch;
        layouts.clear();
        let mut base = memory.as_mut_ptr();
        for shape in &self.operands {
            for _ in 0..shape.cols {
                layouts.push(OperandLayout { base, stride: 0, row_indices: None });
                base = base.wrapping_add(BLOCK_ROWS * shape.element_size);
            }
        }
        for top in (0..rows).step_by(BLOCK_ROWS) {
            let height = BLOCK_ROWS.min(rows - top);
            let mut first_column = 0;
            for (index, (&shape, &operand)) in self.operands.iter().zip(operands).enumerate() {
                // The inputs come first, so the program runs once they are in, and before the outputs are copied back.
                if index == self.inputs {
                    // SAFETY: each column has room for a block, and those of the inputs have been filled.
                    unsafe { self.program.run_bound(isa, [1, 0], &[height], layouts, tiles) };
                }
                let columns = layouts[first_column].base;
                first_column += shape.cols;
                let is_input = index < self.inputs;
                // An input that repeats one row has the same columns in every block.
                if !(is_input && operand.stride == 0 && top > 0) {
                    isa.dispatch(Transpose { operand, shape, top, height, columns, is_input });
                }
            }
        }
    }
}

/// Copies a block of an input's rows to its columns, or those of an output back. Only [`ByColumns::run`] constructs this.
struct Transpose {
    operand: OperandLayout,
    shape: RowShape,
    top: usize,
    height: usize,
    columns: *mut u8,
    is_input: bool,
}

impl WithSimd for Transpose {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Transpose { operand, shape: RowShape { cols, element_size }, .. } = self;
        let is_contiguous = operand.row_indices.is_none() && operand.stride == cols * element_size;
        // SAFETY: the caller of `ByColumns::run` guarantees the operand's rows, and the columns have room for a block.
        unsafe {
            match (element_size, cols) {
                (_, 1) if is_contiguous => {
                    let rows = operand.row(self.top);
                    let (from, to) = if self.is_input { (rows, self.columns) } else { (self.columns, rows) };
                    to.copy_from_nonoverlapping(from, self.height * element_size);
                }
                (4, 2) if is_contiguous => self.contiguous::<u32, 2>(),
                (4, 3) if is_contiguous => self.contiguous::<u32, 3>(),
                (4, 4) if is_contiguous => self.contiguous::<u32, 4>(),
                _ => with_bits!(element_size, T => self.any_layout::<T>()),
            }
        }
    }
}

impl Transpose {
    /// With a constant width, the compiler makes this of vector shuffles.
    #[inline(always)]
    unsafe fn contiguous<T: Pod, const COLS: usize>(&self) {
        let columns = self.columns.cast::<T>();
        // SAFETY: the caller guarantees the memory.
        unsafe {
            let rows = self.operand.row(self.top).cast::<[T; COLS]>();
            if self.is_input {
                for row in 0..self.height {
                    let elements = rows.add(row).read();
                    (0..COLS).for_each(|col| columns.add(col * BLOCK_ROWS + row).write(elements[col]));
                }
            } else {
                for row in 0..self.height {
                    rows.add(row).write(std::array::from_fn(|col| columns.add(col * BLOCK_ROWS + row).read()));
                }
            }
        }
    }

    #[inline(never)]
    unsafe fn any_layout<T: Pod>(&self) {
        for col in 0..self.shape.cols {
            let column = self.columns.cast::<T>().wrapping_add(col * BLOCK_ROWS);
            for row in 0..self.height {
                // SAFETY: the caller guarantees the memory.
                unsafe {
                    let element = self.operand.row(self.top + row).cast::<T>().add(col);
                    if self.is_input {
                        column.add(row).write(element.read())
                    } else {
                        element.write(column.add(row).read())
                    }
                }
            }
        }
    }
}
