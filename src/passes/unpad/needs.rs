//! Finding the padded positions of each value that no result depends on, from the results back to the inputs.

use super::fact::Fact;
use super::flow::operand_layouts;
use super::layout::{Layout, Place};
use super::prover::{Pair, Prover};
use super::reads::Read;
use super::sources::{Sources, is_movement};
use crate::erased::IteratorExt;
use crate::ir::ops::{Binary, Reduce, Reduction, RightLayout, Unary};
use crate::ir::{Node, Op, PerValue, Value};

/// Says that the padded positions of a value, in one layout, need not be right.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Slack {
    pub(super) layout: Layout,
    /// Whether they must still be low enough for a softmax to give them no weight.
    pub(super) stays_low: bool,
}

impl Slack {
    pub(super) fn free(layout: Layout) -> Self {
        Self { layout, stays_low: false }
    }
}

/// Why all of a value is needed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Blame {
    /// The node with this index reads its padded positions.
    Node(usize),
    /// It leads to a result or an update of state in which the time axis is not found.
    Result,
}

/// What the readers of a value need of it: the elements that are real in all of its slack layouts.
#[derive(Clone, Debug)]
pub(super) struct Need {
    pub(super) slack: Vec<Slack>,
    /// It matters only if there is no slack.
    pub(super) blame: Blame,
}

pub(super) struct Needs {
    values: PerValue<Option<Need>>,
    /// The nodes that read single positions, by index.
    pub(super) reads: Vec<(usize, Read)>,
    /// The results of the attention ops whose masks hide the padded keys.
    with_real_keys: Vec<Value>,
    /// The first node whose result for a sequence without real positions depends on the padding.
    pub(super) reader_of_empty: Option<usize>,
}

impl Needs {
    /// `roots` are the results, each with the layout in which its padded positions become zero.
    pub(super) fn new(sources: &Sources<'_>, prover: &Prover<'_>, roots: &[(Value, Option<Layout>)]) -> Self {
        let block = sources.block;
        let mut needs =
            Self { values: block.table(None), reads: Vec::new(), with_real_keys: Vec::new(), reader_of_empty: None };
        for (root, layout) in roots {
            needs.demand(sources, *root, layout.iter().cloned().map(Slack::free).collect_dyn(), Blame::Result);
        }
        for (index, node) in block.nodes.iter().enumerate().rev() {
            if let Op::Recompute(_) = node.op {
                for (&result, &operand) in node.results.iter().zip(&node.operands) {
                    let Need { slack, blame } = needs.of(result, index);
                    needs.demand(sources, operand, slack, blame);
                }
                continue;
            }
            let need = needs.of_node(node, index);
            let mut site = Site { sources, prover, node, slack: &need.slack, needs_real_position: false };
            let mut slack = site.operand_slack();
            if site.needs_real_position {
                needs.reader_of_empty = Some(index);
            }
            if matches!(node.op, Op::Attention(_)) && !slack[1].is_empty() {
                needs.with_real_keys.push(node.results[0]);
            }
            if slack.first().is_some_and(Vec::is_empty)
                && sources.is_data[node.operands[0]]
                && sources.is_fed[node.operands[0]]
                && let Some((read, layout)) = Read::of(sources, node)
            {
                needs.reads.push((index, read));
                slack[0].push(Slack::free(layout));
            }
            let has_positions = node.results.iter().any(|&it| sources.grid.has_positions(block.types[it].shape()));
            let blame = if need.slack.is_empty() && has_positions { need.blame } else { Blame::Node(index) };
            for (&operand, slack) in node.operands.iter().zip(slack) {
                needs.demand(sources, operand, slack, blame);
            }
        }
        needs
    }

    pub(super) fn slack(&self, value: Value) -> &[Slack] {
        self.values[value].as_ref().map_or(&[], |need| &need.slack)
    }

    /// Whether a node is an attention op that needs only the keys and values of real positions.
    pub(super) fn has_real_keys(&self, attention: &Node) -> bool {
        self.with_real_keys.contains(&attention.results[0])
    }

    /// What is needed of a result of the node with this index.
    fn of(&self, value: Value, index: usize) -> Need {
        self.values[value].clone().unwrap_or(Need { slack: Vec::new(), blame: Blame::Node(index) })
    }

    /// What is needed of all the results of a node.
    pub(super) fn of_node(&self, node: &Node, index: usize) -> Need {
        let needs = node.results.iter().filter_map(|&result| self.values[result].clone());
        needs.reduce(Need::and).unwrap_or(Need { slack: Vec::new(), blame: Blame::Node(index) })
    }

