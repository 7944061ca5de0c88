//! How each node that depends on the steps is computed in a stream, or why it cannot be.

use super::axes::Axes;
use super::mask::{Expression, MaskReader};
use super::offsets::Offsets;
use crate::error::{Error, Result, error};
use crate::ir::ops::{Attention, Iota, Role, Scan, Take, Yield, has_fast_kernels};
use crate::ir::{Block, Dim, Node, Op, PerValue, Value};

pub(super) enum Form {
    /// It treats each step apart, so it is copied, and can be run on any choice of the steps.
    RowWise,
    /// It is copied, but needs to know which sequence each step belongs to.
    PerSequence,
    Positions,
    /// A scan over the steps, whose carries last from run to run.
    Recurrent,
    /// A lookup of rows that are at most so many steps back.
    LookBack(usize),
    SelfAttention {
        window: Option<usize>,
        mask: Option<Expression>,
    },
    /// Attention without a mask to keys and values that the opening computes.
    CrossAttention,
}

/// What decides the forms of a block's nodes.
pub(super) struct Forms<'a> {
    block: &'a Block,
    axes: &'a Axes,
    producers: PerValue<Option<&'a Node>>,
    /// Whether each value depends on the steps, or on how many there are.
    pub(super) is_of_steps: PerValue<bool>,
    /// The most steps that the nodes which it has been asked about allow.
    pub(super) max_length: Option<usize>,
}

fn refusal(why: &str) -> Error {
    error!(Unsupported, "cannot be streamed, since {why}")
}

impl<'a> Forms<'a> {
    pub(super) fn new(block: &'a Block, axes: &'a Axes) -> Self {
        let steps = axes.steps();
        let mut is_of_steps = block.table(false);
        block.params.iter().for_each(|&param| is_of_steps[param] = steps.occur_in_type(&block.types[param]));
        for node in &block.nodes {
            let depends = node.operands.iter().any(|&operand| is_of_steps[operand])
                || node.op.any_atom(&mut |atom| steps.are_counted_by(atom));
            node.results.iter().for_each(|&result| is_of_steps[result] = depends);
        }
        Self { block, axes, producers: block.producers(), is_of_steps, max_length: None }
    }

    fn limit_length(&mut self, steps: Option<usize>) {
        self.max_length = self.max_length.into_iter().chain(steps).min();
    }

    /// The form of a node that depends on the steps.
    pub(super) fn of(&mut self, node: &Node) -> Result<Form> {
        let time = &self.axes.time;
        let operands = self.block.types_of(&node.operands);
        let has_steps = |operand: usize| operands[operand].shape().first() == Some(time);
        self.check_body(node)?;
        match &node.op {
            Op::While(_) => Ok(Form::PerSequence),
            Op::Iota(Iota { size, restarts: true }) if size == time => Ok(Form::Positions),
            Op::SegmentExpand(expand) if expand.level == *time => self.reading_statics(&node.operands),
            Op::Scan(scan) if scan.span.level == *time => self.scan(node, scan),
            &Op::Attention(attention) if has_steps(0) && operands[0].rank() == 3 => self.attention(node, attention),
            &Op::Take(take) if take.depths == [1, 1] && has_steps(0) && has_steps(1) => self.look_back(node, take),
            Op::Take(take) if take.depths[1] == 1 && has_steps(1) => self.reading_statics(&node.operands[..1]),
            _ => self.row_wise(node),
        }
    }

    /// For a node that gives each step something of its sequence, which must then be known before the first step.
    fn reading_statics(&self, operands: &[Value]) -> Result<Form> {
        match operands.iter().any(|&operand| self.is_of_steps[operand]) {
            true => Err(refusal("it gives each step a value that depends on the whole sequence")),
            false => Ok(Form::PerSequence),
        }
    }

