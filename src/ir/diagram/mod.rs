//! Programs as pictures and as data.

mod dot;
mod json;

use std::fmt;
use std::sync::Arc;

use super::Graph;

/// A program to look at, from [`Program::diagram`](super::Program::diagram), or what the compiler makes of one, from
/// [`optimized_diagram`](crate::Program::optimized_diagram). It displays as the text of the IR.
#[derive(Clone)]
pub struct Diagram(pub(crate) Arc<Graph>);

impl Diagram {
    /// A Graphviz digraph, with each loop and fused region as a cluster.
    pub fn to_dot(&self) -> String {
        dot::render(&self.0)
    }

    /// A block as `{"params", "nodes", "results"}`. A node is `{"op", "attributes", "operands", "results"}`, with a
    /// `body` if it is a loop or a fused region. A value is defined as `{"id", "type"}`, with any `name` and, as a
    /// parameter, its `kind`. It is used by its `id`. The outermost block also has the names of its `outputs`.
    pub fn to_json(&self) -> String {
        json::render(&self.0).to_string()
    }

    /// One page that needs no other file, and draws the graph and searches it by name.
    pub fn to_html(&self) -> String {
        // Escaping keeps a name from closing the `<script>` element that holds the JSON.
        include_str!("page.html").replace("{{graph}}", &self.to_json().replace('<', "\\u003c"))
    }
}

impl fmt::Display for Diagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::print::program(&self.0))
    }
}

impl fmt::Debug for Diagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