    /// Adds a reader. What is computed from the mask alone is cheap, and is always computed in full.
    fn demand(&mut self, sources: &Sources<'_>, value: Value, slack: Vec<Slack>, blame: Blame) {
        let new = Need { slack: if sources.is_data[value] { slack } else { Vec::new() }, blame };
        self.values[value] = Some(self.values[value].take().map_or(new.clone(), |old| old.and(new)));
    }
}

impl Need {
    /// What two readers need together.
    fn and(self, other: Need) -> Need {
        let blame = if self.slack.is_empty() { self.blame } else { other.blame };
        let shared = self.slack.into_iter().filter_map(|own| {
            let others = other.slack.iter().find(|it| it.layout == own.layout)?;
            Some(Slack { stays_low: own.stays_low || others.stays_low, ..own })
        });
        Need { slack: shared.collect_dyn(), blame }
    }
}

/// The layouts of the keys and values of an attention op, and those of its mask by key and by query.
pub(super) struct AttentionLayouts {
    pub(super) keys: Layout,
    pub(super) mask_keys: Layout,
    pub(super) mask_queries: Layout,
}

impl AttentionLayouts {
    /// Gives `None` unless the op has a mask, and keys for all positions.
    pub(super) fn of(sources: &Sources<'_>, node: &Node) -> Option<Self> {
        let Sources { block, grid, .. } = sources;
        let [keys, mask] = [*node.operands.get(1)?, *node.operands.get(3)?].map(|it| block.types[it].shape());
        (keys.len() == 4 && keys[1] == grid.time && mask[0] == keys[0]).then_some(())?;
        let batch = Some(Place { axis: 0, stride: keys[0].divide(&grid.batch)? }).filter(|_| !grid.batch.is_one());
        let on = |axis| Layout { batch: batch.clone(), time: Some(Place::whole(axis)) };
        Some(Self { keys: on(1), mask_keys: on(3), mask_queries: on(2) })
    }
}

/// A node, with the slack of its results.
struct Site<'a> {
    sources: &'a Sources<'a>,
    prover: &'a Prover<'a>,
    node: &'a Node,
    slack: &'a [Slack],
    /// Whether the slack that it has given its operands holds only for sequences with a real position.
    needs_real_position: bool,
}

