//! Interpreting a block, one node after another.

use std::borrow::Cow;

use super::array::{Array, map, to_array};
use super::env::Env;
use super::{control, ops, scan};
use crate::error::{Result, ensure};
use crate::exec::request::{Bindings, SizeCheck};
use crate::ir::{Block, Node, Op, Type};
use crate::tensor::Tensor;

/// A larger value would take many gigabytes at the interpreter's 32 bytes for each element.
const MAX_ELEMENTS: usize = 1 << 28;

/// Runs a block. Returns its results, and the bindings with the sizes that its host ops have defined.
pub(super) fn run_block<'a>(env: &Env<'a>, block: &Block, params: Vec<Array>) -> Result<(Vec<Array>, Bindings<'a>)> {
    let mut values = block.table(None);
    let mut bindings = env.bindings.clone();
    block.params.iter().zip(params).for_each(|(&param, array)| values[param] = Some(array));
    for node in &block.nodes {
        let operands: Vec<_> = node.operands.iter().filter_map(|&operand| values[operand].as_ref()).collect();
        let env_now = Env { bindings: &bindings, ..*env };
        let results = match &node.op {
            Op::Sizing(sizing) => {
                let x = env_now.to_tensor(operands[0], &block.types[node.operands[0]])?;
                let results = sizing.apply(x.as_slice()?, &node.origin)?;
                bindings.define_from_rows(&sizing.size, &results[0]);
                results.iter().map(to_array).collect()
            }
            Op::While(looped) => {
                let (results, rounds) = control::run(&env_now, looped, &operands, run_body)?;
                bindings.define_count(&looped.span.count, rounds);
                results
            }
            _ => run_node(&env_now, block, node, &operands)?,
        };
        for (&result, array) in node.results.iter().zip(results) {
            let dtype = env.dtype(&block.types[result]);
            values[result] = Some(map(&array, &|x| x.to_dtype(dtype)));
        }
    }
    Ok((block.results.iter().filter_map(|&result| values[result].clone()).collect(), bindings))
}

fn run_body(env: &Env<'_>, body: &Block, params: Vec<Array>) -> Result<Vec<Array>> {
    run_block(env, body, params).map(|(results, _)| results)
}

/// The results of a node that is not a host op, before they are rounded to their dtypes.
fn run_node(env: &Env<'_>, block: &Block, node: &Node, operands: &[&Array]) -> Result<Vec<Array>> {
    for check in SizeCheck::all_of(block, node) {
        let dims = &check.requirement.sizes;
        let offsets = dims.each_ref().map(|dim| if dim.is_ragged() { env.offsets(dim) } else { Cow::default() });
        check.run_on(dims.each_ref().map(|dim| env.size(dim)), |side| &offsets[side])?;
    }
    let op = &node.op;
    let operand_types = block.types_of(&node.operands);
    let result_types = block.types_of(&node.results);
    match op {
        Op::Scan(scan) => scan::run(env, scan, operands, &result_types, run_body),
        Op::Attention(_) | Op::AttentionGrad(_) => {
            let definition = op.definition(&operand_types, &node.origin).expect("attention is defined by other ops");
            run_body(&Env { in_f64: true, ..*env }, &definition, operands.iter().copied().cloned().collect())
        }
        _ => require_small(env, &result_types)
            .and_then(|()| ops::apply(env, op, operands, &operand_types, result_types[0]))
            .map_err(|error| error.in_op(op.name(), &node.origin)),
    }
}

fn require_small(env: &Env<'_>, types: &[&Type]) -> Result<()> {
    for ty in types {
        let count = env.shape(ty).into_iter().fold(1, |count, size| size.max(1).saturating_mul(count));
        ensure!(count <= MAX_ELEMENTS, Run, "{ty} is too large for the interpreter");
    }
    Ok(())
}

/// The result of an op on constant operands, for constant folding. There is none if the op cannot be folded.
pub(crate) fn evaluate(op: &Op, operands: &[Tensor]) -> Option<Tensor> {
    if matches!(
        op,
        Op::Custom(_)
            | Op::Dequantize(_)
            | Op::PackNarrow(_)
            | Op::DecodeRows(_)
            | Op::EncodeRows(_)
            | Op::Im2col(_)
            | Op::Col2im(_)
            | Op::Convolve(_)
            | Op::ConvolveTransposed(_)
            | Op::GatherAlong(_)
            | Op::Depthwise(_)
            | Op::Attention(_)
            | Op::Sizing(_)
    ) || op.body().is_some()
        || op.result_count() != 1
    {
        return None;
    }
    let types: Vec<_> = operands.iter().map(Type::of).collect();
    let types: Vec<_> = types.iter().collect();
    let ty = op.def().infer(&types).ok()?.pop()?;
    op.def().requirements(&types).is_empty().then_some(())?;
    let arrays: Vec<_> = operands.iter().map(to_array).collect();
    let env = Env { bindings: &Bindings::default(), iteration: None, in_f64: false };
    let result = ops::apply(&env, op, &arrays.iter().collect::<Vec<_>>(), &types, &ty).ok()?.pop()?;
    env.to_tensor(&result, &ty).ok()
}
