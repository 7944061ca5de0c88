//! A plan under construction: its buffers, sizes and calls.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::erased::IteratorExt;
use crate::exec::compile::plan::{Access, Buffer, BufferId, Kernel, Label, Plan, ResultTarget, Storage};
use crate::exec::compile::sizes::{LevelId, NestedTables, Size, SizeId, SizeTableBuilder};
use crate::ir::{Block, Dim, Node, PerValue, Type, Value};
use crate::origin::Origin;

pub(super) struct PlanBuilder<'a> {
    /// The size tables of the enclosing blocks, and last that of this one.
    pub(super) tables: &'a mut Vec<SizeTableBuilder>,
    pub(super) block: &'a Block,
    pub(super) plan: Plan,
    /// The buffer of each value that has been lowered. A reshape shares the buffer of its operand.
    pub(super) buffer_of: PerValue<Option<BufferId>>,
}

/// The kernel that has been chosen for a node, with the buffers that it uses.
pub(super) struct KernelChoice {
    pub(super) kernel: Kernel,
    pub(super) inputs: SmallVec<[Access; 4]>,
    pub(super) outputs: SmallVec<[Access; 2]>,
}

impl<'a> PlanBuilder<'a> {
    /// Starts the plan of a block, whose sizes go into `table`. `is_indexed` tells, by its index, whether a parameter
    /// has indexed rows.
    pub(super) fn new(
        tables: &'a mut Vec<SizeTableBuilder>,
        table: SizeTableBuilder,
        block: &'a Block,
        targets: &[ResultTarget],
        is_indexed: &dyn Fn(usize) -> bool,
    ) -> Self {
        tables.push(table);
        let new_results = block.results.iter().zip(targets).filter(|(_, target)| **target == ResultTarget::New);
        let used = block.used();
        let plan = Plan {
            param_count: block.params.len(),
            reads_param: block.params.iter().map(|&param| used[param]).collect_dyn(),
            targets: targets.to_vec(),
            new_result_types: new_results.map(|(&result, _)| block.types[result].clone()).collect_dyn(),
            ..Plan::default()
        };
        let mut builder = Self { tables, block, plan, buffer_of: block.table(None) };
        for (index, &param) in block.params.iter().enumerate().filter(|(_, param)| used[**param]) {
            let buffer = builder.add_buffer(&block.types[param], Storage::Param(index));
            builder.plan.buffers[buffer.0].is_indexed = is_indexed(index);
            builder.buffer_of[param] = Some(buffer);
        }
        builder
    }

    pub(super) fn finish(self) -> Plan {
        Plan { sizes: self.tables.pop().expect("`new` has pushed a table").table, ..self.plan }
    }

    fn is_in_scan(&self) -> bool {
        self.tables.len() > 1
    }

    pub(super) fn size(&mut self, dim: &Dim) -> SizeId {
        NestedTables(self.tables).size(dim)
    }

    pub(super) fn sizes(&mut self, dims: &[Dim]) -> SmallVec<[SizeId; 4]> {
        dims.iter().map(|dim| self.size(dim)).collect_dyn()
    }

    pub(super) fn level(&mut self, dim: &Dim) -> LevelId {
        NestedTables(self.tables).level(dim)
    }

    /// The size in bytes of a value.
    pub(super) fn bytes(&mut self, ty: &Type) -> SizeId {
        self.size(&(ty.count() * ty.dtype().size()))
    }

    /// The size in bytes of one entry of a value's first axis.
    pub(super) fn row_bytes(&mut self, ty: &Type) -> SizeId {
        self.size(&(Dim::product(ty.shape().iter().skip(1)) * ty.dtype().size()))
    }

    /// Whether a size is the number of running sequences. Only operands with that many rows can be indexed.
    pub(super) fn is_active(&self, size: SizeId) -> bool {
        self.tables.last().is_some_and(|innermost| matches!(innermost.table.sizes[size.0], Size::Active))
    }

    /// The entry for the cost of a call. Calls in a scan's body are never split over threads, so they need none.
    pub(super) fn cost(&mut self, estimate: impl FnOnce() -> Dim) -> SizeId {
        let cost = if self.is_in_scan() { 0.into() } else { estimate() };
        self.size(&cost)
    }

    /// The label of a call whose time a profile charges to the `charged` nodes.
    pub(super) fn label(&self, op: &'static str, detail: String, origin: &Origin, charged: &[&Node]) -> Arc<Label> {
        let charged_ops = charged.iter().map(|node| (node.op.name(), node.origin.clone())).collect_dyn();
        Arc::new(Label { op, detail, origin: origin.clone(), in_loop: self.is_in_scan(), charged_ops })
    }

    pub(super) fn add_buffer(&mut self, ty: &Type, storage: Storage) -> BufferId {
        let bytes = self.bytes(ty);
        self.plan.buffers.push(Buffer { bytes, storage, is_indexed: false });
        BufferId(self.plan.buffers.len() - 1)
    }

    pub(super) fn buffer(&self, value: Value) -> BufferId {
        self.buffer_of[value].expect("a value is defined before it is used")
    }

    /// A use of a value by a kernel, which may or may not be able to reach its rows through row indices.
    pub(super) fn access(&self, value: Value, supports_indexing: bool) -> Access {
        Access { buffer: self.buffer(value), supports_indexing }
    }

    /// Chooses a kernel that takes all the operands and results of `node`, each in contiguous memory.
    pub(super) fn with_contiguous_operands(&self, kernel: Kernel, node: &Node) -> KernelChoice {
        let contiguous = |&value: &Value| self.access(value, false);
        KernelChoice {
            kernel,
            inputs: node.operands.iter().map(contiguous).collect_dyn(),
            outputs: node.results.iter().map(contiguous).collect_dyn(),
        }
    }
}
