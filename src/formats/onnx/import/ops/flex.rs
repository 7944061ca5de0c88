//! `FlexAttention`, whose scores and weights each pass through a graph.

use super::Node;
use crate::error::{Result, ensure};
use crate::formats::build::attention::{Scoring, for_each_head, usual_scale};
use crate::formats::build::{exact_shape, wide};
use crate::ir::Var;

table! { n in "ai.onnx.preview.";
    FlexAttention "scale softmax_precision score_mod prob_mod" => attention(n)?;
}

fn attention<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [q, k, v] = n.first()?.map(wide);
    exact_shape::<4>(q)?;
    let scale = n.float("scale").map_or_else(|| usual_scale(q), Ok)?;
    let scoring = Scoring { scale, cap: None, mask: None, is_causal: false };
    let has = |name: &str| n.attributes.iter().any(|it| it.0 == name);
    let modified = |name: &str, x: Var<'g>| {
        if !has(name) {
            return Ok(x);
        }
        let outputs = n.importer.subgraph(n.frame, n.graph(name)?, vec![x.into()])?;
        ensure!(outputs.len() == 1, Format, "the graph `{name}` must have one output");
        Ok(outputs[0].tensor()?.conform(x.ty().shape(), "FlexAttention"))
    };
    let y = if has("score_mod") || has("prob_mod") {
        let scores = scoring.stages(q, k)?.scaled.cast(n.dtype("softmax_precision")?.unwrap_or(q.dtype()));
        let weights = modified("prob_mod", modified("score_mod", scores)?.softmax(-1))?;
        weights.cast(v.dtype()).matmul(for_each_head(q, v)?)
    } else {
        scoring.attend([q, k, v])?
    };
    Ok(y.cast(n.x(0)?.dtype()))
}
