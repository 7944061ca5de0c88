//! Following a stored tensor through the IR, to where it meets the model's data.
//!
//! Whatever is computed from stored tensors alone, be it a transpose, a cast or a weight norm, is followed further. So
//! are loops and branches, and functions have been inlined. A use counts as a weight's unless a rule here explains it.

use rustc_hash::FxHashSet;

use super::contents::Contents;
use super::purpose::Purpose;
use crate::ir::ops::{Binary, Unary};
use crate::ir::{Dim, Op};
use crate::passes::{Dataflow, Definition, FlowId, FlowValue};
use crate::tensor::DType;

/// How many values a search visits at most, which keeps the whole analysis linear in the size of the model.
const MOST_VISITS: usize = 4096;

type Test<'t> = &'t dyn Fn(&FlowValue<'_>) -> bool;

/// What is known about a value of the program.
#[derive(Clone, Copy, Default)]
struct Facts {
    /// It is computed from a stored float tensor, and from no data.
    is_stored: bool,
    /// It is stored, and a square root went into it, as into the scale of a batch norm.
    has_root: bool,
    /// It is one number, or that number repeated.
    is_scalar: bool,
    /// It is an input, with at most its elements shifted, scaled or rearranged.
    is_raw: bool,
    /// It is a whole number of quantisation steps.
    is_quantised: bool,
    /// It is a linear function of data with stored weights and no bias yet, or a sum of those.
    is_projection: bool,
    /// A matmul or convolution with stored weights depends on it.
    feeds_layer: bool,
}

/// What a user makes of the tensor that is being followed.
enum Outcome {
    /// It has the same elements, or some of them.
    Copied,
    /// It is computed from the tensor, and from no data.
    Transformed,
    Found(Purpose),
    /// No gradient could come back from it.
    Nothing,
}

/// One use of a value that comes from the tensor that is being followed.
struct Use<'a> {
    contents: &'a Contents,
    /// Whether the value is no longer a plain copy of the tensor.
    is_transformed: bool,
    operand: FlowId,
    user: FlowId,
}

pub(super) struct Uses<'a> {
    flow: &'a Dataflow<'a>,
    facts: Vec<Facts>,
}

impl<'a> Uses<'a> {
    /// `holds_tensor` says which values are the model's stored float tensors.
    pub(super) fn new(flow: &'a Dataflow<'a>, holds_tensor: &dyn Fn(FlowId) -> bool) -> Self {
        let mut uses = Self { flow, facts: Vec::new() };
        for (id, value) in flow.values.iter().enumerate() {
            uses.facts.push(uses.derive_facts(value, holds_tensor(id)));
        }
        for (id, value) in flow.values.iter().enumerate().rev() {
            let feeds = |&user: &FlowId| uses.facts[user].feeds_layer || uses.is_layer(&flow.values[user]);
            uses.facts[id].feeds_layer = value.users.iter().any(feeds);
        }
        uses
    }

    fn is_layer(&self, value: &FlowValue<'_>) -> bool {
        matches!(value.op(), Some(Op::MatMul(_) | Op::Conv(_)))
            && value.operands.iter().any(|&operand| self.facts[operand].is_stored)
    }

    /// Whether it is broadcast and depends on no data, as a scale or a zero point for each channel is.
    fn is_repeated_constant(&self, id: FlowId) -> bool {
        let value = &self.flow.values[id];
        !value.is_data && matches!(value.op(), Some(Op::Broadcast(_)))
    }

