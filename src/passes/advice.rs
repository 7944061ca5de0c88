//! What a trainer should tell its user about a model. These serve the `rillgraph` command, and are not stable.

use super::dataflow::{Dataflow, Definition, FlowId, FlowValue};
use super::prune::prune_to;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Binary, Constant, Distribution, Unary};
use crate::ir::{Graph, Init, Key, Kind, Op, Program, StateRole, Type};

impl Program {
    /// The name and type of each stored value of the model that optimizers leave alone, and what it is.
    #[doc(hidden)]
    pub fn untrained(&self) -> Vec<(&str, &Type, &'static str)> {
        let Graph { block, interface } = &*self.graph;
        let noted = |name: &str| interface.untrained_notes.get(name).copied();
        let state = interface.declarations.iter().filter_map(|(name, declared)| {
            let reason = match declared.kind {
                Kind::Parameter(_) if interface.frozen.contains(name) => "marked as not trainable in the model",
                Kind::State(_, StateRole::Model) => "buffers and other state, which get no gradient",
                _ => return None,
            };
            Some((name.as_str(), &block.types[declared.value], noted(name).unwrap_or(reason)))
        });
        let constants = interface
            .labels
            .iter()
            .filter_map(|(name, &value)| Some((name.as_str(), &block.types[value], noted(name)?)));
        state.chain(constants).collect_dyn()
    }

    /// Whether a value depends on dropout even in a copy for evaluation, as in a model exported in training mode.
    #[doc(hidden)]
    pub fn always_drops_out<'k>(&self, key: impl Into<Key<'k>>) -> Result<bool> {
        let mut graph = self.evaluation_graph();
        graph.block = prune_to(&graph.block, vec![graph.interface.value(key.into())?]);
        let flow = Dataflow::new(&graph);
        Ok(flow.values.iter().any(|value| is_dropout_mask(&flow, value)))
    }

    /// If a value is the result of a softmax or a sigmoid: which of the two, and any name of its logits.
    #[doc(hidden)]
    pub fn final_activation(&self, name: &str) -> Result<Option<(&'static str, Option<&str>)>> {
        let interface = &self.graph.interface;
        let flow = Dataflow::new(&self.graph);
        let output = flow.ids[interface.value(name.into())?];
        let is_log_softmax = |id| matches!(flow.original(id).op(), Some(Op::Softmax(op)) if op.log);
        let name_of = |logits: FlowId| {
            let fits = |value| flow.ids[value] == logits && flow.values[logits].ty == flow.values[output].ty;
            interface.labels.iter().find(|&(_, &value)| fits(value)).map(|(name, _)| name.as_str())
        };
        let mut pending = vec![output];
        let mut is_seen = vec![false; flow.values.len()];
        while let Some(id) = pending.pop() {
            if std::mem::replace(&mut is_seen[id], true) {
                continue;
            }
            let value = &flow.values[id];
            let operands = &value.operands[..];
            match value.definition {
                Definition::Op(Op::Softmax(op)) if !op.log => return Ok(Some(("softmax", name_of(operands[0])))),
                Definition::Op(Op::Unary(Unary::Sigmoid)) => return Ok(Some(("sigmoid", name_of(operands[0])))),
                Definition::Op(Op::Binary(Binary::Div)) if is_decomposed_softmax(&flow, value) => {
                    return Ok(Some(("softmax", None)));
                }
                Definition::Op(Op::Unary(Unary::Exp)) if is_log_softmax(operands[0]) => {
                    return Ok(Some(("softmax", name_of(operands[0]))));
                }
                // Probabilities are still that when they are clipped, chosen between or rearranged.
                Definition::Either | Definition::Op(Op::Binary(Binary::Min | Binary::Max)) => pending.extend(operands),
                Definition::Op(Op::Select(_)) => pending.extend(&operands[1..]),
                Definition::Op(Op::Gather(_)) => pending.push(operands[0]),
                _ if value.is_copy() => pending.push(operands[0]),
                _ => {}
            }
        }
        Ok(None)
    }
}

/// Whether a quotient is `exp(x) / sum(...)`.
fn is_decomposed_softmax(flow: &Dataflow<'_>, quotient: &FlowValue<'_>) -> bool {
    let [above, below] = [0, 1].map(|side| flow.original(quotient.operands[side]).op());
    matches!((above, below), (Some(Op::Unary(Unary::Exp)), Some(Op::Reduce(_))))
}

/// Whether a value compares uniform draws with a rate that no input can set to zero. Stochastic depth is often written
/// as `floor(draws + rate)` instead.
fn is_dropout_mask(flow: &Dataflow<'_>, value: &FlowValue<'_>) -> bool {
    let sides = match value.op() {
        Some(Op::Compare(_)) => &value.operands,
        Some(Op::Unary(Unary::Floor)) => &flow.original(value.operands[0]).operands,
        _ => return false,
    };
    let is_rate = |id: FlowId| !flow.values[id].is_data && stored_number(flow, id) != Some(0.0);
    matches!(sides[..], [a, b] if (is_uniform_draw(flow, a) && is_rate(b)) || (is_uniform_draw(flow, b) && is_rate(a)))
}

/// Whether a value is uniform draws, which ONNX's ops scale and shift to their range.
fn is_uniform_draw(flow: &Dataflow<'_>, id: FlowId) -> bool {
    let mut value = flow.original(id);
    while matches!(value.op(), Some(Op::Binary(_)))
        && matches!(flow.original(value.operands[1]).op(), Some(Op::Fill(_)))
    {
        value = flow.original(value.operands[0]);
    }
    matches!(value.op(), Some(Op::Random(random)) if random.distribution == Distribution::Uniform)
}

/// The first element of a value that is stored in the program, or that a stored flag selects.
fn stored_number(flow: &Dataflow<'_>, id: FlowId) -> Option<f64> {
    let first = |value: &FlowValue<'_>| match value.definition {
        Definition::Op(Op::Fill(fill)) => Some(fill.value),
        Definition::Op(Op::Constant(Constant(tensor))) => tensor.scalars().next(),
        Definition::Declared(declared) => match declared.kind.init()? {
            Init::Value(tensor) => tensor.scalars().next(),
            _ => None,
        },
        _ => None,
    };
    let mut value = flow.original(id);
    if let Some(Op::Select(_)) = value.op() {
        let is_first = first(flow.original(value.operands[0]))?.is_true();
        value = flow.original(value.operands[if is_first { 1 } else { 2 }]);
    }
    Some(first(value)?.real())
}
