//! Self-attention among the tokens that are kept, and the mask that it still needs.

use std::cmp::Ordering;

use super::fact::Fact;
use super::needs::AttentionLayouts;
use super::prover::{Case, Pair, Prover};
use super::sources::Sources;
use super::tokens::{Tokens, take};
use crate::erased::IteratorExt;
use crate::ir::ops::{Attention, Fill};
use crate::ir::{Dim, Node, Type, Value, Var};
use crate::tensor::{DType, Scalar};

/// A mask that is a function of whether the query and the key are real, and of which comes first.
#[derive(Clone, Debug, PartialEq)]
enum Rule {
    Always(Scalar),
    Either(Test, Box<[Rule; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Test {
    KeyIsReal,
    QueryIsReal,
    KeyIsEarlier,
    KeyIsNotLater,
}

impl Rule {
    fn either(test: Test, yes: Rule, no: Rule) -> Rule {
        if yes == no { yes } else { Rule::Either(test, Box::new([yes, no])) }
    }

    /// The rule that a mask follows among the tokens that are kept, if it has one.
    fn of(prover: &Prover<'_>, mask: Value, pair: Pair<'_>, may_keep_padding: bool) -> Option<Rule> {
        let cell = |order: Ordering, is_query_real: bool, is_key_real: bool| {
            // A position cannot be both real and padded, so any answer will do for that case.
            let order = if order.is_eq() && is_query_real != is_key_real { Ordering::Less } else { order };
            let case = Case { order, is_query_real, is_key_real, is_binary: false };
            if let Fact::Number(term) = prover.find(mask, pair, case).fact { Some(Rule::Always(term)) } else { None }
        };
        let by_query =
            |order, key| Some(Rule::either(Test::QueryIsReal, cell(order, true, key)?, cell(order, false, key)?));
        let by_key = |order| match may_keep_padding {
            true => Some(Rule::either(Test::KeyIsReal, by_query(order, true)?, by_query(order, false)?)),
            false => cell(order, true, true),
        };
        let so_far = Rule::either(Test::KeyIsEarlier, by_key(Ordering::Less)?, by_key(Ordering::Equal)?);
        Some(Rule::either(Test::KeyIsNotLater, so_far, by_key(Ordering::Greater)?))
    }

    /// Whether it is `number` for the keys up to the query, and what it is for the later ones.
    fn after_query(&self, number: f64) -> Option<Fact> {
        match self {
            Rule::Always(all) if all.real() == number => Some(Fact::Number(*all)),
            Rule::Either(Test::KeyIsNotLater, cases) => match **cases {
                [Rule::Always(so_far), Rule::Always(later)] if so_far.real() == number => Some(Fact::Number(later)),
                _ => None,
            },
            _ => None,
        }
    }

    /// Builds it with four axes, of which those that it does not depend on have size 1.
    fn build<'g>(&self, tokens: &Tokens<'g>, dtype: DType) -> Var<'g> {
        let g = tokens.steps.guard();
        let (test, [yes, no]) = match self {
            &Rule::Always(value) => return g.source(Fill { ty: Type::new(dtype, [Dim::ONE; 4]), value }),
            Rule::Either(test, cases) => (test, cases.each_ref().map(|case| case.build(tokens, dtype))),
        };
        let is_real = || take(tokens.is_real, [0, 0], tokens.steps.padded_with_zeros()).unsqueeze(1);
        let ranks = || g.arange(tokens.level().longest());
        let condition = match test {
            Test::KeyIsReal => is_real().unsqueeze(2),
            Test::QueryIsReal => is_real().unsqueeze(3),
            Test::KeyIsEarlier => ranks().less(ranks().unsqueeze(1)),
            Test::KeyIsNotLater => ranks().less_equal(ranks().unsqueeze(1)),
        };
        condition.select(yes, no)
    }
}

/// An attention op whose queries, keys and values are all ragged.
pub(super) struct RaggedAttention<'a, 'g> {
    pub(super) sources: &'a Sources<'a>,
    pub(super) prover: &'a Prover<'a>,
    pub(super) tokens: &'a Tokens<'g>,
    pub(super) node: &'a Node,
    pub(super) layouts: &'a AttentionLayouts,
}

impl<'g> RaggedAttention<'_, 'g> {
    /// Builds the op on ragged operands. `masks` are its other operands, which are padded.
    pub(super) fn build(&self, mut op: Attention, operands: [Var<'g>; 3], masks: &[Var<'g>]) -> Var<'g> {
        let Self { sources, prover, tokens, node, layouts } = *self;
        let block = sources.block;
        // Any heads that were merged with the batch join the others.
        let queries = block.types[node.operands[0]].shape();
        let heads = [queries[0].divide(&sources.grid.batch).unwrap_or(Dim::ONE), queries[2].clone()];
        let operands = operands.map(|x| x.reshaped(&[tokens.level(), Dim::product(&heads), x.dim(-1)]));

