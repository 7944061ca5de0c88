//! Building the new program, with each node in the form that was chosen for it.

use super::attention::RaggedAttention;
use super::flow::operand_layouts;
use super::forms::Form;
use super::layout::Layout;
use super::needs::Needs;
use super::prover::Prover;
use super::ragged;
use super::sources::Sources;
use super::tokens::{Padding, Tokens};
use crate::erased::IteratorExt;
use crate::ir::ops::Recompute;
use crate::ir::{Copier, Node, Op, PerValue, Value, Var, Vars};
use crate::passes::rewrite::Replay;

pub(super) struct Rebuilder<'a, 'g> {
    sources: &'a Sources<'a>,
    prover: &'a Prover<'a>,
    tokens: Tokens<'g>,
    copier: Copier<'a, 'g>,
    /// Each value in its old shape, if that has been built.
    padded: PerValue<Option<Var<'g>>>,
    /// Each value that is computed with a row for each token, with the layout that it had.
    ragged: PerValue<Option<(Layout, Var<'g>)>>,
    /// The rows that were last picked from the padded form of each value.
    picked: PerValue<Option<(Layout, Var<'g>)>>,
}

impl<'a, 'g> Rebuilder<'a, 'g> {
    /// Starts by building the axis of tokens. `params` has the new program's inputs and state.
    pub(super) fn new(prover: &'a Prover<'a>, needs: &Needs, params: PerValue<Option<Var<'g>>>) -> Self {
        let sources = prover.sources;
        let mask = params[sources.mask].expect("the mask is an input");
        let g = mask.guard();
        let is_real = mask.not_equal(0.0);
        let mut replay = Replay::new(g, sources.block);
        let compute = &mut |value| replay.get(value, |param| params[param], Op::clone);
        let hits = needs.reads.iter().map(|(_, read)| read.hits_padding(is_real, compute));
        let is_empty = needs.reader_of_empty.map(|_| !is_real.max_axis(1));
        let is_whole = hits.chain(is_empty).reduce(|a, b| a | b);

        let mut copier = Copier::new(g, &[]);
        copier.keeps_names = true;
        let tokens = Tokens::new(&sources.grid, is_real, is_whole);
        let [ragged, picked] = [(); 2].map(|()| sources.block.table(None));
        Self { sources, prover, tokens, copier, padded: params, ragged, picked }
    }

    pub(super) fn node(&mut self, node: &Node, form: &Form) {
        let g = self.tokens.steps.guard();
        if g.has_failed() {
            return;
        }
        g.at(&node.origin, || match (form, &node.op) {
            (_, Op::Recompute(scope)) => self.recompute(node, scope),
            (Form::Ragged { layout, operands }, _) => {
                let results = self.apply(node, layout, operands);
                node.results.iter().zip(results).for_each(|(&it, rows)| self.ragged[it] = Some((layout.clone(), rows)));
            }
            (Form::Attention(layouts), &Op::Attention(op)) => {
                let operands = [0, 1, 2].map(|operand| self.rows(node.operands[operand], &layouts.keys));
                let masks = self.attention_masks(node);
                let Self { sources, prover, ref tokens, .. } = *self;
                let rows = RaggedAttention { sources, prover, tokens, node, layouts }.build(op, operands, &masks);
                self.ragged[node.results[0]] = Some((layouts.keys.clone(), rows));
            }
            (_, Op::Attention(_)) => {
                let operands = [0, 1, 2].map(|operand| self.whole(node.operands[operand]));
                let operands = [&operands[..], &self.attention_masks(node)].concat();
                self.padded[node.results[0]] = Some(g.emit(node.op.clone(), &operands)[0]);
            }
            (_, Op::Slice(slice)) if slice.axis == 1 && self.has_leading_tokens(node.operands[0]) => {
                let shape = self.sources.block.types[node.results[0]].shape();
                let rows = self.ragged[node.operands[0]].as_ref().map(|&(_, rows)| rows);
                self.padded[node.results[0]] = rows.map(|rows| self.tokens.slice(rows, slice).reshaped(shape));
            }
            _ => {
                node.operands.iter().for_each(|&operand| _ = self.whole(operand));
                self.copier.node(self.sources.block, node, &mut self.padded);
            }
        });
    }

    /// Whether a value is ragged, and was `[batch, time, ..]`.
    fn has_leading_tokens(&self, value: Value) -> bool {
        let leading = self.sources.grid.leading(self.sources.block.types[value].shape());
        self.ragged[value].as_ref().is_some_and(|(layout, _)| Some(layout) == leading.as_ref())
    }

    /// The masks of an attention op. One that is not learned gets no gradient, which lets the op have its fused one.
    fn attention_masks(&mut self, node: &Node) -> Vars<'g> {
        let mask = |&mask: &Value| {
            let whole = self.whole(mask);
            if self.sources.is_data[mask] || !whole.dtype().is_float() { whole } else { whole.stop_gradient() }
        };
        node.operands[3..].iter().map(mask).collect_dyn()
    }

    fn apply(&mut self, node: &Node, layout: &Layout, layouts: &[Layout]) -> Vars<'g> {
        let operand = |(&value, layout): (&Value, &Layout)| match layout.is_empty() {
            true => self.whole(value),
            false => self.rows(value, layout),
        };
        let operands: Vars<'g> = node.operands.iter().zip(layouts).map(operand).collect_dyn();
        if self.tokens.steps.guard().has_failed() {
            return Vars::from_elem(self.tokens.steps, node.results.len());
        }
        ragged::apply(&self.tokens, self.sources.block, node, (layout, layouts), &operands)
    }

