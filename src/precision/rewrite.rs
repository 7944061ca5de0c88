//! Rewriting a program to read the narrow forms of its weights.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::Precision;
use super::survey::{Reading, Survey, Weight};
use crate::error::Result;
use crate::exec::Scope;
use crate::ir::ops::{Dequantize, RightLayout};
use crate::ir::view::Value;
use crate::ir::{Dim, Graph, Init, Kind, Op, Program, StateRole, Type, Var};
use crate::passes::{Site, drop_weights};
use crate::tensor::{DType, Tensor};

/// The narrow form of a weight, which is state of the new program.
struct Stored<'a> {
    weight: &'a Weight<'a>,
    tensor: &'a Tensor,
    /// The name of its first source, with a number.
    name: String,
}

/// The program and the scope with the weights that have been converted.
#[track_caller]
pub(super) fn rewrite(original: &Program, scope: &Scope, survey: &Survey<'_>) -> Result<(Program, Scope)> {
    let interface = &original.graph.interface;
    let mut names = IndexSet::new();
    let mut stored = IndexMap::new();
    for (weight, tensor) in survey.weights.values().filter_map(|weight| Some((weight, weight.converted.as_ref()?))) {
        let mut numbered = (0..).map(|number| format!("{}.{number}", weight.name));
        let name = numbered.find(|name| !interface.contains(name) && names.insert(name.clone()));
        stored.insert(
            weight.value.clone(),
            Stored { weight, tensor, name: name.expect("only finitely many names are taken") },
        );
    }

    let mut program = original.clone();
    program.rewrite(|site| Rewriter { survey, stored: &stored }.replace(site))?;
    let sources = Vec::from_iter(stored.values().flat_map(|stored| stored.weight.sources.iter().copied()));
    let mut graph = drop_weights(Graph::clone(&program.graph), &sources, &original.outputs())?;

    let mut scope = scope.clone();
    for name in sources.into_iter().filter(|name| !graph.interface.contains(name)) {
        scope.remove(name);
    }
    // If nothing reads a stored weight any more, its narrow form takes over its name.
    let mut renamed = IndexMap::new();
    let kept = Vec::from_iter(stored.values().filter(|it| graph.interface.contains(&it.name)));
    for Stored { weight, tensor, name } in kept {
        let inherits = weight.value.producer().is_none() && !graph.interface.contains(weight.name);
        renamed.insert(name, if inherits { weight.name } else { name });
        scope.set(renamed[name], Tensor::clone(tensor));
        if let Some(readable) = interface.readable_names.get(weight.name) {
            let number = &renamed[name][weight.name.len()..];
            graph.interface.readable_names.insert(renamed[name].to_owned(), format!("{readable}{number}"));
        }
    }
    let declarations = std::mem::take(&mut graph.interface.declarations).into_iter();
    graph.interface.declarations = declarations
        .map(|(name, declared)| (renamed.get(&name).map_or(name, |&new| new.to_owned()), declared))
        .collect();
    Ok((Program { graph: Arc::new(graph) }, scope))
}

struct Rewriter<'a> {
    survey: &'a Survey<'a>,
    stored: &'a IndexMap<Value<'a>, Stored<'a>>,
}

impl<'a> Rewriter<'a> {
    fn replace<'g>(&self, site: &Site<'a, 'g>) -> Option<Vec<Var<'g>>> {
        let node = site.node();
        let reading = self.survey.readings.get(&node.results()[0]);
        let is_narrow = match reading {
            Some(reading) => self.survey.weights[&reading.weight].reason_kept.is_none(),
            // The matmul that computes a weight's gradient has no weight as an operand, but may round too.
            None => node.node.origin.is_gradient(),
        };
        let allows_bf16 = is_narrow && self.survey.precision == Precision::Bf16;
        let op = node.node.op.allowing_bf16(allows_bf16 || node.node.op.allows_bf16());

        // Every reader sees the narrow form, so that all agree on the weight's value.
        let mut operands = site.operands().to_vec();
        let mut is_changed = op.allows_bf16();
        for (operand, value) in operands.iter_mut().zip(node.operands()) {
            if let Some(stored) = self.stored.get(&value) {
                *operand = stored.floats(site).cast(operand.dtype());
                is_changed = true;
            }
        }
        match (reading.and_then(|reading| Some((reading, self.stored.get(&reading.weight)?))), &op) {
            (Some((reading, stored)), Op::MatMul(_) | Op::Conv(_)) => {
                let other = operands[1 - reading.operand];
                let product = multiply(site, &op, reading, stored.floats(site), other.cast(DType::F32));
                Some(vec![product.cast(other.dtype())])
            }
            (Some((_, stored)), Op::Gather(_)) => {
                Some(vec![site.emit(&op, &[stored.floats(site), operands[1]])[0].cast(operands[0].dtype())])
            }
            _ => is_changed.then(|| site.emit(&op, &operands)),
        }
    }
}

impl Stored<'_> {
    /// The weight in f32. It is decoded where it is read, so that a `while_loop` takes the narrow form.
    fn floats<'g>(&self, site: &Site<'_, 'g>) -> Var<'g> {
        let kind = Kind::State(Init::Value(self.tensor.clone()), StateRole::Model);
        let narrow = site.guard().shared(self.name.clone(), Type::of(self.tensor), kind);
        let Weight { value, order, storage, .. } = self.weight;
        match storage.encoding().zip(value.ty().fixed_shape()) {
            Some((encoding, shape)) => narrow.apply(Dequantize { encoding, shape, order: order.clone() }),
            None => narrow.cast(DType::F32),
        }
    }
}

/// Applies a matmul or a convolution to a weight itself, in place of any transposed or rounded copy.
fn multiply<'g>(site: &Site<'_, 'g>, op: &Op, reading: &Reading<'_>, weight: Var<'g>, other: Var<'g>) -> Var<'g> {
    let apply = |op: &Op, operands: [Var<'g>; 2]| site.emit(op, &operands)[0];
    let Op::MatMul(matmul) = op else {
        return apply(op, if reading.operand == 0 { [weight, other] } else { [other, weight] });
    };
    let transposes = [matmul.transpose_left, matmul.right == RightLayout::Transposed];
    let transposes_weight = transposes[reading.operand] != reading.is_transposed;
    let transposes_other = transposes[1 - reading.operand];
    if other.ty().rank() > 2 {
        // All the matrices of a stack meet the same weight, so their rows can be the rows of one matmul.
        let is_left = reading.operand == 0;
        let x = if transposes_other != is_left { other.t() } else { other };
        let shape = x.ty().shape().to_vec();
        let (rows, depth) = shape.split_at(shape.len() - 1);
        let x = x.reshaped(&[Dim::product(rows), depth[0].clone()]);
        let weight = if transposes_weight != is_left { weight } else { weight.t() };
        let weight = weight.reshaped(&[weight.dim(-2), weight.dim(-1)]);
        let product = apply(&matmul.transposing(false, true).into(), [x, weight]);
        let product = product.reshaped(&[rows, &[weight.dim(0)]].concat());
        return if is_left { product.t() } else { product };
    }
    match reading.operand {
        0 if other.ty().mentions_active() => {
            apply(&matmul.transposing(transposes_weight, transposes_other).into(), [weight, other])
        }
        // The kernels take narrow weights only on the right, and `W·x` is the transpose of `xᵀ·Wᵀ`.
        0 => apply(&matmul.transposing(!transposes_other, !transposes_weight).into(), [other, weight]).t(),
        _ => apply(&matmul.transposing(transposes_other, transposes_weight).into(), [other, weight]),
    }
}
