//! Connectionist temporal classification by the textbook's recurrences, on logarithms.
//!
//! The *states* of a sequence are its labels with a blank before, between and after them.

use super::array::{Array, from_elements};
use super::env::Env;
use crate::error::Result;
use crate::ir::Type;
use crate::ir::ops::Ctc;
use crate::tensor::Scalar;

const IMPOSSIBLE: f64 = f64::NEG_INFINITY;

/// `log(exp(a) + exp(b))`.
fn log_add(a: f64, b: f64) -> f64 {
    if a == IMPOSSIBLE && b == IMPOSSIBLE { a } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// For each step and state, the log probability of all ways to get to that state over the earlier steps. The last
/// entry is for the end of the sequence, where the last state stands for both ways to end.
fn arrivals(steps: &[Vec<f64>], states: &[usize]) -> Vec<Vec<f64>> {
    let mut all = vec![Vec::from_iter((0..states.len()).map(|state| if state < 2 { 0.0 } else { IMPOSSIBLE }))];
    for scores in steps {
        let at = |state: usize| all[all.len() - 1][state] + scores[states[state]];
        let next = (0..states.len()).map(|state| {
            let may_skip = state >= 2 && states[state] != states[state - 2];
            (state.saturating_sub(1 + usize::from(may_skip))..=state).map(at).fold(IMPOSSIBLE, log_add)
        });
        all.push(next.collect());
    }
    all
}

pub(super) fn run(env: &Env<'_>, ctc: Ctc, x: &[&Array], types: &[&Type], shape: &[usize]) -> Result<Array> {
    let classes = x[0].shape()[1];
    let all_steps: Vec<Vec<f64>> = x[0].outer_iter().map(|row| row.iter().map(|x| x.real()).collect()).collect();
    let [step_offsets, label_offsets] = [0, 1].map(|operand| env.offsets(&types[operand].shape()[0]));
    let mut results = Vec::new();
    for (steps, labels) in step_offsets.windows(2).zip(label_offsets.windows(2)) {
        let mut steps = all_steps[steps[0]..steps[1]].to_vec();
        let mut states = vec![ctc.blank];
        for label in labels[0]..labels[1] {
            states.extend([ctc.checked_label(x[1][[label]], classes)?, ctc.blank]);
        }
        let last = states.len() - 1;
        let forward = arrivals(&steps, &states);
        let likelihood = forward[steps.len()][last];
        if !ctc.is_gradient {
            results.push(0.0 - likelihood);
            continue;
        }
        steps.reverse();
        let backward = arrivals(&steps, &Vec::from_iter(states.iter().rev().copied()));
        for (step, (scores, backward)) in steps.iter().zip(&backward).rev().enumerate() {
            let mut gradient = vec![0.0; classes];
            for (state, &class) in states.iter().enumerate().filter(|_| likelihood != IMPOSSIBLE) {
                gradient[class] -= (forward[step][state] + scores[class] + backward[last - state] - likelihood).exp();
            }
            results.extend(gradient);
        }
    }
    Ok(from_elements(shape, results.into_iter().map(Scalar::Real)))
}