    /// Passes on each value of a recompute scope in the form in which it is computed.
    fn recompute(&mut self, node: &Node, scope: &Recompute) {
        let own_form = |&value: &Value| self.ragged[value].as_ref().map(|(_, rows)| *rows).or(self.padded[value]);
        let operands: Vars<'g> = node.operands.iter().filter_map(own_form).collect_dyn();
        let results = self.tokens.steps.guard().emit(scope.clone(), &operands);
        for ((&result, &operand), var) in node.results.iter().zip(&node.operands).zip(results) {
            match self.ragged[operand].clone() {
                Some((layout, _)) => self.ragged[result] = Some((layout, var)),
                None => self.padded[result] = Some(var),
            }
        }
    }

    /// A value in its old shape. Only the positions that are needed of it are right.
    fn whole(&mut self, value: Value) -> Var<'g> {
        let shape = self.sources.block.types[value].shape();
        let pad = |(layout, rows): &(Layout, Var<'g>)| self.tokens.pad(*rows, layout, shape, Padding::Copies);
        let whole = self.padded[value].or_else(|| self.ragged[value].as_ref().map(pad));
        *self.padded[value].insert(whole.expect("a value is built before it is read"))
    }

    /// A value with a row for each token.
    fn rows(&mut self, value: Value, layout: &Layout) -> Var<'g> {
        if let Some((_, rows)) = self.ragged[value].iter().chain(&self.picked[value]).find(|(own, _)| own == layout) {
            return *rows;
        }
        let rows = self.repeated_rows(value, layout).unwrap_or_else(|| {
            let whole = self.whole(value);
            self.tokens.unpad(whole, layout)
        });
        self.picked[value] = Some((layout.clone(), rows));
        rows
    }

    /// The rows of a fill or a broadcast, which need not be picked from all its copies.
    fn repeated_rows(&mut self, value: Value, layout: &Layout) -> Option<Var<'g>> {
        let Sources { block, grid, producers, .. } = self.sources;
        let is_repetition = |node: &&Node| matches!(node.op, Op::Fill(_) | Op::Broadcast(_));
        let node = producers[value].filter(is_repetition).filter(|_| grid.is_complete(layout))?;
        // A chain of broadcasts is followed for one step only, which bounds the depth of the recursion.
        let is_chain = node.operands.iter().any(|&operand| producers[operand].as_ref().is_some_and(is_repetition));
        let layouts = operand_layouts(grid, block, node, layout).filter(|it| !is_chain || !grid.is_complete(&it[0]))?;
        Some(self.apply(node, layout, &layouts)[0])
    }

    /// A value in its old shape, with zeros at the padded positions of any layout.
    pub(super) fn shown(&mut self, value: Value, layout: Option<&Layout>) -> Var<'g> {
        let Some(layout) = layout else { return self.whole(value) };
        let rows = self.rows(value, layout);
        self.tokens.pad(rows, layout, self.sources.block.types[value].shape(), Padding::Zeros)
    }
}
