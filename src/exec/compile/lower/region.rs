//! Lowering a fused region to the register program that its kernel interprets.

use rillgraph_kernels::region::{Builder, Map, ValueId, Width};
use smallvec::SmallVec;

use super::builder::{KernelChoice, PlanBuilder};
use super::kernels::matmul_args;
use crate::erased::IteratorExt;
use crate::exec::compile::arguments::{
    BroadcastKind, MatmulArgs, RegionArgs, RegionOperand, RowMap, element_kind, reduce_op,
};
use crate::exec::compile::plan::Kernel;
use crate::ir::ops::{Binary, Compare, Fused, Reading, Rowwise, Unary};
use crate::ir::{Block, Dim, Node, Op, PerValue, Value};
use crate::tensor::{DType, Scalar, Stored, with_stored};

/// Lowers a region. If its first node is a matmul, the rest becomes the epilogue of that matmul's kernel.
pub(super) fn lower_region(builder: &mut PlanBuilder<'_>, node: &Node, fused: &Fused) -> KernelChoice {
    let body = &fused.body;
    let (matmul, nodes) = match body.nodes.split_first() {
        Some((first, rest)) if first.op.is_matmul() => (Some(first), rest),
        _ => (None, &body.nodes[..]),
    };
    let mut translator = Translator::new(fused, nodes);
    if let Some(matmul) = matmul {
        translator.register_of(matmul.results[0], Reading::ByRow);
    }
    nodes.iter().for_each(|node| translator.add_node(node));
    body.results.iter().for_each(|&result| translator.add_output(result));
    let Translator { program, operands, dynamic_widths, pointwise_width, broadcasts, .. } = translator;

    let mut operand_of = body.table(None);
    for (&param, &operand) in body.params.iter().zip(&node.operands) {
        operand_of[param] = Some(operand);
    }
    let outside = |param: Value| operand_of[param].expect("a region reads only its parameters");
    let rows = builder.size(&fused.rows);
    let rows_are_active = builder.is_active(rows);
    // A matmul's product is the region's first input, but it has no buffer.
    let buffered_inputs = &operands[usize::from(matmul.is_some())..operands.len() - body.results.len()];
    let access = |input: &Operand| builder.access(outside(input.value), rows_are_active && input.broadcast.has_rows());
    let mut inputs: SmallVec<_> = buffered_inputs.iter().map(access).collect_dyn();
    let outputs = node.results.iter().map(|&result| builder.access(result, rows_are_active)).collect_dyn();

    let is_full_or_scalar =
        |operand: &Operand| matches!(operand.broadcast, BroadcastKind::Full | BroadcastKind::Scalar);
    let is_flat = pointwise_width.is_some() && operands.iter().all(is_full_or_scalar);
    let planned = |operand: &Operand| RegionOperand {
        kind: element_kind(body.types[operand.value].dtype()),
        width: builder.size(&operand.width),
        broadcast: operand.broadcast,
    };
    let operands = operands.iter().map(planned).collect_dyn();
    let row_map = |[own, full]: &[Vec<Dim>; 2]| RowMap { sizes: builder.sizes(full), own_sizes: builder.sizes(own) };
    let row_maps = broadcasts.iter().map(row_map).collect_dyn();

    // A flat region is cut into rows of any width, unless its rows are indexed or come from a matmul.
    let keeps_its_width = !is_flat || rows_are_active || matmul.is_some();
    let program = match dynamic_widths.iter().map(Dim::fixed).collect_dyn::<Option<Vec<_>>>() {
        Some(widths) if keeps_its_width => program.finish_for(&widths),
        _ => program.finish(),
    };
    let dynamic_widths = dynamic_widths.iter().map(|width| builder.size(width)).collect_dyn();
    let is_pointwise = pointwise_width.is_some();
    let region = RegionArgs { program, rows, dynamic_widths, operands, row_maps, is_pointwise, is_flat };

    let Some(matmul) = matmul else { return KernelChoice { kernel: Kernel::Region(region), inputs, outputs } };
    let (args, factors) = matmul_args(builder, &matmul.op, outside(matmul.operands[0]), outside(matmul.operands[1]));
    inputs.insert_from_slice(0, &factors);
    KernelChoice { kernel: Kernel::Matmul(MatmulArgs { epilogue: Some(region), ..args }), inputs, outputs }
}

/// An input or output of a region.
struct Operand {
    /// The value in the region's body.
    value: Value,
    width: Dim,
    broadcast: BroadcastKind,
}

