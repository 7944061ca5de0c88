//! Telling the user what runs on real tokens alone, and what does not.

use std::fmt;

use indexmap::IndexMap;

use super::forms::Form;
use super::needs::{Blame, Needs};
use super::sources::Sources;
use crate::erased::IteratorExt;
use crate::ir::{Node, Op};

/// What [`Program::unpad`](crate::Program::unpad) has done. Its `Display` form is a short report for users.
///
/// The first line counts the matmuls with weights, convolutions included, and the attentions that run on real tokens
/// alone. Each further line gives a cause for which others stay padded, and names the op that is responsible.
#[derive(Clone, Debug)]
pub struct UnpadReport {
    ragged: Counts,
    all: Counts,
    /// What stays padded, by the name of the op that is responsible and the reason.
    causes: IndexMap<(&'static str, &'static str), Cause>,
    /// When a sequence keeps its padding in a run.
    exceptions: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    matmuls: usize,
    attentions: usize,
}

#[derive(Clone, Debug, Default)]
struct Cause {
    padded: Counts,
    /// The title of each node that is responsible, by its index.
    nodes: IndexMap<usize, String>,
}

impl Counts {
    /// Counts a node if it is costly work on all positions.
    fn of(sources: &Sources<'_>, node: &Node, form: &Form) -> Option<Self> {
        let Sources { block, grid, is_fed, .. } = sources;
        let has_positions = |operand: usize| {
            let value = node.operands[operand];
            is_fed[value] && grid.has_positions(block.types[value].shape())
        };
        let has_weights = |operand: usize| has_positions(1 - operand) && !is_fed[node.operands[operand]];
        let is_outer_product = || node.op.as_matmul(&block.types_of(&node.operands)).is_some_and(|it| it.1[1].is_one());
        let is_scores = || block.types[node.results[0]].count().divide(&(grid.positions() * &grid.time)).is_some();
        let attention = Counts { matmuls: 0, attentions: 1 };
        match node.op {
            Op::MatMul(_) | Op::Conv(_) if (has_weights(0) || has_weights(1)) && !is_outer_product() => {
                Some(Counts { matmuls: 1, attentions: 0 })
            }
            Op::Attention(_) if has_positions(0) || has_positions(1) => Some(attention),
            Op::Softmax(_) if is_scores() && !matches!(form, Form::Ragged { .. }) => Some(attention),
            _ => None,
        }
    }

    fn add(&mut self, other: Counts) {
        self.matmuls += other.matmuls;
        self.attentions += other.attentions;
    }
}

impl UnpadReport {
    pub(super) fn new(sources: &Sources<'_>, needs: &Needs, forms: &[Form]) -> Self {
        let nodes = &sources.block.nodes;
        let title = |index: usize| nodes[index].origin.title(nodes[index].op.name());
        let reads = needs.reads.iter().map(|&(index, _)| format!("{} reads one of its padded positions", title(index)));
        let empty = needs.reader_of_empty.map(|index| format!("it has no real token for {} to choose", title(index)));
        let mut report = Self {
            ragged: Counts::default(),
            all: Counts::default(),
            causes: IndexMap::new(),
            exceptions: reads.chain(empty).collect_dyn(),
        };
        for (index, (node, form)) in nodes.iter().zip(forms).enumerate() {
            let Some(counts) = Counts::of(sources, node, form) else { continue };
            report.all.add(counts);
            if matches!(form, Form::Ragged { .. } | Form::Attention(_)) {
                report.ragged.add(counts);
                continue;
            }
            let need = needs.of_node(node, index);
            let (culprit, reason) = match need.blame {
                _ if needs.has_real_keys(node) => (Some(index), "has queries from another sequence"),
                _ if !need.slack.is_empty() => (Some(index), reason_for_own_form(node, form)),
                Blame::Node(reader) => (Some(reader), reason_for_reading(&nodes[reader].op)),
                Blame::Result => (None, "the time axis is not found in a result, or state is assigned all positions"),
            };
            let cause = report.causes.entry((culprit.map_or("", |it| nodes[it].op.name()), reason)).or_default();
            cause.padded.add(counts);
            cause.nodes.extend(culprit.map(|culprit| (culprit, title(culprit))));
        }
        report
    }
}

/// Why a node stays padded, although only its real positions are needed.
fn reason_for_own_form(node: &Node, form: &Form) -> &'static str {
    match (&node.op, form) {
        (Op::Softmax(_), Form::Pairwise) => "is part of an attention that the fused kernel cannot compute",
        (Op::MatMul(_), _) => "has no form with a row for each token",
        (op, _) => reason_for_reading(op),
    }
}

/// Why a node needs the padded positions of its operands.
fn reason_for_reading(op: &Op) -> &'static str {
    match op {
        Op::Attention(_) | Op::Softmax(_) => "has no mask that is shown to hide the padded keys",
        Op::Reduce(_) | Op::MatMul(_) | Op::Normalize(_) => "reduces over padded positions too",
        Op::Conv(_) | Op::WindowPool(_) | Op::Cumulative(_) | Op::Fourier(_) => "mixes padded positions with real ones",
        Op::Scan(_) | Op::While(_) | Op::Custom(_) | Op::CustomGradient(_) => "takes the padded batch as a whole",
        _ => "may read padded positions",
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [(self.matmuls, "matmul"), (self.attentions, "attention")].into_iter().filter(|it| it.0 > 0);
        let parts = counts.map(|(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }));
        f.write_str(&parts.collect_dyn::<Vec<_>>().join(" and "))
    }
}

impl fmt::Display for UnpadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ragged, all, .. } = self;
        if all.matmuls + all.attentions == 0 {
            return f.write_str("no matmul or attention has the two axes of the mask, so none skips its padding");
        }
        write!(f, "{} of {} matmuls with weights", ragged.matmuls, all.matmuls)?;
        write!(f, " and {} of {} attentions run on real tokens alone", ragged.attentions, all.attentions)?;
        for (&(_, reason), cause) in &self.causes {
            write!(f, "\n  still padded: {}, since ", cause.padded)?;
            if let Some((_, first)) = cause.nodes.first() {
                write!(f, "{first} ")?;
            }
            f.write_str(reason)?;
            if cause.nodes.len() > 1 {
                write!(f, " (and {} more like it)", cause.nodes.len() - 1)?;
            }
        }
        self.exceptions.iter().try_for_each(|exception| write!(f, "\n  a sequence keeps its padding if {exception}"))
    }
}
