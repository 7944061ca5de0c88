//! Read-only views of the nodes and values of a program.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use std::sync::Arc;

use super::print::keyword;
use super::{Block, Graph, Op, PerValue, Program, Type};
use crate::erased::IteratorExt;
use crate::tensor::Tensor;

/// A block of a program, with what is needed to find one's way from it.
struct Place<'p> {
    block: &'p Block,
    producers: PerValue<Option<&'p super::Node>>,
    /// The first name of each value. Only those of the program's own block have any.
    names: PerValue<Option<&'p str>>,
    /// The node whose body it is.
    parent: Option<Node<'p>>,
}

impl<'p> Place<'p> {
    fn new(block: &'p Block, parent: Option<Node<'p>>) -> Self {
        Self { block, producers: block.producers(), names: block.table(None), parent }
    }

    /// Adds its nodes to a list, each followed by those of its body.
    fn list_nodes(self, nodes: &mut Vec<Node<'p>>) {
        let place = Arc::new(self);
        for node in &place.block.nodes {
            let view = Node { place: Arc::clone(&place), node };
            nodes.push(view.clone());
            if let Some(body) = node.op.body() {
                Place::new(body, Some(view)).list_nodes(nodes);
            }
        }
    }
}

impl Program {
    /// All nodes in the order of the program's text, so a loop or branch is followed by the nodes of its body.
    ///
    /// ```
    /// # use rillgraph::{Program, nn::fc};
    /// let mut program = Program::new();
    /// program.guard(|g| _ = fc(g.input("x", "f32[n, 3]"), 2).relu().named("y"))?;
    /// let matmul = program.nodes().find(|node| node.op() == "matmul").unwrap();
    /// assert_eq!(matmul.operands()[1].name(), Some("fc_0.w"));
    /// assert_eq!(matmul.results()[0].ty().to_string(), "f32[n, 2]");
    /// # Ok::<(), rillgraph::Error>(())
    /// ```
    pub fn nodes(&self) -> impl Iterator<Item = Node<'_>> {
        let Graph { block, interface } = &*self.graph;
        let mut place = Place::new(block, None);
        let declared = interface.declarations.iter().map(|(name, declared)| (name, &declared.value));
        for (name, &value) in declared.chain(&interface.labels).rev() {
            place.names[value] = Some(name);
        }
        let mut nodes = Vec::new();
        place.list_nodes(&mut nodes);
        nodes.into_iter()
    }
}

/// One application of an op in a [`Program`]. Its op and attributes are as in the program's text.
#[derive(Clone)]
pub struct Node<'p> {
    place: Arc<Place<'p>>,
    pub(crate) node: &'p super::Node,
}

impl<'p> Node<'p> {
    /// The name of its op, such as `matmul`, `scan` or `custom.my_op`.
    pub fn op(&self) -> String {
        self.node.op.printed_name().into_owned()
    }

    /// What the text has after the operands, such as `axis=1`. It is empty for most ops.
    pub fn attributes(&self) -> String {
        self.node.op.def().attributes()
    }

    /// The values that it reads.
    pub fn operands(&self) -> Vec<Value<'p>> {
        self.node.operands.iter().map(|&value| Value::new(&self.place, value)).collect_dyn()
    }

    /// The values that it defines.
    pub fn results(&self) -> Vec<Value<'p>> {
        self.node.results.iter().map(|&value| Value::new(&self.place, value)).collect_dyn()
    }

    /// The loop, branch or custom gradient in whose body it is.
    pub fn parent(&self) -> Option<Node<'p>> {
        self.place.parent.clone()
    }

    /// The line that built it, or that loaded or parsed its program.
    pub fn location(&self) -> &'static Location<'static> {
        self.node.origin.location
    }

    /// The name scopes that it was built in, such as `encoder.fc_0`. An imported node has those of its name.
    pub fn scope(&self) -> Option<&'p str> {
        self.node.origin.scope()
    }

    /// The node of an imported model that it is a part of, as errors name it: ``MatMul `/encoder/query/MatMul` ``.
    pub fn imported_node(&self) -> Option<&'p str> {
        self.node.origin.imported_node()
    }
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Node({} at {})", self.op(), self.location())
    }
}

/// An input, state or result of a node in a [`Program`]. Two are equal if they are the same value of one program.
///
/// What a body reads from outside, as a loop does its weights, is the outer value itself.
#[derive(Clone)]
pub struct Value<'p> {
    place: Arc<Place<'p>>,
    value: super::Value,
}

impl<'p> Value<'p> {
    fn new(place: &Arc<Place<'p>>, value: super::Value) -> Self {
        if let Some(parent) = place.parent.as_ref().filter(|_| place.producers[value].is_none())
            && let Some(index) = place.block.params.iter().position(|&param| param == value)
            && keyword(&parent.node.op, index).is_none()
        {
            return Self::new(&parent.place, parent.node.operands[index]);
        }
        Self { place: Arc::clone(place), value }
    }

    /// Its dtype and shape.
    pub fn ty(&self) -> &'p Type {
        &self.place.block.types[self.value]
    }

    /// The name that it was declared with, or else the first that it was given.
    pub fn name(&self) -> Option<&'p str> {
        self.place.names[self.value]
    }

    /// The node that computes it. Inputs, state, and the steps and carries of a loop have none.
    pub fn producer(&self) -> Option<Node<'p>> {
        Some(Node { place: Arc::clone(&self.place), node: self.place.producers[self.value]? })
    }

    /// Its elements, if it is the result of a `constant` node.
    pub fn constant(&self) -> Option<&'p Tensor> {
        if let Op::Constant(constant) = &self.place.producers[self.value]?.op { Some(&constant.0) } else { None }
    }

    fn identity(&self) -> (*const Block, super::Value) {
        (self.place.block, self.value)
    }
}

impl PartialEq for Value<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Value<'_> {}

impl Hash for Value<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(f, "Value({name}: {})", self.ty()),
            None => write!(f, "Value({})", self.ty()),
        }
    }
}
