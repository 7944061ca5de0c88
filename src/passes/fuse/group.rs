//! Deciding which nodes run together.
//!
//! Each node gets a level, which rises along every edge that cannot be inside a region. Connected
//! nodes of one level form a region. No path can leave a region and come back, since it would have
//! had to rise.

use petgraph::unionfind::UnionFind;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::erased::IteratorExt;
use crate::ir::ops::{Binary, Reading, Rowwise};
use crate::ir::{Block, Dim, Op, PerValue, Value};

/// A value that a node reads, through any views that its region would copy.
#[derive(Clone, Copy)]
pub(super) struct Edge {
    pub(super) value: Value,
    pub(super) reading: Reading,
    /// Whether the producer could be in the reader's region.
    fusable: bool,
}

/// Where fusion puts a node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placement {
    /// A view that exists only as copies inside regions.
    Copied,
    /// It stays a node of its own, outside any region.
    Plain,
    /// It becomes part of a region.
    Member,
}

pub(super) struct Grouping<'a> {
    pub(super) block: &'a Block,
    /// The index of the node that defines each value.
    pub(super) producers: PerValue<Option<usize>>,
    // The rest have an entry for each node.
    pub(super) forms: Vec<Option<Rowwise>>,
    pub(super) placements: Vec<Placement>,
    pub(super) edges: Vec<SmallVec<[Edge; 3]>>,
    pub(super) levels: Vec<usize>,
    /// A number that nodes share if they run together.
    pub(super) group_of: Vec<usize>,
}

impl<'a> Grouping<'a> {
    pub(super) fn new(block: &'a Block) -> Self {
        let mut producers = block.table(None);
        for (index, node) in block.nodes.iter().enumerate() {
            for &result in &node.results {
                producers[result] = Some(index);
            }
        }
        let count = block.nodes.len();
        let mut grouping = Self {
            block,
            producers,
            forms: block.nodes.iter().map(|node| Rowwise::of(block, node)).collect_dyn(),
            placements: vec![Placement::Copied; count],
            edges: vec![SmallVec::new(); count],
            levels: vec![0; count],
            group_of: Vec::new(),
        };
        grouping.find_cheap();
        grouping.find_edges();
        grouping.assign_levels();
        grouping.group_of = grouping.connect();
        grouping
    }

    fn is_fill(&self, value: Value) -> bool {
        self.producers[value].is_some_and(|index| matches!(self.block.nodes[index].op, Op::Fill(_)))
    }

    /// The operand that a view reads: its only one, or else the one that is not a fill.
    pub(super) fn source(&self, view: usize) -> Option<Value> {
        let operands = &self.block.nodes[view].operands;
        operands.iter().copied().find(|&operand| operands.len() == 1 || !self.is_fill(operand))
    }

    /// Treats arithmetic with a constant as a view if only regions read its result. Recomputing it in each region is
    /// cheaper than storing it, which a forward pass would otherwise do for its gradient.
    fn find_cheap(&mut self) {
        let mut is_stored = self.block.table(false);
        let unfused = self
            .block
            .nodes
            .iter()
            .zip(&self.forms)
            .filter(|(node, form)| form.is_none() || matches!(node.op, Op::Reshape(_)));
        for &value in unfused.flat_map(|(node, _)| &node.operands).chain(&self.block.results) {
            is_stored[value] = true;
        }
        let mut is_cheap = self.block.table(false);
        for (index, node) in self.block.nodes.iter().enumerate() {
            let (Op::Binary(Binary::Add | Binary::Sub | Binary::Mul), &[a, b]) = (&node.op, &node.operands[..]) else {
                continue;
            };
            // Chains of such nodes are left alone, so that copying adds at most one node for each operand of a region.
            if self.is_fill(a) != self.is_fill(b) && !is_cheap[a] && !is_cheap[b] && !is_stored[node.results[0]] {
                is_cheap[node.results[0]] = true;
                for form in self.forms[index].iter_mut() {
                    form.is_view = true;
                }
            }
        }
    }

