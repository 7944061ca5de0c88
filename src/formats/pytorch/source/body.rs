//! The statements of a block.
//!
//! The nodes are visited twice: backward, to count how often the chosen forms use each value, and then forward. A
//! value gets a statement if it has a name, is used again, or would make a line long.

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxHashSet;

use super::python::{self, Expr, Names, args, joined, tuple};
use super::weights::Weights;
use crate::erased::{IteratorExt, SliceExt};
use crate::error::Result;
use crate::ir::ops::{Control, While, Yield};
use crate::ir::{Atom, Block, Dim, Function, Node, Op, PerValue, Type, Value};

/// The longest expression that is written inside another.
const MOST_INLINED: usize = 48;

/// What all blocks share.
pub(super) struct Writer {
    pub(super) weights: Weights,
    pub(super) names: Names,
    /// The source of each helper function that has been called.
    pub(super) helpers: IndexSet<&'static str>,
    /// The input and axis of each size that is fed.
    fed: IndexMap<Dim, String>,
    /// The variable of each size that has been mentioned.
    sizes: IndexMap<Dim, String>,
}

impl Writer {
    pub(super) fn new(weights: Weights) -> Self {
        Self {
            weights,
            names: Names::default(),
            helpers: IndexSet::new(),
            fed: IndexMap::new(),
            sizes: IndexMap::new(),
        }
    }

    pub(super) fn take_sizes(&mut self, input: &str, ty: &Type) {
        for (axis, dim) in ty.shape().iter().enumerate() {
            self.fed.entry(dim.clone()).or_insert_with(|| format!("{input}.shape[{axis}]"));
        }
    }

    /// Those that read the sizes of the inputs.
    pub(super) fn size_statements(&self) -> Vec<String> {
        self.fed.iter().filter_map(|(dim, source)| Some(format!("{} = {source}", self.sizes.get(dim)?))).collect_dyn()
    }

    fn atom(&mut self, atom: &Atom) -> Expr {
        let Atom::Apply(function, dims) = atom else {
            let dim = Dim::from(atom.clone());
            return Expr::atom(self.sizes.entry(dim).or_insert_with_key(|dim| self.names.fresh(&dim.to_string())));
        };
        let sizes: Vec<_> = dims.iter().map(|dim| self.size(dim)).collect_dyn();
        match function {
            Function::Quotient => sizes[0].infix("//", &sizes[1]),
            Function::Min => Expr::call("min", sizes.iter().map(Expr::to_string)),
            Function::Broadcast => {
                Expr::call("torch.broadcast_shapes", sizes.iter().map(|size| tuple([size]))).then("[0]")
            }
        }
    }

    pub(super) fn size(&mut self, dim: &Dim) -> Expr {
        let mut terms = dim.terms();
        terms.sort_dyn_by_key(|term| (term.coefficient < 0, term.factors.is_empty()));
        let total = terms.iter().fold(None, |total: Option<Expr>, term| {
            let number = Some(term.coefficient.unsigned_abs()).filter(|&it| it != 1 || term.factors.is_empty());
            let factors = number.map(Expr::atom).into_iter().chain(term.factors.iter().map(|atom| self.atom(atom)));
            let product = factors.reduce(|a, b| a.infix("*", &b))?;
            Some(match (total, term.coefficient < 0) {
                (Some(total), takes) => total.infix(if takes { "-" } else { "+" }, &product),
                (None, takes) => {
                    if takes {
                        product.negated()
                    } else {
                        product
                    }
                }
            })
        });
        total.unwrap_or_else(|| Expr::atom(0))
    }

    pub(super) fn shape(&mut self, dims: &[Dim]) -> String {
        tuple(dims.iter().map(|dim| self.size(dim)))
    }
}

pub(super) struct Body<'w, 'a> {
    pub(super) writer: &'w mut Writer,
    pub(super) block: &'a Block,
    pub(super) producers: PerValue<Option<&'a Node>>,
    labels: &'a PerValue<Option<String>>,
    /// The weights that get no gradient.
    pub(super) statistics: &'a FxHashSet<Value>,
    /// How many operands and results of the block each value is.
    readers: PerValue<usize>,
    /// How often the source mentions it.
    uses: PerValue<usize>,
    /// Empty while uses are counted.
    written: Option<PerValue<Option<Expr>>>,
    lines: Vec<String>,
}

impl<'w, 'a> Body<'w, 'a> {
    pub(super) fn new(
        writer: &'w mut Writer,
        block: &'a Block,
        labels: &'a PerValue<Option<String>>,
        statistics: &'a FxHashSet<Value>,
    ) -> Self {
        let mut readers = block.table(0);
        for &value in block.nodes.iter().flat_map(|node| &node.operands).chain(&block.results) {
            readers[value] += 1;
        }
        Self {
            writer,
            block,
            producers: block.producers(),
            labels,
            statistics,
            readers,
            uses: block.table(0),
            written: None,
            lines: Vec::new(),
        }
    }

