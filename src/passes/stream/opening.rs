//! Building the opening, which computes the first state of one sequence.

use super::CacheShape;
use super::analysis::{Analysis, StepNode};
use super::forms::Form;
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Fill, Role};
use crate::ir::{Atom, Block, Declaration, Dim, Graph, Guard, Kind, Op, Type, Value, Var};
use crate::passes::attention::unrepeated_pair;
use crate::passes::prune::prune_to;
use crate::tensor::{DType, Scalar};

pub(super) struct Opening {
    pub(super) graph: Graph,
    /// The first value of each carry, in the order of the nodes that have them.
    pub(super) carries: Vec<Value>,
    /// The static values of the analysis, and then a value without elements for each of its unbound levels.
    pub(super) statics: Vec<Value>,
    /// The shape of the cache of each cross-attention, with its keys and values.
    pub(super) static_caches: Vec<(CacheShape, [Value; 2])>,
}

impl Opening {
    pub(super) fn results(&self) -> Vec<Value> {
        let cached = self.static_caches.iter().flat_map(|(_, values)| values);
        self.carries.iter().chain(&self.statics).chain(cached).copied().collect_dyn()
    }

    /// The positions of the user's inputs that it needs: those that it reads or takes a size from, and all that no step is fed.
    pub(super) fn user_inputs(&self, analysis: &Analysis<'_>) -> Vec<usize> {
        let block = prune_to(&self.graph.block, self.results());
        let used = block.used();
        let declarations = self.graph.interface.declarations.values().take(analysis.block.params.len());
        let is_needed = |&(position, declared): &(usize, &Declaration)| {
            let ty = &block.types[declared.value];
            let gives_size = &mut |atom: &Atom| ty.binds(atom) && !analysis.axes.sequences().occur_in_type(ty);
            declared.kind == Kind::Input
                && (used[declared.value]
                    || !analysis.step_inputs.contains(&position)
                    || block.nodes.iter().any(|node| node.op.any_atom(gives_size)))
        };
        declarations.enumerate().filter(is_needed).map(|(position, _)| position).collect_dyn()
    }
}

/// Adds to a copy of the program, of which a run then needs only the part that depends on no step.
pub(super) fn build(graph: &Graph, analysis: &Analysis<'_>) -> Result<Opening> {
    let Analysis { block, axes, .. } = *analysis;
    let g = Guard::resume(Graph {
        block: Block { results: Vec::new(), ..block.clone() },
        interface: graph.interface.clone(),
    });
    let without_elements = |rows: &Dim| Type::new(DType::Bool, [rows.clone(), 0.into()]);
    g.declare("@stream.sequence".to_owned(), Ok(without_elements(&axes.batch)), Kind::Input);
    let zeros = |ty: Type| g.top_value(g.source(Fill { value: Scalar::of(ty.dtype(), 0.0), ty }));

    let mut carries = Vec::new();
    let mut static_caches = Vec::new();
    for StepNode { node, form, .. } in &analysis.nodes {
        g.at(&node.origin, || match (form, &node.op) {
            (Form::Recurrent, Op::Scan(scan)) => {
                let operands = node.operands.iter().zip(&scan.roles);
                carries.extend(operands.filter(|(_, role)| **role == Role::Carry).map(|(&initial, _)| initial));
            }
            (&Form::LookBack(steps), _) => {
                let source = &block.types[node.operands[0]];
                carries.extend(zeros(
                    source.with_shape([&[axes.batch.clone(), steps.into()], &source.shape()[1..]].concat()),
                ));
            }
            (Form::CrossAttention, _) => {
                let (shape, [k, v]) = as_cached(g.top(node.operands[1]), g.top(node.operands[2]));
                let values = g.top_value(k).zip(g.top_value(v));
                static_caches.extend(values.map(|(k, v)| (CacheShape { is_static: true, ..shape }, [k, v])));
            }
            _ => {}
        });
    }
    let mut statics = analysis.statics.clone();
    statics.extend(analysis.unbound_levels.iter().filter_map(|level| zeros(without_elements(level))));
    Ok(Opening { graph: g.finish()?, carries, statics, static_caches })
}

/// Keys and values as a cache holds them, in f32 and without repeated heads, and the shape of that cache.
pub(super) fn as_cached<'g>(k: Var<'g>, v: Var<'g>) -> (CacheShape, [Var<'g>; 2]) {
    let (k, v) = unrepeated_pair(k, v).unwrap_or((k, v));
    let [heads, key_width, value_width] = [k.dim(1), k.dim(2), v.dim(2)].map(|size| size.fixed().unwrap_or(0));
    let shape = CacheShape { heads, key_width, value_width, window: None, is_static: false };
    (shape, [k, v].map(|side| side.cast(DType::F32)))
}