impl Site<'_> {
    fn operand_slack(&mut self) -> Vec<Vec<Slack>> {
        let Site { sources: Sources { block, grid, is_masked, .. }, node, .. } = *self;
        let mut slack = vec![Vec::new(); node.operands.len()];
        let only_moves = is_movement(&node.op) || matches!(node.op, Op::StopGradient(_));
        for own in self.slack.iter().filter(|own| only_moves || !own.stays_low) {
            let layouts = operand_layouts(grid, block, node, &own.layout).unwrap_or_default();
            for (slack, layout) in slack.iter_mut().zip(layouts).filter(|(_, layout)| grid.is_complete(layout)) {
                slack.push(Slack { layout, ..own.clone() });
            }
        }
        if !node.operands.iter().any(|&operand| is_masked[operand]) {
            return slack;
        }
        match node.op {
            Op::Attention(_) => self.attention(&mut slack),
            Op::MatMul(matmul) => {
                let rank = block.types[node.results[0]].rank();
                let right_depth = rank - 2 + usize::from(matmul.right == RightLayout::Transposed);
                let depths = [rank - 1 - usize::from(matmul.transpose_left), right_depth];
                [0, 1].into_iter().for_each(|side| self.matmul(side, depths, &mut slack));
            }
            Op::Softmax(ref softmax) if !softmax.log => self.softmax(softmax.axis, &mut slack[0]),
            Op::Reduce(Reduce { reduction: Reduction::Max, ref axes, .. }) if axes.len() == 1 => {
                self.softmax(axes[0], &mut slack[0]);
            }
            ref op if op.is_elementwise() => self.elementwise(&mut slack),
            _ => {}
        }
        slack
    }

    /// The layouts that an operand may have with time on `axis`.
    fn layouts_along(&self, operand: usize, axis: usize) -> Vec<Layout> {
        let mut layouts = self.sources.grid.candidates(self.sources.block.types[self.node.operands[operand]].shape());
        layouts.retain(|layout| layout.time_axis() == Some(axis));
        layouts
    }

    /// A softmax or a maximum along the keys does not depend on those that are hidden.
    fn softmax(&mut self, axis: usize, slack: &mut Vec<Slack>) {
        for key in self.layouts_along(0, axis) {
            let query = query_beside(&key, slack);
            if self.prover.hides_padding(self.node.operands[0], Pair { key: &key, query: query.as_ref() }) {
                self.needs_real_position |= query.is_none();
                slack.push(Slack { layout: key, stays_low: true });
            }
        }
    }

    /// Where one side of a matmul is zero along the contracted axis, the other side does not matter.
    fn matmul(&mut self, side: usize, depths: [usize; 2], slack: &mut [Vec<Slack>]) {
        let weights = self.node.operands[side];
        let stacked = self.sources.block.types[weights].rank() - 2;
        let keys = if self.sources.is_masked[weights] { self.layouts_along(side, depths[side]) } else { Vec::new() };
        for key in keys.into_iter().filter(|key| key.batch.as_ref().is_none_or(|batch| batch.axis < stacked)) {
            let query = query_beside(&key, &slack[side]);
            let finding = self.prover.at_padding(weights, Pair { key: &key, query: query.as_ref() });
            // If both sides are masked, one of them must keep its zeros.
            if finding.fact.is_zero() && !slack[side].iter().any(|own| own.layout == key) {
                self.needs_real_position |= finding.needs_real_position && query.is_none();
                slack[1 - side].push(Slack::free(Layout { time: Some(Place::whole(depths[1 - side])), ..key }));
            }
        }
    }

    fn attention(&mut self, slack: &mut [Vec<Slack>]) {
        let Some(layouts) = AttentionLayouts::of(self.sources, self.node) else { return };
        let has_real_queries = slack[0].contains(&Slack::free(layouts.keys.clone()));
        let mask = self.node.operands[3];
        let has_rows = self.sources.block.types[mask].shape()[2] == self.sources.grid.time;
        let pair =
            Pair { key: &layouts.mask_keys, query: (has_real_queries && has_rows).then_some(&layouts.mask_queries) };
        // Self-attention whose padded queries matter needs all positions of its input anyway. And in causal attention,
        // such a query may come before all real keys.
        let is_causal = matches!(self.node.op, Op::Attention(op) if op.is_causal);
        let is_cross =
            !is_causal && self.sources.block.types[self.node.operands[0]].shape()[1] != self.sources.grid.time;
        if (has_real_queries || is_cross) && self.prover.hides_padding(mask, pair) {
            self.needs_real_position |= !has_real_queries;
            slack[1..3].iter_mut().for_each(|slack| slack.push(Slack::free(layouts.keys.clone())));
            slack[3].push(Slack { layout: layouts.mask_keys, stays_low: true });
        }
    }

    /// Where the mask decides the result, as in `x * mask` and `scores + low`, the other operands do not matter.
    fn elementwise(&mut self, slack: &mut [Vec<Slack>]) {
        let Site { sources, prover, node, .. } = *self;
        let result = node.results[0];
        if !sources.is_data[result] {
            return;
        }
        for key in sources.grid.candidates(sources.block.types[result].shape()) {
            let own = self.slack.iter().find(|own| own.layout == key);
            if own.is_some_and(|own| !own.stays_low) {
                continue;
            }
            let query = query_beside(&key, self.slack);
            let pair = Pair { key: &key, query: query.as_ref() };
            let finding = prover.at_padding(result, pair);
            let is_low = own.is_some() && finding.fact.is_low();
            let is_decided = is_low || matches!(finding.fact, Fact::Number(_));
            let facts: Vec<_> = node.operands.iter().map(|&it| prover.at_padding(it, pair)).collect_dyn();
            let is_times_zero = node.op == Op::Binary(Binary::Mul) && finding.fact.is_zero();
            let unselected = match (&node.op, &facts[0].fact) {
                (Op::Select(_), Fact::Number(truth)) => Some(1 + usize::from(truth.is_true())),
                _ => None,
            };
            for (operand, own) in facts.iter().enumerate() {
                let stays_low = match own.fact {
                    _ if unselected == Some(operand) => false,
                    Fact::Ordinary if is_decided => false,
                    Fact::Unknown if is_times_zero => false,
                    _ if own.fact.is_low() && (is_low || node.op == Op::Unary(Unary::Exp)) => true,
                    _ => continue,
                };
                self.needs_real_position |= query.is_none() && facts.iter().any(|it| it.needs_real_position);
                slack[operand].push(Slack { layout: key.clone(), stays_low });
            }
        }
    }
}

/// A layout of the same sequences as `key` but with another time axis, in which only real positions are needed.
fn query_beside(key: &Layout, slack: &[Slack]) -> Option<Layout> {
    let is_query = |it: &&Slack| !it.stays_low && it.layout.batch == key.batch && it.layout.time != key.time;
    slack.iter().find(is_query).map(|query| query.layout.clone())
}