/// Translates the nodes of a region into instructions, one by one.
struct Translator<'a> {
    body: &'a Block,
    rows: &'a Dim,
    program: Builder,
    /// The register of each value that has been translated.
    registers: PerValue<Option<ValueId>>,
    /// The width of each value as a row of the region.
    widths: PerValue<Dim>,
    /// The inputs, and then the outputs.
    operands: Vec<Operand>,
    /// For each input that is stretched: its leading sizes, and those that they are broadcast to.
    broadcasts: Vec<[Vec<Dim>; 2]>,
    /// The widths that the program is given in each call.
    dynamic_widths: Vec<Dim>,
    /// The width of all results, if no node mixes columns. It is dynamic even if it is fixed, so that the region can
    /// run on any block of columns.
    pointwise_width: Option<Dim>,
}

impl<'a> Translator<'a> {
    /// `nodes` are those of the region's body, without any matmul.
    fn new(Fused { rows, body }: &'a Fused, nodes: &[Node]) -> Self {
        let widths = row_widths(body, nodes);
        let mixes_columns = |node: &Node| matches!(node.op, Op::Reduce(_) | Op::Slice(_) | Op::Concat(_));
        let width = &widths[body.results[0]];
        let is_pointwise =
            !nodes.iter().any(mixes_columns) && body.results.iter().all(|&result| widths[result] == *width);
        let pointwise_width = is_pointwise.then(|| width.clone());
        Self {
            body,
            rows,
            program: Builder::default(),
            registers: body.table(None),
            widths,
            operands: Vec::new(),
            broadcasts: Vec::new(),
            dynamic_widths: pointwise_width.iter().cloned().collect_dyn(),
            pointwise_width,
        }
    }

    fn width(&mut self, dim: &Dim) -> Width {
        if let Some(cols) = dim.fixed().filter(|_| self.pointwise_width.as_ref() != Some(dim)) {
            return Width::Fixed(cols);
        }
        Width::Dynamic(self.dynamic_widths.iter().position(|known| known == dim).unwrap_or_else(|| {
            self.dynamic_widths.push(dim.clone());
            self.dynamic_widths.len() - 1
        }))
    }

    /// The register of a value. If it has none yet, the value becomes the region's next input.
    fn register_of(&mut self, value: Value, reading: Reading) -> ValueId {
        if let Some(register) = self.registers[value] {
            return register;
        }
        let dim = if reading == Reading::ByRow { self.widths[value].clone() } else { self.body.types[value].count() };
        let (broadcast, width) = match (reading, self.width(&dim)) {
            (Reading::Repeated, _) if dim.is_one() => (BroadcastKind::Scalar, Width::Fixed(1)),
            (Reading::Repeated, width) => (BroadcastKind::Row, width),
            (Reading::ByRow, Width::Fixed(1)) => (BroadcastKind::Column, Width::Fixed(1)),
            (Reading::ByRow, width) => (BroadcastKind::Full, width),
            (Reading::Stretched, _) => unreachable!("each stretching has an input of its own"),
        };
        let register = self.add_input(Operand { value, width: dim, broadcast }, width);
        *self.registers[value].insert(register)
    }

    fn add_input(&mut self, operand: Operand, width: Width) -> ValueId {
        let kind = element_kind(self.body.types[operand.value].dtype());
        self.operands.push(operand);
        self.program.input(kind, width)
    }

    /// Adds an input that reads a parameter as if it were broadcast to `shape`.
    fn add_stretched_input(&mut self, value: Value, shape: &[Dim]) -> ValueId {
        let (last, own) = self.body.types[value].shape().split_last().expect("a scalar is repeated, not stretched");
        let leading = &shape[..shape.len() - 1];
        let broadcast = BroadcastKind::Stretched { row_map: self.broadcasts.len(), has_columns: !last.is_one() };
        self.broadcasts.push([[&vec![Dim::ONE; leading.len() - own.len()], own].concat(), leading.to_vec()]);
        let width = if last.is_one() { Width::Fixed(1) } else { self.width(last) };
        self.add_input(Operand { value, width: last.clone(), broadcast }, width)
    }

    fn constant(&mut self, dtype: DType, value: Scalar) -> ValueId {
        with_stored!(dtype, T => self.program.constant(element_kind(dtype), bytemuck::bytes_of(&T::from_scalar(value))))
    }

    fn add_output(&mut self, value: Value) {
        let dim = self.widths[value].clone();
        let register = self.register_of(value, Reading::ByRow);
        let width = self.width(&dim);
        self.program.output(register, element_kind(self.body.types[value].dtype()), width);
        self.operands.push(Operand { value, width: dim, broadcast: BroadcastKind::Full });
    }

