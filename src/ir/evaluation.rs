//! Copies of a program that leave the state alone.

use std::sync::Arc;

use super::ops::{Binary, Control, Fill, Reshape, Role};
use super::{Block, Graph, Op, Program, Values};
use crate::erased::IteratorExt;
use crate::origin::Origin;
use crate::tensor::{DType, Scalar};

impl Program {
    /// A copy that changes no state, whatever optimizer was added, and in which
    /// [`training`](super::Guard::training) is false: dropout does nothing, and batch norm uses its
    /// running statistics. Ops that are added to the copy later train as usual.
    pub fn for_evaluation(&self) -> Program {
        let mut graph = self.without_updates();
        stop_training(&mut graph.block, &[]);
        Program { graph: Arc::new(graph) }
    }

    pub(crate) fn without_updates(&self) -> Graph {
        let mut graph = Graph::clone(&self.graph);
        for declared in graph.interface.declarations.values_mut() {
            declared.update = None;
        }
        graph
    }
}

/// Makes `training` false, and cuts off what is then never selected or run, so that its inputs are not
/// needed. `params` has the known truth of each parameter. Each value keeps its number, and so its names.
fn stop_training(block: &mut Block, params: &[Option<bool>]) {
    // For each `bool` value, the truth of all its elements, if that is known.
    let mut known = block.table(None);
    for (&param, &truth) in block.params.iter().zip(params) {
        known[param] = truth;
    }
    for node in &mut block.nodes {
        let operands: Vec<Option<bool>> = node.operands.iter().map(|&operand| known[operand]).collect_dyn();
        let ty = node.results.first().map(|&result| &block.types[result]);
        let truth = match (&node.op, &operands[..], ty) {
            (Op::Training(_), ..) | (Op::Binary(Binary::And), [Some(false), _] | [_, Some(false)], _) => Some(false),
            (Op::Binary(Binary::Or), [Some(true), _] | [_, Some(true)], _) => Some(true),
            (Op::Binary(binary), &[Some(a), Some(b)], _) => Some(binary.apply(a.into(), b.into()).is_true()),
            (Op::Fill(fill), ..) if fill.ty.dtype() == DType::Bool => Some(fill.value.is_true()),
            (Op::Broadcast(_) | Op::Reshape(_), &[truth], _) => truth,
            (Op::Select(_), &[Some(truth), ..], Some(ty)) => {
                node.op = Reshape { shape: ty.shape().to_vec() }.into();
                node.operands = Values::from_elem(node.operands[2 - usize::from(truth)], 1);
                None
            }
            (Op::While(looped), [Some(false), ..], _) if looped.span.control == Control::When => {
                node.op.body_mut().into_iter().for_each(|body| clear_body(body, node.origin));
                None
            }
            _ => {
                let roles = node.op.ports().map_or(&[][..], |(roles, _)| roles);
                let if_invariant = |(&role, truth): (&Role, Option<bool>)| truth.filter(|_| role == Role::Invariant);
                let params: Vec<_> = roles.iter().zip(operands).map(if_invariant).collect_dyn();
                node.op.body_mut().into_iter().for_each(|body| stop_training(body, &params));
                None
            }
        };
        if let (Some(truth), Some(ty)) = (truth, ty) {
            known[node.results[0]] = Some(truth);
            (node.op, node.operands) = (Fill { ty: ty.clone(), value: truth.into() }.into(), Values::new());
        }
    }
}

/// Replaces a body that never runs with one that yields zeros, so that its inputs are no longer needed.
fn clear_body(body: &mut Block, origin: Origin) {
    body.nodes.clear();
    for index in 0..body.results.len() {
        let ty = body.types[body.results[index]].clone();
        body.results[index] =
            body.add_node(Fill { value: Scalar::of(ty.dtype(), 0.0), ty: ty.clone() }, &[], ty, origin);
    }
}
