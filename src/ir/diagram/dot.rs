//! Programs as Graphviz digraphs.

use crate::erased::IteratorExt;
use crate::ir::ops::Yield;
use crate::ir::print::{self, Names};
use crate::ir::{Block, Graph, Op, PerValue};

pub(super) fn render(graph: &Graph) -> String {
    let Graph { block, interface } = graph;
    let mut dot = Dot { text: "digraph program {\n  node [shape=box];\n".to_owned(), edges: String::new(), next: 0 };
    let names = print::names(graph);
    let mut ids = block.table(0);
    for declared in interface.declarations.values() {
        let title = format!("{} {}", declared.kind.noun(), names[declared.value]);
        ids[declared.value] = dot.node("ellipse", &[title, block.types[declared.value].to_string()]);
    }
    dot.nodes(block, &names, &mut ids);
    for declared in interface.declarations.values() {
        if let Some(update) = declared.update {
            dot.back_edge(ids[update], ids[declared.value]);
        }
    }
    dot.text + &dot.edges + "}\n"
}

/// A quoted label that shows `lines` as they are.
fn label(lines: &[String]) -> String {
    let escape = |line: &String| line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    let lines: Vec<_> = lines.iter().filter(|line| !line.is_empty()).map(escape).collect_dyn();
    format!("\"{}\"", lines.join("\\n"))
}

struct Dot {
    text: String,
    /// These come last, since an edge inside a cluster would pull its ends in.
    edges: String,
    next: usize,
}

impl Dot {
    fn node(&mut self, shape: &str, lines: &[String]) -> usize {
        self.next += 1;
        let shape = if shape.is_empty() { String::new() } else { format!(", shape={shape}") };
        self.text += &format!("  n{} [label={}{shape}];\n", self.next, label(lines));
        self.next
    }

    fn edge(&mut self, from: usize, to: usize) {
        self.edges += &format!("  n{from} -> n{to};\n");
    }

    fn back_edge(&mut self, from: usize, to: usize) {
        self.edges += &format!("  n{from} -> n{to} [style=dashed, constraint=false];\n");
    }

    fn nodes(&mut self, block: &Block, names: &Names, ids: &mut PerValue<usize>) {
        for node in &block.nodes {
            let operands: Vec<_> = node.operands.iter().map(|&operand| ids[operand]).collect_dyn();
            let title = format!("{} {}", node.op.name(), node.op.def().attributes()).trim_end().to_owned();
            let results = node.results.iter().map(|&value| [names[value].clone(), block.types[value].to_string()]);
            if let Some(body) = node.op.body() {
                let exits = self.cluster(&node.op, body, title, &operands);
                for ((&value, lines), exit) in node.results.iter().zip(results).zip(exits) {
                    ids[value] = self.node("ellipse", &lines);
                    self.edge(exit, ids[value]);
                }
            } else {
                let id = self.node("", &[title].into_iter().chain(results.flatten()).collect_dyn::<Vec<_>>());
                for &operand in operands.iter() {
                    self.edge(operand, id);
                }
                for &value in &node.results {
                    ids[value] = id;
                }
            }
        }
    }

    /// Draws the body of a loop, and returns the nodes that it yields.
    fn cluster(&mut self, op: &Op, body: &Block, title: String, operands: &[usize]) -> Vec<usize> {
        self.text += &format!("  subgraph cluster{} {{\n  label={};\n", self.next, label(&[title]));
        self.next += 1;
        let mut ids = body.table(0);
        for (index, (&param, &operand)) in body.params.iter().zip(operands).enumerate() {
            ids[param] = operand;
            if let Some(keyword) = print::keyword(op, index) {
                ids[param] = self.node("ellipse", &[keyword.to_owned(), body.types[param].to_string()]);
                self.edge(operand, ids[param]);
            }
        }
        self.nodes(body, &body.table(String::new()), &mut ids);
        self.text += "  }\n";
        for (&value, &how) in body.results.iter().zip(op.ports().map_or(&[][..], |(_, yields)| yields)) {
            if let Yield::Carry(param) = how {
                self.back_edge(ids[value], ids[body.params[param]]);
            }
        }
        body.results.iter().map(|&value| ids[value]).collect_dyn()
    }
}