    /// The statements, and a variable for each result.
    pub(super) fn write(mut self, params: Vec<Expr>) -> Result<(Vec<String>, Vec<Expr>)> {
        let block = self.block;
        for &result in &block.results {
            self.uses[result] += 2;
        }
        for node in block.nodes.iter().rev() {
            match node.op {
                Op::While(_) => node.operands.iter().for_each(|&operand| self.uses[operand] += 2),
                _ => self.node(node)?,
            }
        }
        let written = self.written.insert(block.table(None));
        for (&param, expr) in block.params.iter().zip(params) {
            written[param] = Some(expr);
        }
        for node in &block.nodes {
            match &node.op {
                Op::While(looped) => self.data_dependent_loop(node, looped)?,
                _ => self.node(node)?,
            }
        }
        let results = block.results.iter().map(|&result| self.held(result)).collect_dyn();
        Ok((self.lines, results))
    }

    pub(super) fn is_counting(&self) -> bool {
        self.written.is_none()
    }

    pub(super) fn get(&mut self, value: Value) -> Expr {
        self.uses[value] += usize::from(self.is_counting());
        self.written.as_ref().and_then(|written| written[value].clone()).unwrap_or_else(|| Expr::atom("None"))
    }

    /// The node of a value that has no name and no other reader, and so can vanish in a larger form.
    pub(super) fn inner(&self, value: Value) -> Option<&'a Node> {
        self.producers[value].filter(|_| self.readers[value] == 1 && self.labels[value].is_none())
    }

    fn variable(&mut self, value: Value) -> String {
        match &self.labels[value] {
            Some(label) => self.writer.names.fresh(label),
            None => self.writer.names.temporary(),
        }
    }

    /// In a variable, since a weight may be replaced before the results are read.
    fn held(&mut self, value: Value) -> Expr {
        let expr = self.get(value);
        if expr.is_name() { expr } else { self.assigned(value, &expr) }
    }

    fn assigned(&mut self, value: Value, expr: &Expr) -> Expr {
        let variable = self.variable(value);
        self.lines.push(format!("{variable} = {expr}"));
        Expr::atom(variable)
    }

    fn define(&mut self, value: Value, expr: Expr) {
        for written in self.written.iter_mut() {
            written[value] = Some(expr.clone());
        }
    }

    fn node(&mut self, node: &'a Node) -> Result<()> {
        if let Op::Sizing(sizing) = &node.op {
            let source = match self.inner(node.operands[0]) {
                Some(reshape @ Node { op: Op::Reshape(_), .. }) => reshape.operands[0],
                _ => node.operands[0],
            };
            let line = format!("{} = int({})", self.writer.size(&sizing.size), self.get(source));
            self.lines.extend((!self.is_counting()).then_some(line));
            return Ok(());
        }
        for &result in &node.results {
            if self.uses[result] == 0 {
                continue;
            }
            let mut expr = self.expression(node, result).map_err(|error| error.at(&node.origin))?;
            let stands_alone = self.labels[result].is_some()
                || (!expr.is_name() && (self.uses[result] > 1 || expr.len() > MOST_INLINED));
            if stands_alone && !self.is_counting() {
                expr = self.assigned(result, &expr);
            }
            self.define(result, expr);
        }
        Ok(())
    }

    /// A `while` or an `if`, whose results are variables that its body assigns or appends to.
    fn data_dependent_loop(&mut self, node: &Node, looped: &While) -> Result<()> {
        let (mut params, body): (Vec<_>, _) =
            (node.operands.iter().map(|&operand| self.get(operand)).collect_dyn(), &looped.body);
        let variables: Vec<_> = node.results.iter().map(|&result| Expr::atom(self.variable(result))).collect_dyn();
        let mut carried = Vec::new();
        let mut stacked = Vec::new();
        for (index, (variable, how)) in variables.iter().zip(&looped.yields).enumerate() {
            self.define(node.results[index], variable.clone());
            if let Yield::Carry(operand) = *how {
                self.lines.push(format!("{variable} = {}", std::mem::replace(&mut params[operand], variable.clone())));
                carried.push(index);
            } else {
                self.lines.push(format!("{variable} = []"));
                stacked.push(index);
            }
        }
        let rounds = (looped.span.control == Control::While).then(|| self.writer.size(&looped.span.count));
        self.lines.extend(rounds.iter().map(|rounds| format!("{rounds} = 0")).as_dyn());
        self.lines.push(format!("{} {}:", if rounds.is_some() { "while" } else { "if" }, params[0]));

        let (mut lines, results) =
            Body::new(self.writer, body, &body.table(None), &FxHashSet::default()).write(params)?;
        lines.extend(
            stacked.iter().map(|&index| variables[index].method("append", args![results[index]]).to_string()).as_dyn(),
        );
        let [targets, values] = [&variables, &results].map(|all| joined(carried.iter().map(|&index| &all[index])));
        lines.push(if carried.is_empty() { "pass".to_owned() } else { format!("{targets} = {values}") });
        lines.extend(rounds.iter().map(|rounds| format!("{rounds} += 1")).as_dyn());
        self.lines.extend(lines.into_iter().map(|line| format!("    {line}")).as_dyn());
        for index in stacked {
            let list = &variables[index];
            let ty = &self.block.types[node.results[index]];
            let empty = format!("torch.empty({}, dtype={})", self.writer.shape(ty.shape()), python::dtype(ty.dtype()));
            self.lines.push(format!("{list} = torch.stack({list}) if {list} else {empty}"));
        }
        Ok(())
    }
}
