//! Scans, one sequence and one step at a time.

use ndarray::Axis;

use super::array::{Array, add, zeros};
use super::env::{Env, Iteration, RunBody};
use crate::error::Result;
use crate::ir::Type;
use crate::ir::ops::{Role, Scan, Yield};

/// Runs a scan whose results have these types.
pub(super) fn run(
    env: &Env<'_>,
    scan: &Scan,
    operands: &[&Array],
    types: &[&Type],
    run_body: RunBody,
) -> Result<Vec<Array>> {
    let Scan { span, body, .. } = scan;
    let start = |(how, ty): (&Yield, &&Type)| match *how {
        Yield::Carry(operand) => operands[operand].clone(),
        Yield::Stack | Yield::Sum => zeros(&env.shape(ty), ty),
    };
    let mut results: Vec<Array> = scan.yields.iter().zip(types).map(start).collect();
    for (sequence, bounds) in env.offsets(&span.level).windows(2).enumerate() {
        for count in 0..bounds[1] - bounds[0] {
            let step = if span.reverse { bounds[1] - 1 - count } else { bounds[0] + count };
            let now = Iteration { outside: env, span, sequence, step };
            let params = scan.params().enumerate().map(|(operand, (param, role))| {
                let carried = scan.yields.iter().position(|&how| how == Yield::Carry(operand));
                let source = carried.map_or(operands[operand], |result| &results[result]);
                match role {
                    Role::Invariant => source.clone(),
                    _ => source.slice_axis(Axis(0), now.rows(&body.types[param], role)).to_owned(),
                }
            });
            let yielded = run_body(&Env { iteration: Some(&now), ..*env }, body, params.collect())?;
            for (((value, how), array), result) in scan.results().zip(yielded).zip(&mut results) {
                let ty = &body.types[value];
                let role = if how == Yield::Stack { Role::Step } else { Role::Static };
                let mut target = match ty.mentions_active() {
                    true => result.slice_axis_mut(Axis(0), now.rows(ty, role)),
                    false => result.view_mut(),
                };
                for (old, &new) in target.iter_mut().zip(&array) {
                    *old = if how == Yield::Sum { add(*old, new) } else { new };
                }
            }
        }
    }
    Ok(results)
}
