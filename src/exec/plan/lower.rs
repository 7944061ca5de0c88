//! Turning the nodes of a block into steps.

use std::sync::Arc;

use smallvec::SmallVec;

use super::sizes::Tables;
use super::{
    Access, Buffer, BufferId, Heads, Home, Kernel, Label, LevelId, Plain, Plan, PlannedCheck, Product, SizeId,
    SizeTable, Step, Target, Window, cost, memory, schedule,
};
use crate::exec::bindings::Check;
use crate::ir::ops::{Attention, Depthwise, Relation, Span, Unpool, WindowAxis};
use crate::ir::{Block, Dim, Node, Op, PerValue, Type, Value};
use crate::tensor::DType;

/// Plans a legal block, whose results have these targets.
pub(in crate::exec) fn lower(block: &Block, targets: &[Target]) -> Plan {
    Lowering::run(&mut Vec::new(), None, block, &[], targets, |_| ()).0
}

pub(super) type TableStack = Vec<(SizeTable, Option<Span>)>;

/// The plan of one block while it is being made.
pub(super) struct Lowering<'a> {
    pub(super) tables: &'a mut TableStack,
    pub(super) block: &'a Block,
    pub(super) plan: Plan,
    pub(super) buffer_of: PerValue<Option<BufferId>>,
}

/// A kernel with the uses that it makes of buffers.
pub(super) struct Call {
    pub(super) kernel: Kernel,
    pub(super) inputs: SmallVec<[Access; 4]>,
    pub(super) outputs: SmallVec<[Access; 2]>,
}