    /// Checks the body of a loop or a branch, which is copied as it is and so can keep no state.
    fn check_body(&self, node: &Node) -> Result<()> {
        let Some(body) = node.op.body() else { return Ok(()) };
        let mut inner = Forms::new(body, self.axes);
        for own in &body.nodes {
            let steps = self.axes.steps();
            let mut types = own.operands.iter().chain(&own.results).map(|&value| &body.types[value]);
            let has_steps =
                types.clone().any(|ty| steps.occur_in_type(ty)) || own.op.any_atom(&mut |it| steps.are_counted_by(it));
            let outcome = match &node.op {
                Op::Scan(_) if has_steps || types.any(|ty| self.axes.has_sequences(ty)) => {
                    Err(refusal("it counts the steps or the sequences, inside a step"))
                }
                Op::While(_) if has_steps => inner.of(own).and_then(|form| match form {
                    Form::RowWise | Form::PerSequence | Form::CrossAttention => Ok(()),
                    _ => Err(refusal("it would keep state inside a `cond` or a `while_loop`")),
                }),
                _ => inner.require_independent(own),
            };
            outcome.map_err(|error| error.in_op(own.op.name(), &own.origin))?;
        }
        Ok(())
    }

    fn row_wise(&mut self, node: &Node) -> Result<Form> {
        let Self { block, axes, .. } = *self;
        let operands = block.types_of(&node.operands);
        let sees_sequences = node.op.def().sequence_levels(&operands).iter().flatten().any(|level| *level == axes.time);
        if sees_sequences {
            let error = refusal("it needs the whole sequence, and so looks ahead");
            let hint = "a custom op that treats each step apart must say so in `rowwise_inputs`";
            return Err(if let Op::Custom(_) = node.op { error.hint(hint) } else { error });
        }
        if let Op::Conform(conform) = &node.op
            && let Some((from, to)) = operands[0].shape().first().zip(conform.shape.first())
            && from != to
            && [from, to].contains(&&axes.time)
        {
            let error = refusal(&format!("it takes the rows {from} for {to}"));
            return Err(error.hint(format!("declare each input that has a row for every step with {}", axes.time)));
        }
        let mut types = node.operands.iter().chain(&node.results).map(|&value| &block.types[value]);
        if !axes.steps().are_kept_apart_by(block, node) || types.any(|ty| axes.has_sequences(ty)) {
            return Err(refusal("it mixes, pads or counts the steps, and so looks ahead"));
        }
        if let Op::Gather(_) = node.op
            && let Some(offsets) = Offsets::of(axes, &self.producers, node.operands[1]).filter(|it| it.is_relative)
        {
            let rows = operands[0].shape()[0].number();
            self.limit_length(rows.map(|rows| usize::try_from(rows.saturating_sub(offsets.greatest)).unwrap_or(0)));
        }
        Ok(Form::RowWise)
    }

    fn scan(&self, node: &Node, scan: &Scan) -> Result<Form> {
        if scan.span.reverse {
            return Err(refusal("it runs from the end of each sequence"));
        }
        if scan.results().any(|(value, how)| scan.is_sum_over_all(value, how) && how == Yield::Sum) {
            return Err(refusal("it sums over all sequences"));
        }
        for (&operand, &role) in node.operands.iter().zip(&scan.roles).filter(|(_, role)| **role != Role::Step) {
            self.reading_statics(&[operand])?;
            if role == Role::Carry {
                self.require_fixed_rows(operand, "a memory")?;
            }
        }
        Ok(Form::Recurrent)
    }

    fn look_back(&self, node: &Node, take: Take) -> Result<Form> {
        let Some(offsets) = Offsets::of(self.axes, &self.producers, node.operands[1]).filter(|it| it.is_relative)
        else {
            let error = refusal("it looks up steps that may be later ones, or any distance back");
            return Err(
                error.hint("the positions must be `sequence_positions` less constants, perhaps with `maximum(0.0)`")
            );
        };
        if offsets.greatest > 0 {
            return Err(refusal(&format!("it looks ahead by {}", offsets.greatest)));
        }
        if take.is_checked && offsets.may_be_negative {
            return Err(refusal("it looks up a position before the first step, which fails"));
        }
        self.require_fixed_rows(node.operands[0], "the rows that it keeps")?;
        Ok(Form::LookBack(offsets.least.unsigned_abs().try_into().unwrap_or(usize::MAX)))
    }

