//! Second names for the weights that an exporter has given generated ones.
//!
//! PyTorch keeps the name of a weight only if it stores the weight unchanged. That of a linear layer is transposed, and
//! becomes `onnx::MatMul_787` or `val_12`. The node that reads it still tells which module it belongs to.

use rustc_hash::FxHashSet;

use crate::ir::{Graph, Kind};

fn is_generated(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    stem.len() < name.len() && (stem.contains("::") || ["", "val_", "_v_"].contains(&stem))
}

/// Names each trainable parameter with a generated name after the scope of the first node that reads it, as in
/// `encoder.dense.weight`. Further ones of that scope end in `weight_1` and so on.
pub(super) fn add_readable_names(Graph { block, interface }: &mut Graph) {
    let mut taken = FxHashSet::default();
    for node in &block.nodes {
        let Some(scope) = node.origin.scope() else { continue };
        for &operand in &node.operands {
            let Some((_, name, declared)) = interface.declaration_of(operand) else { continue };
            let is_weight = matches!(declared.kind, Kind::Parameter(_)) && !interface.frozen.contains(name);
            if !is_weight || !is_generated(name) || interface.readable_names.contains_key(name) {
                continue;
            }
            let is_factor = node.origin.imported_node().is_some_and(|title| title.starts_with("Mul "));
            let stem =
                format!("{scope}.{}", if block.types[operand].rank() > 1 || is_factor { "weight" } else { "bias" });
            let numbered = (1..).map(|number| format!("{stem}_{number}"));
            let mut candidates = [stem.clone()].into_iter().chain(numbered);
            let free = candidates.find(|name| !interface.contains(name) && taken.insert(name.clone()));
            interface.readable_names.insert(name.to_owned(), free.expect("only finitely many names are taken"));
        }
    }
}