impl<'a> Lowering<'a> {
    /// Plans a block, which is the body of a loop if there is a `span`. `picked` tells which of its
    /// parameters have picked rows. `extra` can add to the table of sizes before it is closed.
    pub(super) fn run<T>(
        tables: &'a mut TableStack,
        span: Option<&Span>,
        block: &'a Block,
        picked: &[bool],
        targets: &[Target],
        extra: impl FnOnce(&mut Lowering<'_>) -> T,
    ) -> (Plan, T) {
        tables.push((SizeTable::default(), span.cloned()));
        let plan = Plan { params: block.params.len(), targets: targets.to_vec(), ..Plan::default() };
        let mut lowering = Lowering { tables, block, plan, buffer_of: block.table(None) };
        let used = block.used();
        for (index, &param) in block.params.iter().enumerate().filter(|(_, param)| used[**param]) {
            let is_picked = picked.get(index).is_some_and(|&is_picked| is_picked);
            lowering.buffer_of[param] = Some(lowering.buffer(&block.types[param], Home::Param(index), is_picked));
        }
        block.nodes.iter().for_each(|node| lowering.node(node));
        lowering.gather_picked_params();
        let commits = lowering.place_results(targets);
        let extra = extra(&mut lowering);

        let Lowering { tables, mut plan, .. } = lowering;
        plan.sizes = tables.pop().expect("pushed above").0;
        match span {
            Some(_) => schedule::in_order(&mut plan),
            None => schedule::in_stages(&mut plan, &commits),
        }
        memory::assign_slots(&mut plan);
        (plan, extra)
    }

    pub(super) fn size(&mut self, dim: &Dim) -> SizeId {
        Tables { stack: self.tables }.size(dim)
    }

    pub(super) fn level(&mut self, dim: &Dim) -> LevelId {
        Tables { stack: self.tables }.level(dim)
    }

    pub(super) fn bytes(&mut self, ty: &Type) -> SizeId {
        self.size(&(ty.count() * ty.dtype().size()))
    }

    pub(super) fn row_bytes(&mut self, ty: &Type) -> SizeId {
        self.size(&(Dim::product(ty.shape().iter().skip(1)) * ty.dtype().size()))
    }

    pub(super) fn buffer(&mut self, ty: &Type, home: Home, picked: bool) -> BufferId {
        let bytes = self.bytes(ty);
        self.plan.buffers.push(Buffer { bytes, home, picked });
        BufferId(self.plan.buffers.len() - 1)
    }

    pub(super) fn access(&self, value: Value, follows_picks: bool) -> Access {
        Access { buffer: self.buffer_of[value].expect("a value is defined before it is used"), follows_picks }
    }

    /// A call on all the operands and results of `node`, each in contiguous memory.
    pub(super) fn dense_call(&self, kernel: Kernel, node: &Node) -> Call {
        let dense = |&value: &Value| self.access(value, false);
        Call {
            kernel,
            inputs: node.operands.iter().map(dense).collect(),
            outputs: node.results.iter().map(dense).collect(),
        }
    }

    fn node(&mut self, node: &Node) {
        let block = self.block;
        for check in Check::all_of(block, node) {
            let (dims, of_levels) = (&check.requirement.sizes, check.requirement.relation == Relation::SameLengths);
            let sizes = dims.each_ref().map(|dim| self.size(dim));
            let levels = dims.each_ref().map(|dim| of_levels.then(|| self.level(dim)));
            self.plan.checks.push(PlannedCheck { check, sizes, levels });
        }
        if let Op::Reshape(_) | Op::Conform(_) | Op::StopGradient(_) = node.op {
            self.buffer_of[node.results[0]] = self.buffer_of[node.operands[0]];
            return;
        }
        if let (Op::Constant(constant), &[result]) = (&node.op, &node.results[..]) {
            self.buffer_of[result] = Some(self.buffer(&block.types[result], Home::Constant(constant.0.clone()), false));
            return;
        }
        for &result in &node.results {
            self.buffer_of[result] = Some(self.buffer(&block.types[result], Home::Nowhere, false));
        }
        let first = node.operands.first().map(|&operand| &block.types[operand]);
        let is_f32 = first.is_some_and(|first| first.dtype() == DType::F32);
        let Call { kernel, inputs, outputs } = match &node.op {
            Op::Scan(scan) => self.scan(node, scan),
            Op::Fused(fused) => self.fused(node, fused),
            Op::MatMul(_) | Op::Convolve(_) if is_f32 => {
                let (product, inputs) = self.product(&node.op, [node.operands[0], node.operands[1]]);
                let by_rows = block.types[node.results[0]].rank() == 2 && self.is_active(product.sizes[1]);
                let outputs = SmallVec::from_elem(self.access(node.results[0], by_rows), 1);
                Call { kernel: Kernel::Product(product), inputs, outputs }
            }
            Op::Pack(pack) => {
                let shape = first.and_then(|b| b.fixed_shape()?.try_into().ok()).expect("a fixed matrix");
                self.dense_call(Kernel::Pack { transposed: pack.transposed, shape }, node)
            }
            Op::WindowPool(pool) if is_f32 && node.operands.len() == 1 => {
                self.channelwise(node, &pool.window_axes, node.operands[0])
            }
            Op::Unpool(Unpool(pool)) if is_f32 => self.channelwise(node, &pool.window_axes, node.operands[0]),
            Op::Depthwise(Depthwise(conv)) => {
                self.channelwise(node, &conv.window_axes, conv.factors(&node.operands, node.results[0])[0])
            }
            Op::Attention(op) => {
                let kernel = self.attention(*op, &node.operands);
                self.dense_call(kernel, node)
            }
            Op::AttentionGrad(gradient) => {
                let kernel = self.attention(gradient.0, &node.operands[..node.operands.len() - 1]);
                self.dense_call(kernel, node)
            }
            Op::Scatter(_) => {
                let row_bytes = self.row_bytes(&block.types[node.results[0]]);
                self.dense_call(Kernel::Scatter { row_bytes }, node)
            }
            _ => {
                let plain = self.plain(node);
                self.dense_call(Kernel::Plain(Box::new(plain)), node)
            }
        };
        let cost = self.cost(|| cost::cost(block, node));
        let label = self.label(node.op.name(), describe(block, node), node.origin);
        self.plan.steps.push(Step { kernel, inputs, outputs, cost, can_fail: can_fail(node), label });
    }

    pub(super) fn cost(&mut self, estimate: impl FnOnce() -> Dim) -> SizeId {
        let cost = if self.tables.len() > 1 { 0.into() } else { estimate() };
        self.size(&cost)
    }

    pub(super) fn label(&self, op: &'static str, detail: String, origin: crate::origin::Origin) -> Arc<Label> {
        Arc::new(Label { op, detail, origin, in_loop: self.tables.len() > 1 })
    }

    /// Whether a size is the number of running sequences, whose rows may be picked.
    pub(super) fn is_active(&self, size: SizeId) -> bool {
        self.tables.last().is_some_and(|(table, _)| matches!(table.sizes[size.0], super::Size::Active))
    }

    pub(super) fn product(&mut self, op: &Op, [a, b]: [Value; 2]) -> (Product, SmallVec<[Access; 4]>) {
        let (left, right) = (&self.block.types[a], &self.block.types[b]);
        let (layout, [rows, depth, cols]) = op.as_matmul(&[left, right]).expect("the op is a product");
        let count = Dim::product(&right.shape()[..right.rank() - 2]);
        let sizes = [count, rows, depth, cols].map(|dim| self.size(&dim));
        let unfolds = match op {
            Op::Convolve(op) => Some(Box::new((self.window(&op.im2col.window_axes, a), op.is_winograd))),
            _ => None,
        };
        let by_rows = left.rank() == 2 && !layout.transpose_left && self.is_active(sizes[1]);
        let inputs = [self.access(a, by_rows), self.access(b, false)].into_iter().collect();
        (Product { layout, sizes, epilogue: None, unfolds }, inputs)
    }

    fn window(&mut self, window_axes: &[WindowAxis], images: Value) -> Window {
        let shape = self.block.types[images].shape().iter().map(|dim| self.size(dim)).collect();
        Window { window_axes: window_axes.to_vec(), shape }
    }

    fn channelwise(&mut self, node: &Node, window_axes: &[WindowAxis], images: Value) -> Call {
        let kernel = Kernel::Channelwise(Box::new((node.op.clone(), self.window(window_axes, images))));
        self.dense_call(kernel, node)
    }

    fn plain(&mut self, node: &Node) -> Plain {
        let block = self.block;
        let mut sizes = |dims: &[Dim]| dims.iter().map(|dim| self.size(dim)).collect();
        let types = node.operands.iter().chain(&node.results).map(|&value| &block.types[value]);
        let types = types.map(|ty| (ty.dtype(), sizes(ty.shape()))).collect();
        let dims = sizes(node.op.dims());
        let groupings = node.op.def().groupings(&block.types_of(&node.operands));
        let groupings = groupings.iter().map(|chain| chain.iter().map(|level| self.level(level)).collect()).collect();
        Plain { op: node.op.clone(), types, dims, groupings }
    }

    /// `operands` are those of the attention itself, also for its gradient.
    fn attention(&mut self, op: Attention, operands: &[Value]) -> Kernel {
        let types = self.block.types_of(operands);
        let [[count, queries, heads, width], [_, keys, ..], [.., value_width]] =
            [0, 1, 2].map(|operand| Attention::sizes(types[operand]).expect("the node is valid"));
        let sides = [(types[0], queries), (types[1], keys)]
            .map(|(ty, longest)| ((ty.rank() == 3).then(|| self.level(&ty.shape()[0])), self.size(&longest)));
        let sizes = [count, heads, width, value_width].map(|dim| self.size(&dim));
        let mask = types.get(3).map(|mask| std::array::from_fn(|axis| self.size(&mask.shape()[axis])));
        Kernel::Attention(Box::new(Heads { op, sides, sizes, mask }))
    }
}

/// Whether a node can fail once it has begun. Loops can, since they allocate as they go.
fn can_fail(node: &Node) -> bool {
    node.op.describe().failure != crate::ir::ops::Failure::Never
}

/// What a profile shows beside the op's name.
fn describe(block: &Block, node: &Node) -> String {
    const MOST_NAMES: usize = 5;

    let ty = &block.types[node.results[0]];
    let Op::Fused(fused) = &node.op else {
        return format!("{} {ty}", node.op.def().attributes()).trim().to_owned();
    };
    let computing =
        fused.body.nodes.iter().filter(|node| !matches!(node.op, Op::Fill(_) | Op::Broadcast(_) | Op::Reshape(_)));
    let names: indexmap::IndexSet<_> = computing.map(|node| node.op.name()).collect();
    let shown: Vec<_> = names.iter().copied().take(MOST_NAMES).collect();
    format!("{{{}{}}} {ty}", shown.join(" "), if names.len() > MOST_NAMES { " ..." } else { "" })
}
