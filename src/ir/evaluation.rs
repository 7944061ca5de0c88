//! Copies of a program that leave the state alone.

use std::sync::{Arc, OnceLock};

use super::ops::{Binary, Control, Fill, Reshape, Role};
use super::{Block, Declaration, Graph, Key, Node, Op, Program, StateRole, Value, Values};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::origin::Origin;
use crate::tensor::{DType, Scalar};

/// A program's copy for evaluation, once that has been asked for.
#[derive(Debug, Default)]
pub(super) struct EvaluationCache(OnceLock<Arc<Graph>>);

/// A graph is cloned in order to be changed, so the clone starts with no copy.
impl Clone for EvaluationCache {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Program {
    /// A copy that changes no state, whatever optimizer was added, and in which
    /// [`training`](super::Guard::training) is false: dropout does nothing, and batch norm uses its
    /// running statistics. Ops that are added to the copy later train as usual.
    ///
    /// The copy is made once and kept until the program changes, so an executor compiles it only once however often
    /// this is called.
    pub fn for_evaluation(&self) -> Program {
        let graph = self.graph.interface.evaluation.0.get_or_init(|| Arc::new(self.evaluation_graph()));
        Program { graph: Arc::clone(graph) }
    }

    /// The state that the program [assigns](super::Guard::assign) and that these values read, such as a running total.
    ///
    /// A copy for evaluation, a [pruned](Self::pruned) one, a [`Predictor`](crate::Predictor) and an ONNX export all
    /// drop those assignments, and so compute something else than an executor does with this program. Parameters are
    /// not listed, nor is state that is read only in evaluation, as the running statistics of a batch norm are.
    pub fn dropped_updates<'k>(&self, outputs: impl IntoIterator<Item = impl Into<Key<'k>>>) -> Result<Vec<&str>> {
        let Graph { block, interface } = &*self.graph;
        let roots = outputs.into_iter().map(|output| interface.value(output.into())).collect_dyn::<Result<Vec<_>>>()?;
        let mut block = block.clone();
        fix_mode(&mut block, true, &[]);
        let is_read = block.ancestors(roots);
        let dropped = interface.declarations.iter().filter(|(_, it)| model_update(it).is_some() && is_read[it.value]);
        Ok(dropped.map(|(name, _)| name.as_str()).collect_dyn())
    }

    /// The contents of a new copy for evaluation.
    pub(crate) fn evaluation_graph(&self) -> Graph {
        let mut graph = self.without_updates();
        fix_mode(&mut graph.block, false, &[]);
        graph
    }

    /// The contents of a copy for evaluation that keeps the [dropped updates](Self::dropped_updates) of these values, and
    /// those of the updates themselves.
    pub(crate) fn evaluation_graph_with_updates(&self, roots: &[Value]) -> Graph {
        let interface = &self.graph.interface;
        let mut training = self.graph.block.clone();
        fix_mode(&mut training, true, &[]);
        let mut kept: Vec<&Declaration> = Vec::new();
        loop {
            let is_read = training.ancestors(roots.iter().copied().chain(kept.iter().filter_map(|it| it.update)));
            let read = interface.declarations.values().filter(|it| model_update(it).is_some() && is_read[it.value]);
            let known = std::mem::replace(&mut kept, read.collect_dyn()).len();
            if kept.len() == known {
                break;
            }
        }

        let mut graph = Graph::clone(&self.graph);
        let is_kept = |state: Value| kept.iter().any(|declared| declared.value == state);
        graph.interface.declarations.values_mut().filter(|it| !is_kept(it.value)).for_each(|it| it.update = None);
        // Reading assigned state by its name is `select(training, assigned value, state)`, and must give the assigned value here
        // as it does in training. A batch norm chooses its statistics in the same form, but has not assigned those.
        let is_read_by_name = |node: &Node| {
            let (Op::Select(_), &[_, chosen, state]) = (&node.op, &node.operands[..]) else { return false };
            let update = interface.declaration_of(state).and_then(|(.., declared)| model_update(declared));
            update.is_some_and(|update| {
                update != node.results[0]
                    && (chosen == update || is_kept(state) || interface.assigned.contains_key(&chosen))
            })
        };
        for (node, in_training) in graph.block.nodes.iter_mut().zip(&training.nodes) {
            if is_read_by_name(node) {
                *node = in_training.clone();
            }
        }
        fix_mode(&mut graph.block, false, &[]);
        graph
    }

    pub(crate) fn without_updates(&self) -> Graph {
        let mut graph = Graph::clone(&self.graph);
        for declared in graph.interface.declarations.values_mut() {
            declared.update = None;
        }
        graph
    }
}

/// What the program assigns to a declaration, if that is state of the model.
fn model_update(declared: &Declaration) -> Option<Value> {
    declared.update.filter(|_| declared.kind.role() == Some(StateRole::Model))
}

/// Makes `training` a constant, and cuts off what is then never selected or run, so that its inputs are not
/// needed. `params` has the known truth of each parameter. Each value keeps its number, and so its names.
fn fix_mode(block: &mut Block, is_training: bool, params: &[Option<bool>]) {
    // For each `bool` value, the truth of all its elements, if that is known.
    let mut known = block.table(None);
    for (&param, &truth) in block.params.iter().zip(params) {
        known[param] = truth;
    }
    for node in &mut block.nodes {
        let operands: Vec<Option<bool>> = node.operands.iter().map(|&operand| known[operand]).collect_dyn();
        let ty = node.results.first().map(|&result| &block.types[result]);
        let truth = match (&node.op, &operands[..], ty) {
            (Op::Training(_), ..) => Some(is_training),
            (Op::Binary(Binary::And), [Some(false), _] | [_, Some(false)], _) => Some(false),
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
                node.op.body_mut().into_iter().for_each(|body| clear_body(body, &node.origin));
                None
            }
            _ => {
                let roles = node.op.ports().map_or(&[][..], |(roles, _)| roles);
                let if_invariant = |(&role, truth): (&Role, Option<bool>)| truth.filter(|_| role == Role::Invariant);
                let params: Vec<_> = roles.iter().zip(operands).map(if_invariant).collect_dyn();
                node.op.body_mut().into_iter().for_each(|body| fix_mode(body, is_training, &params));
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
fn clear_body(body: &mut Block, origin: &Origin) {
    body.nodes.clear();
    for index in 0..body.results.len() {
        let ty = body.types[body.results[index]].clone();
        body.results[index] =
            body.add_node(Fill { value: Scalar::of(ty.dtype(), 0.0), ty: ty.clone() }, &[], ty, origin);
    }
}
