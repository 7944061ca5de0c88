//! Straight-line code in SSA form.

use std::hash::{Hash, Hasher};
use std::ops::{Index, IndexMut};

use smallvec::SmallVec;

use super::{Op, Type};
use crate::erased::IteratorExt;
use crate::origin::Origin;

/// A parameter of a block or a result of one of its nodes. It means nothing in any other block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Value(u32);

pub(crate) type Values = SmallVec<[Value; 4]>;

/// A side table with an entry for each value of a block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PerValue<T>(Vec<T>);

impl<T> Default for PerValue<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PerValue<T> {
    pub(crate) fn push(&mut self, entry: T) -> Value {
        self.0.push(entry);
        Value(u32::try_from(self.0.len() - 1).expect("a block has fewer than 2³² values"))
    }
}

impl<T> Index<Value> for PerValue<T> {
    type Output = T;

    fn index(&self, value: Value) -> &T {
        &self.0[value.0 as usize]
    }
}

impl<T> IndexMut<Value> for PerValue<T> {
    fn index_mut(&mut self, value: Value) -> &mut T {
        &mut self.0[value.0 as usize]
    }
}

/// One application of an op. Where it came from plays no part in comparisons.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub(crate) op: Op,
    pub(crate) operands: Values,
    pub(crate) results: Values,
    pub(crate) origin: Origin,
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        (&self.op, &self.operands, &self.results) == (&other.op, &other.operands, &other.results)
    }
}

impl Eq for Node {}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.op, &self.operands, &self.results).hash(state);
    }
}

/// A pure function. It is closed: its nodes read only its own parameters and earlier nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    /// May have entries for values that nothing defines any more.
    pub(crate) types: PerValue<Type>,
    pub(crate) params: Vec<Value>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) results: Vec<Value>,
}

impl Block {
    /// A side table with `entry` for every value.
    pub(crate) fn table<T: Clone>(&self, entry: T) -> PerValue<T> {
        PerValue(vec![entry; self.types.0.len()])
    }

    pub(crate) fn add_param(&mut self, ty: Type) -> Value {
        let value = self.types.push(ty);
        self.params.push(value);
        value
    }

    /// Appends a node whose only result has type `ty`.
    pub(crate) fn add_node(&mut self, op: impl Into<Op>, operands: &[Value], ty: Type, origin: &Origin) -> Value {
        let result = self.types.push(ty);
        self.nodes.push(Node {
            op: op.into(),
            operands: operands.into(),
            results: Values::from_elem(result, 1),
            origin: origin.clone(),
        });
        result
    }

    /// Appends a node with results of the types that its op infers.
    pub(crate) fn add_inferred(&mut self, op: Op, operands: Values, origin: &Origin) -> crate::Result<&[Value]> {
        let types = op.def().infer(&self.types_of(&operands))?;
        debug_assert_eq!(types.len(), op.describe().results, "`{}` describes another number of results", op.name());
        types.iter().try_for_each(Type::require_sane)?;
        let results = types.into_iter().map(|ty| self.types.push(ty)).collect_dyn();
        self.nodes.push(Node { op, operands, results, origin: origin.clone() });
        Ok(&self.nodes[self.nodes.len() - 1].results)
    }

    pub(crate) fn types_of(&self, values: &[Value]) -> SmallVec<[&Type; 4]> {
        values.iter().map(|&value| &self.types[value]).collect()
    }

    /// The node that defines each value; none for parameters.
    pub(crate) fn producers(&self) -> PerValue<Option<&Node>> {
        let mut producers = self.table(None);
        for node in &self.nodes {
            for &result in &node.results {
                producers[result] = Some(node);
            }
        }
        producers
    }

    /// Like [`producers`](Self::producers), with the index of each node.
    pub(crate) fn producer_indices(&self) -> PerValue<Option<usize>> {
        let mut producers = self.table(None);
        for (index, node) in self.nodes.iter().enumerate() {
            node.results.iter().for_each(|&result| producers[result] = Some(index));
        }
        producers
    }

    /// The values that `roots` are computed from, themselves included.
    pub(crate) fn ancestors(&self, roots: impl IntoIterator<Item = Value>) -> PerValue<bool> {
        let mut marked = self.table(false);
        for root in roots {
            marked[root] = true;
        }
        self.with_ancestors(marked)
    }

    /// Marks `roots` and the values that are computed from them.
    pub(crate) fn descendants(&self, roots: impl IntoIterator<Item = Value>) -> PerValue<bool> {
        let mut marked = self.table(false);
        for root in roots {
            marked[root] = true;
        }
        for node in &self.nodes {
            if node.operands.iter().any(|&operand| marked[operand]) {
                node.results.iter().for_each(|&result| marked[result] = true);
            }
        }
        marked
    }

    /// Marks the values that the marked ones are computed from.
    fn with_ancestors(&self, mut marked: PerValue<bool>) -> PerValue<bool> {
        for node in self.nodes.iter().rev() {
            if node.results.iter().any(|&result| marked[result]) {
                for &operand in &node.operands {
                    marked[operand] = true;
                }
            }
        }
        marked
    }

    /// The values that any node reads, and the results.
    pub(crate) fn used(&self) -> PerValue<bool> {
        let mut used = self.table(false);
        for &value in self.nodes.iter().flat_map(|node| &node.operands).chain(&self.results) {
            used[value] = true;
        }
        used
    }

    /// Whether `test` holds for any of its ops, or any in a nested block.
    pub(crate) fn any_op(&self, test: &impl Fn(&Op) -> bool) -> bool {
        self.nodes.iter().any(|node| test(&node.op) || node.op.body().is_some_and(|body| body.any_op(test)))
    }

    /// Calls `visit` with this block and every block nested in it.
    pub(crate) fn walk<'a>(&'a self, visit: &mut dyn FnMut(&'a Block)) {
        visit(self);
        for body in self.nodes.iter().filter_map(|node| node.op.body()) {
            body.walk(visit);
        }
    }
}
