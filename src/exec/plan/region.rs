//! Lowering a fused region to the kernel's register program.

use indexmap::IndexSet;
use rillgraph_kernels::region::{Builder, Map, ValueId, Width};
use rillgraph_kernels::{ElementKind, ReduceOp};

use super::lower::{Call, Lowering};
use super::{Kernel, RegionCall, RegionOperand, Spacing};
use crate::ir::ops::{Binary, Compare, Fused, Reading, Reduction, Rowwise, Unary};
use crate::ir::{Block, Dim, Node, Op, PerValue, Type, Value};
use crate::tensor::DType;

impl Lowering<'_> {
    pub(super) fn fused(&mut self, node: &Node, fused: &Fused) -> Call {
        let body = &fused.body;
        let mut outer = body.table(None);
        body.params.iter().zip(&node.operands).for_each(|(&param, &operand)| outer[param] = Some(operand));
        let outer = |param: Value| outer[param].expect("a parameter");
        let head = &body.nodes[0];
        let product = Some(&head.op).filter(|op| op.is_matmul());

        let mut translation = Translation::new(fused, product.is_some());
        if product.is_some() {
            translation.input(head.results[0], Reading::ByRow);
        }
        body.nodes.iter().skip(usize::from(product.is_some())).for_each(|node| translation.node(node));
        body.results.iter().for_each(|&result| translation.output(result));
        let Translation { builder, operands, open_widths, pointwise_width, .. } = translation;

        let rows = self.size(&fused.rows);
        let by_rows = self.is_active(rows);
        let read = &operands[usize::from(product.is_some())..operands.len() - body.results.len()];
        let mut inputs: smallvec::SmallVec<_> = (read.iter())
            .map(|&(param, _, spacing)| {
                self.access(outer(param), by_rows && matches!(spacing, Spacing::Full | Spacing::Column))
            })
            .collect();
        let is_flat = pointwise_width.is_some()
            && operands.iter().all(|(.., spacing)| matches!(spacing, Spacing::Full | Spacing::Single));
        let operands = operands.iter().map(|(value, width, spacing)| RegionOperand {
            cell: cell(&body.types[*value]),
            width: self.size(width),
            spacing: *spacing,
        });
        let operands = operands.collect();
        let open_widths = open_widths.iter().map(|width| self.size(width)).collect();
        let call = RegionCall { region: builder.finish(), rows, open_widths, operands, is_flat };
        let kernel = match product {
            Some(op) => {
                let (product, factors) = self.product(op, [outer(head.operands[0]), outer(head.operands[1])]);
                inputs.insert_many(0, factors);
                Kernel::Product(super::Product { epilogue: Some(call), ..product })
            }
            None => Kernel::Region(call),
        };
        Call { kernel, inputs, outputs: node.results.iter().map(|&result| self.access(result, by_rows)).collect() }
    }
}

fn cell(ty: &Type) -> ElementKind {
    if ty.dtype() == DType::Bool { ElementKind::Bool } else { ElementKind::F32 }
}

struct Translation<'a> {
    body: &'a Block,
    rows: &'a Dim,
    builder: Builder,
    ids: PerValue<Option<ValueId>>,
    /// The width of each value as a row of the region.
    widths: PerValue<Dim>,
    /// Inputs, then outputs, each with its width.
    operands: Vec<(Value, Dim, Spacing)>,
    open_widths: IndexSet<Dim>,
    /// The width of all results, if no node mixes columns. It is left open, so that the region can
    /// run on any block of columns.
    pointwise_width: Option<Dim>,
}

impl<'a> Translation<'a> {
    fn new(Fused { rows, body }: &'a Fused, has_product: bool) -> Self {
        let widths = row_widths(body, has_product);
        let mixes_columns = |node: &Node| matches!(node.op, Op::Reduce(_) | Op::Slice(_) | Op::Concat(_));
        let width = &widths[body.results[0]];
        let pointwise =
            !body.nodes.iter().any(mixes_columns) && body.results.iter().all(|&result| widths[result] == *width);
        let pointwise_width = pointwise.then(|| width.clone());
        let (builder, open_widths) = (Builder::default(), pointwise_width.iter().cloned().collect());
        Self { body, rows, builder, ids: body.table(None), widths, operands: Vec::new(), open_widths, pointwise_width }
    }

    fn width(&mut self, dim: &Dim) -> Width {
        match dim.fixed().filter(|_| self.pointwise_width.as_ref() != Some(dim)) {
            Some(cols) => Width::Fixed(cols),
            None => Width::Dynamic(self.open_widths.insert_full(dim.clone()).0),
        }
    }