    /// The facts of a value that follow from those of its operands.
    fn derive_facts(&self, value: &FlowValue<'_>, holds_tensor: bool) -> Facts {
        let operands = || value.operands.iter().map(|&operand| self.facts[operand]);
        let data = || value.operands.iter().filter(|&&id| self.flow.values[id].is_data).map(|&id| self.facts[id]);
        let op = value.op();
        let is_pointwise = matches!(op, Some(Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select(_)));
        let is_rearranged = value.is_copy() || matches!(op, Some(Op::Concat(_) | Op::Gather(_)));
        let is_stored = holds_tensor || (!value.is_data && operands().any(|it| it.is_stored));

        let is_raw = match op {
            None => matches!(value.definition, Definition::Declared(..)),
            // Repeating an input, to compare it with several centres say, is the start of a layer.
            Some(Op::Broadcast(_)) => false,
            Some(Op::Gather(_)) => self.facts[value.operands[0]].is_raw,
            _ => (is_pointwise || is_rearranged) && data().all(|it| it.is_raw),
        };
        let is_quantised = match op {
            Some(Op::Unary(Unary::Round)) => true,
            Some(Op::Cast(_)) if !(is_raw && value.is_data) => {
                let from = value.operands[0];
                matches!(self.flow.values[from].ty.dtype(), DType::I8 | DType::U8 | DType::I32)
                    || self.facts[from].is_quantised
            }
            Some(Op::Binary(Binary::Add | Binary::Sub | Binary::Min | Binary::Max)) => {
                let [a, b] = [0, 1].map(|side| self.facts[value.operands[side]]);
                a.is_quantised && (b.is_quantised || b.is_scalar || self.is_repeated_constant(value.operands[1]))
            }
            Some(Op::MatMul(_) | Op::Conv(_)) => {
                value.operands.iter().any(|&id| self.facts[id].is_quantised && !self.flow.values[id].is_data)
            }
            Some(Op::Select(_)) => operands().skip(1).any(|it| it.is_quantised),
            _ => value.is_copy() && operands().all(|it| it.is_quantised),
        };
        let is_projection = match op {
            Some(Op::Reduce(_)) => {
                let terms = self.flow.original(value.operands[0]);
                let has_weights =
                    terms.operands.iter().any(|&id| self.facts[id].is_stored && !self.facts[id].is_scalar);
                (matches!(terms.op(), Some(Op::Binary(Binary::Mul))) && has_weights)
                    || operands().all(|it| it.is_projection)
            }
            Some(Op::Gather(_)) => value.is_data && self.facts[value.operands[0]].is_stored,
            Some(Op::Binary(Binary::Add)) => operands().all(|it| it.is_projection),
            // A `Gemm` scales its result by an attribute.
            Some(Op::Binary(Binary::Mul)) => {
                self.facts[value.operands[0]].is_projection
                    && matches!(self.flow.values[value.operands[1]].op(), Some(Op::Fill(_)))
            }
            _ => self.is_layer(value) || (value.is_copy() && operands().all(|it| it.is_projection)),
        };
        Facts {
            is_stored,
            has_root: is_stored && (matches!(op, Some(Op::Unary(Unary::Sqrt))) || operands().any(|it| it.has_root)),
            is_scalar: value.ty.count().is_one()
                || matches!(op, Some(Op::Fill(_)))
                || ((is_pointwise || value.is_copy()) && operands().all(|it| it.is_scalar)),
            is_raw: is_raw && value.is_data,
            is_quantised,
            is_projection,
            feeds_layer: false,
        }
    }

    /// What each use says about the stored tensor that is the value `start`.
    pub(super) fn purposes(&self, start: FlowId, contents: &Contents) -> Vec<Purpose> {
        if contents.is_sinusoid {
            return vec![Purpose::Sinusoid];
        }
        let mut found = Vec::new();
        let mut seen = FxHashSet::default();
        let mut pending = vec![(start, false)];
        while let Some((operand, is_transformed)) = pending.pop() {
            for &user in &self.flow.values[operand].users {
                let next = match self.outcome(&Use { contents, is_transformed, operand, user }) {
                    Outcome::Copied => (user, is_transformed),
                    Outcome::Transformed => (user, true),
                    Outcome::Found(purpose) => {
                        found.push(purpose);
                        continue;
                    }
                    Outcome::Nothing => continue,
                };
                if seen.len() < MOST_VISITS && seen.insert(next) {
                    pending.push(next);
                }
            }
        }
        if found.is_empty() && contents.is_single {
            found.push(Purpose::Scalar);
        }
        found
    }

