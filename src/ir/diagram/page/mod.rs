//! Programs as a web page that folds their name scopes.
//!
//! The page holds the program's JSON, with some further keys that only its scripts read. `tree.js` sorts the nodes into
//! groups, `layout.js` places the boxes of the groups that are open, and `view.js` draws them and handles input.

mod folding;

use serde_json::{Value as Json, json};

use self::folding::{Updates, optimizer_values, size_values, size_values_inside};
use crate::erased::IteratorExt;
use crate::ir::ops::Yield;
use crate::ir::{Block, Graph, PerValue};

const SCRIPTS: &str = concat!(include_str!("tree.js"), include_str!("layout.js"), include_str!("view.js"));

pub(super) fn render(graph: &Graph) -> String {
    let Graph { block, interface } = graph;
    let mut json = super::json::render(graph);
    annotate(&mut json, block, &size_values(block, &|_| false));

    let optimizer = optimizer_values(graph);
    let mut replaces = block.table(Vec::new());
    for (name, declared) in &interface.declarations {
        declared.update.into_iter().for_each(|update| replaces[update].push(name.as_str()));
    }
    for (index, node) in block.nodes.iter().enumerate() {
        let json = &mut json["nodes"][index];
        match node.results.iter().find_map(|&result| optimizer[result]) {
            Some(Updates::Only(parameter)) => json["optimizes"] = json!(parameter),
            Some(Updates::Shared) => json["optimizes"] = json!(""),
            None if node.origin.is_gradient() => json["gradient"] = json!(true),
            None => {}
        }
        for (position, &result) in node.results.iter().enumerate().filter(|(_, result)| !replaces[**result].is_empty())
        {
            json["results"][position]["replaces"] = json!(replaces[result]);
        }
    }
    // Escaping keeps a name from closing the `<script>` element that holds the JSON. That goes in last, so that no name
    // is taken for a placeholder.
    let data = json.to_string().replace('<', "\\u003c");
    include_str!("page.html").replace("{{scripts}}", SCRIPTS).replace("{{graph}}", &data)
}

/// Adds to each node of a block's JSON whether it is size arithmetic, its imported node, and how a loop yields.
fn annotate(json: &mut Json, block: &Block, is_size: &PerValue<bool>) {
    for (index, node) in block.nodes.iter().enumerate() {
        let json = &mut json["nodes"][index];
        if node.results.iter().all(|&result| is_size[result]) {
            json["size"] = json!(true);
        }
        if let Some(imported) = node.origin.imported_node() {
            json["imported"] = json!(imported);
        }
        if let Some((_, yields)) = node.op.ports() {
            let word = |how: &Yield| match how {
                Yield::Carry(_) => "carry",
                Yield::Stack => "stack",
                Yield::Sum => "sum",
            };
            json["yields"] = yields.iter().map(word).collect_dyn();
        }
        if let Some(body) = node.op.body() {
            annotate(&mut json["body"], body, &size_values_inside(node, body, is_size));
        }
    }
}