        let has_rows = block.types[node.operands[3]].shape()[2] == sources.grid.time;
        let pair = Pair { key: &layouts.mask_keys, query: has_rows.then_some(&layouts.mask_queries) };
        let rule_of = |&mask: &Value| Rule::of(prover, mask, pair, tokens.may_keep_padding);
        let masks: Vec<Var<'g>> = match node.operands[3..].iter().map(rule_of).collect_dyn::<Option<Vec<_>>>() {
            None => masks.iter().map(|&mask| self.compacted(mask, &heads)).collect_dyn(),
            Some(rules) => match Self::causality(&rules) {
                Some(is_causal) => {
                    op.is_causal |= is_causal;
                    Vec::new()
                }
                None => self.rebuilt(&rules, masks),
            },
        };
        let result = operands[0].guard().emit(op, &[&operands[..], &masks].concat())[0];
        result.reshaped(&tokens.shape(&layouts.keys, block.types[node.results[0]].shape()))
    }

    /// Whether attention is causal, if that is all that the rules of its terms and truth values say.
    fn causality(rules: &[Rule]) -> Option<bool> {
        let term = rules[0].after_query(0.0)?;
        let keeps_score = rules.get(1).map_or(Some(true), |keeps| Some(!keeps.after_query(1.0)?.is_zero()))?;
        if term.is_low() { Some(true) } else { (term.is_zero() && keeps_score).then_some(false) }
    }

    /// Builds masks from their rules, in one shape.
    fn rebuilt(&self, rules: &[Rule], masks: &[Var<'g>]) -> Vec<Var<'g>> {
        let built: Vec<_> = rules.iter().zip(masks).map(|(rule, it)| rule.build(self.tokens, it.dtype())).collect_dyn();
        let size = |axis| built.iter().map(|mask| mask.dim(axis)).find(|size| !size.is_one()).unwrap_or(Dim::ONE);
        let shape = [size(0), Dim::ONE, size(2), self.tokens.level().longest()];
        built.iter().map(|mask| mask.broadcast_to(&shape)).collect_dyn()
    }

    /// The rows and columns of a mask that belong to the tokens, moved to the front. So a relative position bias keeps
    /// the distances that it had, whatever holes the padding made.
    fn compacted(&self, mask: Var<'g>, heads: &[Dim; 2]) -> Var<'g> {
        let batch = self.sources.grid.batch.clone();
        let [rows, keys] = [mask.dim(2), mask.dim(3)];
        let mask = match heads[0].is_one() {
            true => mask,
            false => {
                let full = mask.broadcast_to([batch.clone() * &heads[0], heads[1].clone(), rows.clone(), keys.clone()]);
                full.reshaped(&[batch, Dim::product(heads), rows.clone(), keys])
            }
        };
        let steps = self.tokens.steps.padded_with_zeros();
        let along = |mask: Var<'g>, axis| take(mask.moved(axis, 1), [0, 0], steps).moved(1, axis);
        along(if rows.is_one() { mask } else { along(mask, 2) }, 3)
    }
}
