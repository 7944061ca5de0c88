//! A program as one flat graph, for analyses that follow values into loops and branches.

use smallvec::SmallVec;

use crate::erased::IteratorExt;
use crate::ir::ops::{Control, Role, Yield};
use crate::ir::{Block, Declaration, Graph, Kind, Node, Op, PerValue, Type};

/// The index of a value in a [`Dataflow`]. Operands come before their users.
pub(crate) type FlowId = usize;

/// How a value comes about.
#[derive(Clone, Copy)]
pub(crate) enum Definition<'a> {
    /// An input or state.
    Declared(&'a Declaration),
    Op(&'a Op),
    /// A value that a loop changes from step to step. The only operand is its initial value.
    Carry,
    /// One of its operands, depending on whether a branch or loop ran.
    Either,
}

pub(crate) struct FlowValue<'a> {
    pub(crate) definition: Definition<'a>,
    pub(crate) ty: &'a Type,
    pub(crate) operands: SmallVec<[FlowId; 3]>,
    pub(crate) users: Vec<FlowId>,
    /// Whether it depends on the elements of an input, or on a loop's step.
    pub(crate) is_data: bool,
}

impl<'a> FlowValue<'a> {
    pub(crate) fn op(&self) -> Option<&'a Op> {
        if let Definition::Op(op) = self.definition { Some(op) } else { None }
    }

    /// Whether it only rearranges, repeats or converts the elements of its one operand.
    pub(crate) fn is_copy(&self) -> bool {
        matches!(
            self.op(),
            Some(Op::Reshape(_) | Op::Conform(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice(_) | Op::Cast(_))
        )
    }
}

/// The values of a program and of all its loop bodies. What a body takes from outside is the outer value itself.
pub(crate) struct Dataflow<'a> {
    pub(crate) values: Vec<FlowValue<'a>>,
    /// The index of each value that the program's own block defines.
    pub(crate) ids: PerValue<FlowId>,
}

impl<'a> Dataflow<'a> {
    pub(crate) fn new(graph: &'a Graph) -> Self {
        let block = &graph.block;
        let mut flow = Self { values: Vec::new(), ids: PerValue::default() };
        let mut params = Vec::new();
        for declared in graph.interface.declarations.values() {
            params.push(flow.add(Definition::Declared(declared), &block.types[declared.value], &[]));
        }
        flow.ids = flow.add_block(block, &params);
        flow
    }

    /// The value that `id` is a [copy](FlowValue::is_copy) of, however often it was copied.
    pub(crate) fn original(&self, mut id: FlowId) -> &FlowValue<'a> {
        while self.values[id].is_copy() {
            id = self.values[id].operands[0];
        }
        &self.values[id]
    }

    fn add(&mut self, definition: Definition<'a>, ty: &'a Type, operands: &[FlowId]) -> FlowId {
        let id = self.values.len();
        let is_data = match definition {
            Definition::Declared(declared) => declared.kind == Kind::Input,
            Definition::Carry => true,
            Definition::Op(_) | Definition::Either => operands.iter().any(|&operand| self.values[operand].is_data),
        };
        for &operand in operands {
            self.values[operand].users.push(id);
        }
        self.values.push(FlowValue { definition, ty, operands: operands.into(), users: Vec::new(), is_data });
        id
    }

    fn add_block(&mut self, block: &'a Block, params: &[FlowId]) -> PerValue<FlowId> {
        let mut ids = block.table(0);
        for (&param, &id) in block.params.iter().zip(params) {
            ids[param] = id;
        }
        for node in &block.nodes {
            let operands: Vec<_> = node.operands.iter().map(|&operand| ids[operand]).collect_dyn();
            let results = self.add_loop(node, &operands).unwrap_or_else(|| {
                let types = node.results.iter().map(|&result| &block.types[result]);
                types.map(|ty| self.add(Definition::Op(&node.op), ty, &operands)).collect_dyn()
            });
            for (&result, id) in node.results.iter().zip(results) {
                ids[result] = id;
            }
        }
        ids
    }

    /// Adds the body of `node` and returns its results, if it is a loop or a branch.
    fn add_loop(&mut self, node: &'a Node, operands: &[FlowId]) -> Option<Vec<FlowId>> {
        let body = node.op.body()?;
        let (roles, yields) = node.op.ports()?;
        let is_branch = matches!(&node.op, Op::While(looped) if looped.span.control == Control::When);
        let mut params = operands.to_vec();
        for (&result, &how) in body.results.iter().zip(yields) {
            if let Yield::Carry(index) = how
                && roles[index] == Role::Carry
                && result != body.params[index]
                && !is_branch
            {
                params[index] = self.add(Definition::Carry, &body.types[result], &[operands[index]]);
            }
        }
        let ids = self.add_block(body, &params);
        let results = body.results.iter().zip(yields).map(|(&result, &how)| match how {
            Yield::Carry(index) => self.add(Definition::Either, &body.types[result], &[params[index], ids[result]]),
            Yield::Stack | Yield::Sum => ids[result],
        });
        Some(results.collect_dyn())
    }
}
