//! Programs as JSON, for reading. Saved models have a schema of their own.

use serde_json::{Value as Json, json};

use crate::erased::IteratorExt;
use crate::ir::{Block, Graph, PerValue, Value, print};

pub(super) fn render(Graph { block, interface }: &Graph) -> Json {
    let mut names = block.table(Vec::new());
    for (name, declared) in interface.declarations.iter() {
        names[declared.value].push(name.as_str());
    }
    for (name, &value) in interface.labels.iter() {
        names[value].push(name.as_str());
    }
    let kinds: Vec<_> = interface.declarations.values().map(|declared| declared.kind.noun()).collect_dyn();
    let results: Vec<_> = interface.outputs.iter().filter_map(|name| interface.value(name.into()).ok()).collect_dyn();
    let mut json = render_block(block, &kinds, &results, &names, &mut 0);
    json["outputs"] = json!(interface.outputs);
    json
}

fn render_block(
    block: &Block,
    kinds: &[&str],
    results: &[Value],
    names: &PerValue<Vec<&str>>,
    next: &mut usize,
) -> Json {
    let mut ids = block.table(0);
    for &value in block.params.iter().chain(block.nodes.iter().flat_map(|node| &node.results)) {
        (ids[value], *next) = (*next, *next + 1);
    }
    let defined = |value: Value| {
        let mut json = json!({ "id": ids[value], "type": block.types[value].to_string() });
        if let [name, aliases @ ..] = &names[value][..] {
            json["name"] = json!(name);
            aliases.first().into_iter().for_each(|_| json["aliases"] = json!(aliases));
        }
        json
    };
    let used = |values: &[Value]| values.iter().map(|&value| ids[value]).collect_dyn::<Json>();
    let params = block.params.iter().zip(kinds).map(|(&param, kind)| {
        let mut json = defined(param);
        json["kind"] = json!(kind);
        json
    });
    let nodes = block.nodes.iter().map(|node| {
        let op = &node.op;
        let results: Json = node.results.iter().map(|&result| defined(result)).collect_dyn();
        let mut json = json!({ "op": op.name(), "attributes": op.def().attributes(), "operands": used(&node.operands), "results": results });
        if let Some(scope) = node.origin.scope() {
            json["scope"] = json!(scope);
        }
        if let Some(body) = op.body() {
            let kinds: Vec<_> = (0..body.params.len()).map(|param| print::keyword(op, param).unwrap_or("operand")).collect_dyn();
            json["body"] = render_block(body, &kinds, &body.results, &body.table(Vec::new()), next);
        }
        json
    });
    json!({ "params": params.collect_dyn::<Json>(), "nodes": nodes.collect_dyn::<Json>(), "results": used(results) })
}
