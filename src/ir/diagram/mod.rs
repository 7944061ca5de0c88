//! Programs as pictures and as data.

mod dot;
mod json;
mod page;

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
    /// `body` if it is a loop or a fused region, and a `scope` if it is in a name scope. A value is defined as
    /// `{"id", "type"}`, with any `name` and, as a parameter, its `kind`. It is used by its `id`. The outermost block
    /// also has the names of its `outputs`.
    pub fn to_json(&self) -> String {
        json::render(&self.0).to_string()
    }

    /// One page that needs no other file and no network, and draws the graph and searches it by name.
    ///
    /// Name scopes, loops, fused regions, the gradients and the optimizer are boxes that a click opens and closes.
    /// Arithmetic on sizes and small constants is hidden until a checkbox shows it.
    pub fn to_html(&self) -> String {
        page::render(&self.0)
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