    fn add_node(&mut self, node: &Node) {
        let form = Rowwise::of(self.body, node).expect("a region holds only row-wise nodes");
        debug_assert!(form.rows == *self.rows || matches!(node.op, Op::Reshape(_)));
        let result = &self.body.types[node.results[0]];
        if form.reading == Reading::Stretched {
            self.registers[node.results[0]] = Some(self.add_stretched_input(node.operands[0], result.shape()));
            return;
        }
        let kind = element_kind(result.dtype());
        let x: Vec<ValueId> =
            node.operands.iter().map(|&operand| self.register_of(operand, form.reading)).collect_dyn();
        let fixed = |dim: &Dim| dim.fixed().expect("slices and concatenations have fixed widths");
        let register = match &node.op {
            Op::Fill(fill) => self.constant(result.dtype(), fill.value),
            Op::Reshape(_) | Op::Broadcast(_) => x[0],
            Op::Cast(_) => self.program.convert(x[0], kind),
            Op::Slice(slice) => self.program.slice(x[0], fixed(&slice.bounds[0]), fixed(&form.width)),
            Op::Concat(_) => {
                let widths = node.operands.iter().map(|&operand| fixed(&self.widths[operand]));
                self.program.concat(&x.iter().copied().zip(widths).collect_dyn::<Vec<_>>())
            }
            Op::Reduce(reduce) => {
                let width = self.width(&form.width);
                // Truth values may be held as floats, whose maximum starts from another value.
                let terms = self.program.convert(x[0], kind);
                self.program.reduce(reduce_op(reduce.reduction), terms, width)
            }
            op => self.program.map(map_of(op, result.dtype()), &x),
        };
        self.registers[node.results[0]] = Some(register);
    }
}

/// The width that each value has as a row of its region. A reshape or a parameter has no width of its own, and takes
/// the one that its readers expect.
fn row_widths(body: &Block, nodes: &[Node]) -> PerValue<Dim> {
    let mut widths = body.table(Dim::ONE);
    let last_axis = |value: Value| body.types[value].shape().last().cloned().unwrap_or(Dim::ONE);
    for node in nodes.iter().rev() {
        let form = Rowwise::of(body, node).expect("a region holds only row-wise nodes");
        let result = node.results[0];
        match node.op {
            Op::Reshape(_) => {}
            Op::Reduce(_) => widths[result] = Dim::ONE,
            _ => widths[result] = form.width.clone(),
        }
        for &operand in &node.operands {
            widths[operand] = match node.op {
                Op::Reshape(_) => widths[result].clone(),
                Op::Slice(_) | Op::Concat(_) | Op::Broadcast(_) => last_axis(operand),
                _ => form.width.clone(),
            };
        }
    }
    widths
}

/// The region's instruction for an elementwise op that gives this dtype.
fn map_of(op: &Op, dtype: DType) -> Map {
    match op {
        Op::Unary(unary) => match unary {
            Unary::Neg => Map::Neg,
            Unary::Abs => Map::Abs,
            Unary::Relu => Map::Relu,
            Unary::Exp => Map::Exp,
            Unary::ExpM1 => Map::ExpM1,
            Unary::Log => Map::Log,
            Unary::Ln1p => Map::Ln1p,
            Unary::Sqrt => Map::Sqrt,
            Unary::Tanh => Map::Tanh,
            Unary::Sigmoid => Map::Sigmoid,
            Unary::Erf => Map::Erf,
            Unary::Sin => Map::Sin,
            Unary::Cos => Map::Cos,
            Unary::Tan => Map::Tan,
            Unary::Asin => Map::Asin,
            Unary::Acos => Map::Acos,
            Unary::Atan => Map::Atan,
            Unary::Sinh => Map::Sinh,
            Unary::Cosh => Map::Cosh,
            Unary::Floor => Map::Floor,
            Unary::Ceil => Map::Ceil,
            Unary::Asinh => Map::Asinh,
            Unary::Acosh => Map::Acosh,
            Unary::Atanh => Map::Atanh,
            Unary::Round => Map::Round,
            Unary::Angle => Map::Angle,
        },
        Op::Binary(binary) => match binary {
            Binary::Add => Map::Add,
            Binary::Sub => Map::Sub,
            Binary::Mul => Map::Mul,
            Binary::Div => Map::Div,
            Binary::Rem => Map::Rem,
            Binary::Pow => Map::Pow,
            Binary::Atan2 => Map::Atan2,
            Binary::Max => Map::Max,
            Binary::Min => Map::Min,
            // Truth values may be held as floats, which have no bitwise operations.
            Binary::And if dtype == DType::Bool => Map::Min,
            Binary::Or if dtype == DType::Bool => Map::Max,
            Binary::Xor if dtype == DType::Bool => Map::NotEqual,
            Binary::And => Map::And,
            Binary::Or => Map::Or,
            Binary::Xor => Map::Xor,
        },
        Op::Compare(compare) => match compare {
            Compare::Equal => Map::Equal,
            Compare::NotEqual => Map::NotEqual,
            Compare::Less => Map::Less,
            Compare::LessEqual => Map::LessEqual,
        },
        Op::Select(_) => Map::Select,
        _ => unreachable!("{} is not elementwise", op.name()),
    }
}
