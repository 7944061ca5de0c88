//! Recognising the guards that say only that an axis is not of size 1.
//!
//! PyTorch records such a guard for every size that it computes, because an axis of size 1 changes which memory layouts
//! count as contiguous. The graph means the same without them, and with them a ResNet would refuse small images.

use rustc_hash::FxHashSet;

use super::expression::apply;
use super::schema::{Graph, SymInt};
use crate::erased::{IteratorExt, SliceExt};
use crate::ir::{Formula, Token};

/// Two sizes are taken to be the same if they agree in this many runs.
const RUNS: usize = 64;

/// A size in each of those runs.
type Samples = Vec<u64>;

/// The open sizes of the tensors of a graph.
pub(super) struct RecordedSizes {
    /// The symbols of the inputs' axes.
    symbols: Vec<String>,
    /// In ascending order.
    sizes: Vec<Samples>,
}

impl RecordedSizes {
    /// `parse` gives the formula of a recorded size.
    pub(super) fn new(graph: &Graph, symbols: Vec<String>, parse: &dyn Fn(&str) -> Option<Vec<Token>>) -> Self {
        let all = graph.tensor_values.values().flat_map(|meta| &meta.sizes);
        let texts: FxHashSet<&str> =
            all.filter_map(|size| if let SymInt::Expr(it) = size { Some(&*it.expr_str) } else { None }).collect_dyn();
        let mut recorded = Self { symbols, sizes: Vec::new() };
        recorded.sizes = texts.into_iter().filter_map(|text| recorded.sample(&parse(text)?)).collect_dyn();
        recorded.sizes.sort_dyn();
        recorded
    }

    /// Whether a guard is `size != 1`, or `stride % (stride * size) != 0`, for a product of recorded sizes.
    pub(super) fn is_unit_guard(&self, guard: &[Token]) -> bool {
        let differs_from = |number: f64| [Token::Number(number), apply("equal"), apply("not")];
        if let Some(size) = guard.strip_suffix(&differs_from(1.0)) {
            return self.is_product(size);
        }
        let operands = guard.strip_suffix(&differs_from(0.0)).and_then(|rest| rest.strip_suffix(&[apply("mod")]));
        let second_over_first = [apply("div"), Token::Number(-1.0), apply("pow"), apply("round")];
        operands.is_some_and(|both| self.is_product(&[both, &second_over_first].concat()))
    }

    fn is_product(&self, formula: &[Token]) -> bool {
        let Some(mut rest) = self.sample(formula) else { return false };
        for size in self.sizes.iter().rev() {
            while rest.iter().zip(size).all(|(rest, size)| rest.is_multiple_of(*size)) {
                rest.iter_mut().zip(size).for_each(|(rest, size)| *rest /= size);
            }
        }
        rest.iter().all(|&rest| rest == 1)
    }

    /// The values of a formula for large inputs, if all are whole numbers above 1.
    fn sample(&self, tokens: &[Token]) -> Option<Samples> {
        const LEAST: usize = 10_000;

        let formula = Formula::new(tokens.to_vec())?;
        let value_in = |run: usize| {
            // An odd step takes a symbol through all remainders of a power of two, and each symbol has its own step.
            let step = |name: &str| 2 * self.symbols.iter().position(|own| own == name).unwrap_or(0) + 1;
            let value = formula.evaluate(&|atom| LEAST + run * atom.name().map_or(0, |name| step(name)), &|_| f64::NAN);
            (value > 1.0 && value.fract() == 0.0).then_some(value as u64)
        };
        (0..RUNS).map(value_in).collect_dyn()
    }
}