    fn outcome(&self, at: &Use<'_>) -> Outcome {
        let Use { contents, is_transformed, operand, user } = *at;
        let value = &self.flow.values[user];
        let is_empty_mask =
            matches!(value.op(), Some(Op::Attention(_))) && contents.is_for_all_heads && contents.is_all(0.0);
        let is_mask = contents.is_binary || contents.hides || is_empty_mask;
        let weight_if = |holds: bool, otherwise| Outcome::Found(if holds { Purpose::Weight } else { otherwise });
        match value.definition {
            Definition::Op(Op::StopGradient(_)) => Outcome::Nothing,
            Definition::Op(Op::Gather(_)) if value.operands[0] != operand => Outcome::Nothing,
            Definition::Op(Op::Compare(_)) if value.is_data && !is_transformed => Outcome::Found(Purpose::Bound),
            _ if value.ty.dtype() == DType::Bool && is_mask => Outcome::Found(Purpose::Mask),
            _ if value.ty.dtype() == DType::Bool => Outcome::Nothing,
            _ if value.is_copy() => Outcome::Copied,
            Definition::Either | Definition::Op(Op::Concat(_) | Op::Gather(_)) if !value.is_data => Outcome::Copied,

            Definition::Op(Op::MatMul(_) | Op::Binary(Binary::Mul)) if self.is_frequency(at) => {
                Outcome::Found(Purpose::Sinusoid)
            }
            Definition::Op(Op::MatMul(_) | Op::Conv(_)) => {
                let is_whole = !is_transformed && self.flow.values[operand].ty.count().is_one();
                weight_if(!contents.is_single || is_whole, Purpose::Scalar)
            }
            Definition::Op(Op::Unary(Unary::Sqrt)) if !is_transformed && contents.rank > 0 => {
                Outcome::Found(Purpose::Statistic)
            }
            Definition::Op(&Op::Binary(op)) => self.arithmetic(op, at),
            _ if !value.is_data => Outcome::Transformed,

            _ if contents.is_single => Outcome::Found(Purpose::Scalar),
            Definition::Carry => weight_if(!contents.is_all(0.0), Purpose::ZeroState),
            // A table of zeros and ones may be a one-hot embedding that is yet to be trained.
            Definition::Op(Op::Gather(_)) => weight_if(!contents.hides, Purpose::Mask),
            _ => weight_if(!is_mask, Purpose::Mask),
        }
    }

    /// The outcome of an elementwise op of two operands.
    fn arithmetic(&self, op: Binary, at: &Use<'_>) -> Outcome {
        let Use { contents, is_transformed, operand, user } = *at;
        let value = &self.flow.values[user];
        let is_right = value.operands[1] == operand;
        let partner_id = value.operands[usize::from(!is_right)];
        let partner = self.facts[partner_id];
        let is_root = |next: &FlowValue<'_>| matches!(next.op(), Some(Op::Unary(Unary::Sqrt)));

        let is_variance = op == Binary::Add && !value.is_data && partner.is_scalar && contents.rank > 0;
        let is_pruning_mask = contents.is_binary && op == Binary::Mul && !partner.is_scalar;
        let purpose = if !is_transformed && self.quantises(op, at, partner_id) {
            Purpose::QuantisationScale
        } else if !is_transformed && is_variance && self.leads_to(user, &is_root) {
            Purpose::Statistic
        } else if matches!(op, Binary::Add | Binary::Max) && contents.is_tiny() && self.guards_a_pole(user) {
            Purpose::Epsilon
        } else if !is_transformed && self.normalises_input(op, contents, partner, user) {
            Purpose::InputNormalisation
        } else if contents.is_single {
            if self.is_single_weight(op, at, partner_id) { Purpose::Weight } else { Purpose::Scalar }
        } else if self.is_additive_mask(op, contents, partner, user) {
            Purpose::Mask
        } else if is_right && self.standardises(op, at, partner_id) {
            Purpose::Standardisation
        } else if !value.is_data && !is_pruning_mask {
            return Outcome::Transformed;
        } else if contents.is_binary && !(op == Binary::Add && contents.is_vector && !is_transformed) {
            // The exception is a bias of zeros and ones, such as a fresh one of an LSTM's gates.
            Purpose::Mask
        } else {
            Purpose::Weight
        };
        Outcome::Found(purpose)
    }

