//! Loops over whole values.

use ndarray::Axis;

use super::array::{Array, add, from_elements, zeros, zip_map};
use super::env::{Env, RunBody};
use crate::error::Result;
use crate::ir::Value;
use crate::ir::ops::{LoopKind, Role, While, Yield};

/// Runs a loop, and returns its results and the number of rounds.
pub(super) fn run(
    env: &Env<'_>,
    looped: &While,
    operands: &[&Array],
    run_body: RunBody,
) -> Result<(Vec<Array>, usize)> {
    let While { span, body, .. } = looped;
    let count = if span.is_data_dependent() { 0 } else { env.size(&span.count) };
    let mut params: Vec<Array> = operands.iter().copied().cloned().collect();
    let mut rounds: Vec<Vec<Array>> = Vec::new();
    while span.runs(rounds.len(), || params[0].iter().all(|truth| truth.is_true()), || count) {
        let round = if span.is_reversed() { count - 1 - rounds.len() } else { rounds.len() };
        for (operand, _) in looped.roles.iter().enumerate().filter(|(_, role)| **role == Role::Step) {
            params[operand] = operands[operand].index_axis(Axis(0), round).to_owned();
        }
        let yielded = run_body(env, body, params.clone())?;
        for (array, how) in yielded.iter().zip(&looped.yields) {
            if let Yield::Carry(param) = *how {
                params[param] = array.clone();
            }
        }
        rounds.push(yielded);
    }
    if span.is_reversed() {
        rounds.reverse();
    }
    let result = |(index, (value, how)): (usize, (Value, Yield))| {
        let ty = &body.types[value];
        let items = rounds.iter().map(|round| &round[index]);
        match how {
            Yield::Carry(param) => params[param].clone(),
            Yield::Stack => from_elements(&[vec![rounds.len()], env.shape(ty)].concat(), items.flatten().copied()),
            Yield::Sum => items.fold(zeros(&env.shape(ty), ty), |total, term| zip_map(&total, term, &add)),
        }
    };
    Ok((looped.results().enumerate().map(result).collect(), rounds.len()))
}