    fn attention(&mut self, node: &Node, attention: Attention) -> Result<Form> {
        let (&[q, k, v], masks) = node.operands.split_first_chunk().expect("attention has three operands");
        let dtype = self.block.types[q].dtype();
        if !has_fast_kernels(dtype.widened()) {
            return Err(refusal(&format!("its cache cannot hold {dtype}")).hint("compute it in f32"));
        }
        if !self.is_of_steps[k] && !self.is_of_steps[v] {
            if attention.is_causal || self.reading_statics(masks).is_err() {
                return Err(refusal("it attends to another sequence with a mask that depends on the step"));
            }
            let rows = self.block.types[k].shape();
            let is_cached = masks.is_empty()
                && rows.len() == 3
                && [q, k, v].iter().all(|&operand| self.require_fixed_rows(operand, "").is_ok());
            return Ok(if is_cached { Form::CrossAttention } else { Form::PerSequence });
        }
        if !attention.is_causal || !self.axes.has_row_per_step(&self.block.types[k]) {
            return Err(refusal("it is not marked as causal")
                .hint("use `Attention::causal`, even if a mask hides the later steps"));
        }
        [q, k, v].into_iter().try_for_each(|operand| self.require_fixed_rows(operand, "its heads"))?;
        let Some(&mask) = masks.first() else { return Ok(Form::SelfAttention { window: None, mask: None }) };
        let mut reader = MaskReader::new(self.block, &self.producers, self.axes, &self.is_of_steps);
        let expression = reader.read(mask).filter(|_| masks.len() == 1);
        self.limit_length(reader.max_length);
        let expression = expression.ok_or_else(|| {
            refusal("its mask is not made of the positions and the head by elementwise ops and lookups")
        })?;
        let (window, mask) = expression.without_window();
        Ok(Form::SelfAttention { window, mask })
    }

    fn require_fixed_rows(&self, value: Value, what: &str) -> Result<()> {
        let ty = &self.block.types[value];
        match ty.shape()[1..].iter().all(|size| size.fixed().is_some_and(|size| size > 0)) {
            true => Ok(()),
            false => Err(refusal(&format!("{what} must have a fixed size that is not zero, unlike {ty}"))),
        }
    }

    /// Checks a node that depends on no step, but must be computed in each run because its result is padded to the batch or
    /// belongs to no sequence.
    pub(super) fn require_independent(&self, node: &Node) -> Result<()> {
        self.check_body(node)?;
        if let Op::While(_) = node.op {
            return Ok(());
        }
        let counts = |dim: &Dim| self.axes.counts_sequences(dim);
        let flow = node.op.describe().axes;
        let operands = self.block.types_of(&node.operands);
        let mut axes = operands.iter().enumerate().flat_map(|(operand, ty)| {
            let of_sequences = (0..ty.rank()).filter(move |&axis| counts(&ty.shape()[axis]));
            of_sequences.map(move |axis| (operand, axis, ty.rank()))
        });
        let has_sequences = axes.clone().next().is_some() || node.op.dims().iter().any(counts);
        let mixes = axes.any(|(operand, axis, rank)| flow.mixes_axis(operand, axis, rank))
            || node.op.dims().iter().enumerate().any(|(index, dim)| counts(dim) && flow.mixes_size(index))
            || (has_sequences && !node.results.iter().all(|&it| self.axes.has_sequences(&self.block.types[it])));
        if mixes { Err(refusal("it mixes or counts the sequences of the batch")) } else { Ok(()) }
    }
}