    /// Whether it is a mask that is added to scores. An exporter may also have folded one that hides nothing into zeros.
    /// Those are told from a fresh bias of attention by being the same for all heads.
    fn is_additive_mask(&self, op: Binary, contents: &Contents, partner: Facts, user: FlowId) -> bool {
        if contents.hides {
            // The bias of a regression may be far below zero too.
            return contents.hides_some || !partner.is_projection;
        }
        let is_softmax = |next: &FlowValue<'_>| matches!(next.op(), Some(Op::Softmax(_)));
        op == Binary::Add && contents.is_all(0.0) && contents.is_for_all_heads && self.leads_to(user, &is_softmax)
    }

    /// Whether one element is the bias of a layer, or the weight of a model's only feature.
    fn is_single_weight(&self, op: Binary, at: &Use<'_>, partner_id: FlowId) -> bool {
        let partner = self.facts[partner_id];
        let shape = self.flow.values[at.user].ty.shape();
        let has_one_feature = shape.len() <= 1 || shape.last().is_some_and(Dim::is_one);
        // Exporters write the numbers in a model's source with no axes, so that shape needs more evidence.
        let has_axes = at.contents.rank > 0;
        let is_bias = partner.is_projection
            && match op {
                Binary::Add => has_axes || has_one_feature,
                Binary::Sub => has_axes,
                _ => false,
            };
        // A model that sums several scores, as a factorisation machine does, has one bias for them all.
        let sum = self.flow.original(partner_id);
        let is_sum_of_scores = matches!(sum.op(), Some(Op::Binary(Binary::Add)))
            && sum.operands.iter().all(|&id| self.flow.values[id].is_data);
        let is_shared_bias = op == Binary::Add && is_sum_of_scores && has_axes && has_one_feature;
        is_bias
            || is_shared_bias
            || (matches!(op, Binary::Add | Binary::Mul) && partner.is_raw && has_axes && has_one_feature)
    }

    /// Whether it shifts or scales a raw input on its way to a layer. That layer can learn whatever this could. A
    /// matrix that is added or multiplied is something else, such as an embedding of positions.
    fn normalises_input(&self, op: Binary, contents: &Contents, partner: Facts, user: FlowId) -> bool {
        let fits = match op {
            Binary::Sub | Binary::Div => true,
            Binary::Add | Binary::Mul => contents.is_vector,
            _ => false,
        };
        fits && partner.is_raw && self.facts[user].feeds_layer
    }