    /// The register of a value, which becomes the next input if it has none yet.
    fn input(&mut self, value: Value, reading: Reading) -> ValueId {
        if let Some(id) = self.ids[value] {
            return id;
        }
        let dim = if reading == Reading::ByRow { self.widths[value].clone() } else { self.body.types[value].count() };
        let (spacing, width) = match (reading, self.width(&dim)) {
            (Reading::Repeated, _) if dim.is_one() => (Spacing::Single, Width::Fixed(1)),
            (Reading::Repeated, width) => (Spacing::Row, width),
            (Reading::ByRow, Width::Fixed(1)) => (Spacing::Column, Width::Fixed(1)),
            (Reading::ByRow, width) => (Spacing::Full, width),
        };
        self.operands.push((value, dim, spacing));
        *self.ids[value].insert(self.builder.input(cell(&self.body.types[value]), width))
    }

    fn output(&mut self, value: Value) {
        let dim = self.widths[value].clone();
        let (id, width) = (self.input(value, Reading::ByRow), self.width(&dim));
        self.builder.output(id, cell(&self.body.types[value]), width);
        self.operands.push((value, dim, Spacing::Full));
    }

    fn node(&mut self, node: &Node) {
        let form = Rowwise::of(self.body, node).expect("a region holds only row-wise nodes");
        debug_assert!(form.rows == *self.rows || matches!(node.op, Op::Reshape(_)));
        let x: Vec<ValueId> = node.operands.iter().map(|&operand| self.input(operand, form.reading)).collect();
        let fixed = |dim: &Dim| dim.fixed().expect("slices and concatenations have fixed widths");
        let id = match &node.op {
            Op::Fill(fill) => self.builder.constant(fill.value.real() as f32),
            Op::Reshape(_) | Op::Broadcast(_) => x[0],
            Op::Cast(cast) if cast.0 == DType::Bool => {
                let zero = self.builder.constant(0.0);
                self.builder.map(Map::NotEqual, &[x[0], zero])
            }
            Op::Cast(_) => x[0],
            Op::Slice(slice) => self.builder.slice(x[0], fixed(&slice.bounds[0]), fixed(&form.width)),
            Op::Concat(_) => {
                let widths = node.operands.iter().map(|&operand| fixed(&self.widths[operand]));
                self.builder.concat(&x.iter().copied().zip(widths).collect::<Vec<_>>())
            }
            Op::Reduce(reduce) => {
                let (fold, width) = (fold_of(reduce.reduction), self.width(&form.width));
                self.builder.reduce(fold, x[0], width)
            }
            op => self.builder.map(map_of(op), &x),
        };
        self.ids[node.results[0]] = Some(id);
    }
}

/// The width that each value has as a row of its region. A reshape or a parameter has no width of
/// its own, and takes the one that its readers expect.
fn row_widths(body: &Block, has_product: bool) -> PerValue<Dim> {
    let mut widths = body.table(Dim::ONE);
    for node in body.nodes.iter().skip(usize::from(has_product)).rev() {
        let (form, result) = (Rowwise::of(body, node).expect("a row-wise node"), node.results[0]);
        let last_axis = |value: Value| body.types[value].shape().last().cloned().unwrap_or(Dim::ONE);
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

pub(in crate::exec) fn fold_of(reduction: Reduction) -> ReduceOp {
    if reduction == Reduction::Sum { ReduceOp::Sum } else { ReduceOp::Max }
}

fn map_of(op: &Op) -> Map {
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
            Unary::Sin => Map::PerLane(|x, _| x.sin()),
            Unary::Cos => Map::PerLane(|x, _| x.cos()),
            Unary::Tan => Map::PerLane(|x, _| x.tan()),
            Unary::Asin => Map::PerLane(|x, _| x.asin()),
            Unary::Acos => Map::PerLane(|x, _| x.acos()),
            Unary::Atan => Map::PerLane(|x, _| x.atan()),
            Unary::Sinh => Map::PerLane(|x, _| x.sinh()),
            Unary::Cosh => Map::PerLane(|x, _| x.cosh()),
            Unary::Floor => Map::PerLane(|x, _| x.floor()),
            Unary::Ceil => Map::PerLane(|x, _| x.ceil()),
            Unary::Asinh => Map::PerLane(|x, _| libm::asinhf(x)),
            Unary::Acosh => Map::PerLane(|x, _| libm::acoshf(x)),
            Unary::Atanh => Map::PerLane(|x, _| libm::atanhf(x)),
            Unary::Round => Map::PerLane(|x, _| x.round_ties_even()),
            Unary::Angle => unreachable!("a region has no complex numbers"),
        },
        Op::Binary(binary) => match binary {
            Binary::Add => Map::Add,
            Binary::Sub => Map::Sub,
            Binary::Mul => Map::Mul,
            Binary::Div => Map::Div,
            Binary::Rem => Map::PerLane(|a, b| a % b),
            Binary::Pow => Map::PerLane(f32::powf),
            Binary::Atan2 => Map::PerLane(f32::atan2),
            // In a region, the only bits are truth values.
            Binary::Max | Binary::Or => Map::Max,
            Binary::Min | Binary::And => Map::Min,
            Binary::Xor => Map::NotEqual,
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