    /// The view that defines `value`, if a region of `rows` rows can have a copy of it.
    pub(super) fn view(&self, value: Value, rows: &Dim) -> Option<(usize, Reading)> {
        let index = self.producers[value]?;
        let form = self.forms[index].as_ref().filter(|form| form.is_view)?;
        let fits = form.rows == *rows || matches!(self.block.nodes[index].op, Op::Reshape(_));
        fits.then_some((index, form.reading))
    }

    /// Follows an operand of a region's node back through views. Gives `None` if it ends at a fill.
    fn trace(&self, mut value: Value, form: &Rowwise) -> Option<Edge> {
        let mut reading = form.reading;
        while let Some((view, next)) = self.view(value, &form.rows).filter(|_| reading == Reading::ByRow) {
            (value, reading) = (self.source(view)?, next);
        }
        let producer = self.producers[value].and_then(|index| self.forms[index].as_ref());
        let same_rows = producer.is_some_and(|producer| !producer.is_view && producer.rows == form.rows);
        Some(Edge { value, reading, fusable: same_rows && reading == Reading::ByRow })
    }

    fn find_edges(&mut self) {
        let mut demanded = self.block.table(false);
        for &result in &self.block.results {
            demanded[result] = true;
        }
        for (index, node) in self.block.nodes.iter().enumerate().rev() {
            let whole = |&value: &Value| Edge { value, reading: Reading::ByRow, fusable: false };
            (self.placements[index], self.edges[index]) = match &self.forms[index] {
                Some(form) if form.is_view && !demanded[node.results[0]] => continue,
                // Outside a region a reshape is free, since it shares its operand's memory.
                Some(form) if !matches!(node.op, Op::Reshape(_)) => {
                    (Placement::Member, node.operands.iter().filter_map(|&value| self.trace(value, form)).collect_dyn())
                }
                _ => (Placement::Plain, node.operands.iter().map(whole).collect_dyn()),
            };
            for edge in self.edges[index].iter() {
                demanded[edge.value] = true;
            }
        }
    }

    /// Puts each node as early as it can be, and then moves it later if it thereby joins a reader.
    fn assign_levels(&mut self) {
        for index in 0..self.levels.len() {
            let after = |edge: &Edge| Some(self.levels[self.producers[edge.value]?] + usize::from(!edge.fusable));
            self.levels[index] = self.edges[index].iter().filter_map(after).max().unwrap_or(0);
        }
        // For each node, the least level among the readers that it could join, and among the others.
        let mut readers = vec![[usize::MAX; 2]; self.levels.len()];
        for index in (0..self.levels.len()).rev() {
            let [joinable, other] = readers[index];
            if joinable < other {
                self.levels[index] = joinable;
            }
            for edge in &self.edges[index] {
                if let Some(producer) = self.producers[edge.value] {
                    let least = &mut readers[producer][usize::from(!edge.fusable)];
                    *least = self.levels[index].min(*least);
                }
            }
        }
    }

    /// Groups members of one level if one reads the other, or both read the same rows. Returns the group of each node.
    fn connect(&self) -> Vec<usize> {
        let mut groups = UnionFind::new(self.levels.len());
        let mut first_reader = FxHashMap::default();
        for (index, form) in self.forms.iter().enumerate() {
            let (Some(form), Placement::Member) = (form, self.placements[index]) else { continue };
            let level = self.levels[index];
            for edge in self.edges[index].iter().filter(|edge| edge.reading == Reading::ByRow) {
                let partner = self.producers[edge.value]
                    .filter(|&producer| edge.fusable && self.levels[producer] == level)
                    .unwrap_or_else(|| *first_reader.entry((edge.value, level, &form.rows)).or_insert(index));
                groups.union(index, partner);
            }
        }
        (0..self.levels.len()).map(|index| groups.find(index)).collect_dyn()
    }
}