    /// Whether a right operand is the mean or the deviation in `(x - mean) / deviation`, or the mean in the folded form
    /// `x * scale + (bias - mean * scale)`.
    fn standardises(&self, op: Binary, at: &Use<'_>, partner: FlowId) -> bool {
        let has_stored_right = |value: &FlowValue<'_>| self.facts[value.operands[1]].is_stored;
        let scales = |next: &FlowValue<'_>| {
            matches!(next.op(), Some(Op::Binary(Binary::Mul | Binary::Div)))
                && next.operands.iter().any(|&id| self.facts[id].is_stored && !self.facts[id].is_scalar)
        };
        let left = self.flow.original(partner);
        match op {
            Binary::Sub if !left.is_data => self.facts[at.operand].has_root,
            Binary::Sub => at.contents.is_vector && self.leads_to(at.user, &scales),
            Binary::Div => {
                at.contents.is_vector
                    && left.is_data
                    && matches!(left.op(), Some(Op::Binary(Binary::Sub)))
                    && has_stored_right(left)
            }
            _ => false,
        }
    }

    /// Whether it is the scale or the zero point in `round(x / scale + zero)` or in `(steps - zero) * scale`. A scale may
    /// first be multiplied by another.
    fn quantises(&self, op: Binary, at: &Use<'_>, partner_id: FlowId) -> bool {
        let partner = self.facts[partner_id];
        let is_right = self.flow.values[at.user].operands[1] == at.operand;
        let dequantises = |next: &FlowValue<'_>| {
            matches!(next.op(), Some(Op::Binary(Binary::Mul)))
                && next.operands.iter().any(|&id| self.facts[id].is_quantised)
        };
        // Stored integers that multiply a whole tensor are a mask for pruning it, and no steps.
        let meets_steps =
            partner.is_quantised && (self.flow.values[partner_id].is_data || self.is_repeated_constant(at.operand));
        let is_quotient = matches!(self.flow.values[partner_id].op(), Some(Op::Binary(Binary::Div)));
        match op {
            Binary::Div => is_right && self.is_rounded(at.user),
            Binary::Add => is_quotient && self.is_rounded(at.user),
            Binary::Sub => is_right && meets_steps && self.leads_to(at.user, &dequantises),
            Binary::Mul => meets_steps || (partner.is_scalar && self.leads_to(at.user, &dequantises)),
            _ => false,
        }
    }

    /// Whether a value is rounded, perhaps after a shift and a clip.
    fn is_rounded(&self, id: FlowId) -> bool {
        let shifts_or_clips = |next: &FlowValue<'_>| {
            let has_one_source = next.operands.iter().filter(|&&id| self.flow.values[id].is_data).count() <= 1;
            matches!(next.op(), Some(Op::Select(_) | Op::Binary(Binary::Min | Binary::Max)))
                || (matches!(next.op(), Some(Op::Binary(Binary::Add))) && has_one_source)
        };
        self.leads_through(id, &shifts_or_clips, &|next| matches!(next.op(), Some(Op::Unary(Unary::Round))))
    }

    /// Whether it multiplies positions to give the angles of a sinusoidal or rotary encoding.
    fn is_frequency(&self, at: &Use<'_>) -> bool {
        let is_positions = |&id: &FlowId| {
            let original = self.flow.original(id);
            original.ty.dtype().is_integer()
                || !(original.is_data || self.facts[id].is_stored || self.facts[id].is_scalar)
        };
        let is_wave = |next: &FlowValue<'_>| matches!(next.op(), Some(Op::Unary(Unary::Sin | Unary::Cos)));
        self.flow.values[at.user].operands.iter().any(is_positions) && self.leads_to(at.user, &is_wave)
    }

    /// Whether a value goes into an op that is not smooth at zero.
    fn guards_a_pole(&self, id: FlowId) -> bool {
        self.leads_to(id, &|next| {
            matches!(next.op(), Some(Op::Unary(Unary::Sqrt | Unary::Log) | Op::Binary(Binary::Div | Binary::Pow)))
        })
    }

    /// Whether `test` holds for a user of a value, or of a copy of it.
    fn leads_to(&self, id: FlowId, test: Test<'_>) -> bool {
        self.leads_through(id, &|_| false, test)
    }

    /// Like [`leads_to`](Self::leads_to), and also follows the users for which `passes` holds.
    fn leads_through(&self, id: FlowId, passes: Test<'_>, test: Test<'_>) -> bool {
        let mut pending = vec![id];
        for _ in 0..MOST_VISITS {
            let Some(id) = pending.pop() else { break };
            for &user in &self.flow.values[id].users {
                let next = &self.flow.values[user];
                if next.is_copy() || matches!(next.op(), Some(Op::Concat(_))) || passes(next) {
                    pending.push(user);
                } else if test(next) {
                    return true;
                }
            }
        }
        false
    }
}
