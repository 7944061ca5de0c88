//! Finding out what a mask term is at a real or padded position, for all sizes and all masks.
//!
//! The prover evaluates one element of a value at a symbolic index, following its nodes back to the mask. So it does not
//! matter how an exporter has spelt the term, and no pattern is matched.

use std::cell::RefCell;
use std::cmp::Ordering;

use rustc_hash::FxHashMap;

use super::fact::Fact;
use super::index::{Index, Symbols};
use super::layout::Layout;
use super::sources::Sources;
use crate::erased::IteratorExt;
use crate::ir::ops::{Reduce, Reduction, Softmax};
use crate::ir::{Dim, Node, Op, Value};
use crate::tensor::{DType, Scalar, Tensor};

/// The most nodes that one proof follows in a row, and in all.
const MAX_DEPTH: usize = 150;
const MAX_NODES: usize = 2000;

/// Two positions of one sequence. They are called the query and the key, also where there is no attention.
#[derive(Clone, Copy)]
pub(super) struct Case {
    /// How the key's position compares with the query's.
    pub(super) order: Ordering,
    pub(super) is_query_real: bool,
    pub(super) is_key_real: bool,
    /// Whether the mask is taken to be 1 at real positions, rather than just nonzero.
    pub(super) is_binary: bool,
}

/// Where the key and the query are in a value. Without a layout, the query is any real position of the sequence.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    pub(super) key: &'a Layout,
    pub(super) query: Option<&'a Layout>,
}

/// What is known about an element.
pub(super) struct Finding {
    pub(super) fact: Fact,
    /// Whether that rests on the sequence having a real position, which a softmax then prefers to the padded ones.
    pub(super) needs_real_position: bool,
}

pub(super) struct Prover<'a> {
    pub(super) sources: &'a Sources<'a>,
    /// What the elements of a constant have in common at an index, which takes a pass over all of them to find.
    constants: RefCell<FxHashMap<(Value, Index, Ordering), Fact>>,
}

impl<'a> Prover<'a> {
    pub(super) fn new(sources: &'a Sources<'a>) -> Self {
        Self { sources, constants: RefCell::default() }
    }

    pub(super) fn find(&self, value: Value, pair: Pair<'_>, case: Case) -> Finding {
        let Sources { block, grid, .. } = self.sources;
        let mut symbols = Symbols::new(grid, case.order);
        let index = symbols.element(grid, block.types[value].shape(), pair.key, pair.query);
        let mut proof =
            Proof { prover: self, case, symbols, known: FxHashMap::default(), depth: 0, needs_real_position: false };
        let fact = index.map_or(Fact::Unknown, |index| proof.element(value, index));
        Finding { fact, needs_real_position: proof.needs_real_position }
    }

    /// What a value is where the key is padded and the query is real.
    pub(super) fn at_padding(&self, value: Value, pair: Pair<'_>) -> Finding {
        let [before, after] = [Ordering::Less, Ordering::Greater].map(|order| {
            self.find(value, pair, Case { order, is_query_real: true, is_key_real: false, is_binary: true })
        });
        Finding {
            fact: before.fact.or(after.fact, self.sources.block.types[value].dtype()),
            needs_real_position: before.needs_real_position || after.needs_real_position,
        }
    }

    /// Whether scores, or the terms that are added to them, hide the padded keys from a real query. The query must see
    /// itself, since a softmax of hidden keys alone would give them all some weight.
    pub(super) fn hides_padding(&self, scores: Value, pair: Pair<'_>) -> bool {
        let own = Case { order: Ordering::Equal, is_query_real: true, is_key_real: true, is_binary: true };
        self.at_padding(scores, pair).fact.is_low() && self.find(scores, pair, own).fact.is_ordinary()
    }
}

struct Proof<'a> {
    prover: &'a Prover<'a>,
    case: Case,
    symbols: Symbols,
    known: FxHashMap<(Value, Index), Fact>,
    depth: usize,
    needs_real_position: bool,
}

impl Proof<'_> {
    fn element(&mut self, value: Value, index: Index) -> Fact {
        let entry = (value, index);
        if let Some(fact) = self.known.get(&entry) {
            return fact.clone();
        }
        if self.depth == MAX_DEPTH || self.known.len() >= MAX_NODES || !Dim::are_simple(&entry.1) {
            return Fact::Unknown;
        }
        let sources = self.prover.sources;
        let dtype = sources.block.types[value].dtype();
        self.depth += 1;
        let fact = match sources.producers[value] {
            Some(node) => self.result(node, &entry.1, dtype),
            None if value == sources.mask => self.mask(&entry.1, dtype),
            None => sources.scalars.get(&value).map_or(Fact::opaque(dtype), |&number| Fact::Number(number)),
        };
        self.depth -= 1;
        self.known.insert(entry, fact.clone());
        fact
    }

    fn mask(&self, index: &[Dim], dtype: DType) -> Fact {
        let is_real = match &index[1] {
            _ if index[0] != self.symbols.sequence => return Fact::opaque(dtype),
            position if *position == self.symbols.key => self.case.is_key_real,
            position if *position == self.symbols.query => self.case.is_query_real,
            _ => return Fact::opaque(dtype),
        };
        let is_known = !is_real || self.case.is_binary || dtype == DType::Bool;
        if is_known { Fact::Number(Scalar::of(dtype, is_real.into())) } else { Fact::NonZero }
    }

    fn result(&mut self, node: &Node, index: &[Dim], dtype: DType) -> Fact {
        let block = self.prover.sources.block;
        let operands = block.types_of(&node.operands);
        let shape = block.types[node.results[0]].shape();
        let moved = |axis: usize, coordinate: Dim| [&index[..axis], &[coordinate], &index[axis + 1..]].concat();
        let source: Index = match &node.op {
            Op::Fill(fill) => return Fact::Number(fill.value),
            Op::Constant(constant) => return self.constant(node.results[0], &constant.0, index),
            Op::Size(size) if dtype.is_integer() => return Fact::Index(size.dim.clone()),
            Op::Iota(iota) if !iota.restarts => return Fact::Index(index[0].clone()),
            op if op.is_elementwise() => {
                let facts: Vec<_> = node.operands.iter().map(|&it| self.element(it, index.to_vec())).collect_dyn();
                return Fact::of(op, &facts, [operands[0].dtype(), dtype], &self.symbols);
            }
            &Op::Softmax(Softmax { axis, log: false }) => {
                let is_hidden = self.element(node.operands[0], index.to_vec()).is_low()
                    && self.sees_query(node.operands[0], index.to_vec(), axis);
                return if is_hidden { Fact::Number(Scalar::Real(0.0)) } else { Fact::Ordinary };
            }
            Op::Reduce(Reduce { reduction: Reduction::Max, axes, keep: true }) if axes.len() == 1 => {
                let is_ordinary = self.sees_query(node.operands[0], index.to_vec(), axes[0]);
                return if is_ordinary { Fact::opaque(dtype) } else { Fact::Unknown };
            }
            Op::Concat(concat) => {
                let mut coordinate = index[concat.axis].clone();
                for (&part, ty) in node.operands.iter().zip(operands) {
                    match self.symbols.is_less(&coordinate, &ty.shape()[concat.axis]) {
                        Some(true) => return self.element(part, moved(concat.axis, coordinate)),
                        Some(false) => coordinate = coordinate - &ty.shape()[concat.axis],
                        None => break,
                    }
                }
                return self.any_part(node, index, concat.axis, dtype);
            }
            Op::Conform(_) | Op::StopGradient(_) => index.to_vec(),
            Op::Slice(slice) => moved(slice.axis, index[slice.axis].clone() + &slice.bounds[0]),
            Op::Transpose(transpose) => transpose.inverse().order.iter().map(|&axis| index[axis].clone()).collect_dyn(),
            Op::Reshape(_) => self.symbols.reshaped(index, shape, operands[0].shape()),
            Op::Broadcast(_) => {
                let aligned = index.iter().zip(shape).skip(shape.len() - operands[0].rank());
                let coordinate = |((coordinate, size), own): ((&Dim, &Dim), &Dim)| {
                    if own == size { coordinate.clone() } else { self.symbols.any_below(own) }
                };
                aligned.zip(operands[0].shape()).map(coordinate).collect_dyn()
            }
            Op::Gather(_) => {
                let (outer, inner) = index.split_at(operands[1].rank());
                [&[self.looked_up(node.operands[1], outer, &operands[0].shape()[0])], inner].concat()
            }
            Op::Take(take) if take.depths == [0, 0] => {
                let (outer, inner) = index.split_at(operands[1].rank());
                let items = &operands[0].shape()[1];
                let item = self.looked_up(node.operands[1], outer, items);
                let fact = self.element(node.operands[0], [&[index[0].clone(), item.clone()], inner].concat());
                let is_known = self.element(node.operands[1], outer.to_vec()).index().is_some();
                let is_in_range = take.is_checked || (is_known && self.symbols.is_within(&item, items));
                return if is_in_range { fact } else { fact.or(Fact::Number(Scalar::of(dtype, 0.0)), dtype) };
            }
            _ => return Fact::opaque(dtype),
        };
        self.element(node.operands[0], source)
    }

    /// What holds whichever part of a concatenation an element is from.
    fn any_part(&mut self, node: &Node, index: &[Dim], axis: usize, dtype: DType) -> Fact {
        let facts = node.operands.iter().map(|&part| {
            let mut index = index.to_vec();
            index[axis] = self.symbols.any_below(&self.prover.sources.block.types[part].shape()[axis]);
            self.element(part, index)
        });
        facts.reduce(|a, b| a.or(b, dtype)).unwrap_or(Fact::Unknown)
    }

    /// An element of the indices of a lookup among `count` items.
    fn looked_up(&mut self, indices: Value, index: &[Dim], count: &Dim) -> Dim {
        self.element(indices, index.to_vec()).index().unwrap_or_else(|| self.symbols.any_below(count))
    }

    /// Whether a row of scores along an axis of keys has an ordinary number at the query's own position.
    fn sees_query(&mut self, scores: Value, mut index: Index, axis: usize) -> bool {
        let Sources { block, grid, .. } = self.prover.sources;
        index[axis] = self.symbols.query.clone();
        let sees = block.types[scores].shape()[axis] == grid.time && self.element(scores, index).is_ordinary();
        self.needs_real_position |= sees && self.prover.sources.is_masked[scores];
        sees
    }

    /// What all elements of a constant that the index can mean have in common, as in a stored causal mask.
    fn constant(&self, value: Value, tensor: &Tensor, index: &[Dim]) -> Fact {
        let Symbols { query, key, order, .. } = &self.symbols;
        let is_particular = |it: &&Dim| it.fixed().is_some() || *it == query || *it == key;
        let any = Dim::integer(-1);
        let index: Index = index.iter().map(|it| Some(it).filter(is_particular).unwrap_or(&any).clone()).collect_dyn();
        let find = || {
            let axis_of = |symbol: &Dim| index.iter().position(|coordinate| coordinate == symbol);
            let fixed: Vec<_> = index.iter().map(Dim::fixed).collect_dyn();
            let pair = index.iter().rposition(|coordinate| coordinate == key).zip(axis_of(query));
            let mut coordinates = vec![0; index.len()];
            let mut common: Option<Fact> = None;
            for element in tensor.scalars() {
                let is_meant = fixed.iter().zip(&coordinates).all(|(fixed, own)| fixed.is_none_or(|it| it == *own))
                    && pair.is_none_or(|(key, query)| coordinates[key].cmp(&coordinates[query]) == *order);
                if is_meant {
                    let own = Fact::Number(element);
                    common = Some(common.map_or(own.clone(), |common| common.or(own, tensor.dtype())));
                }
                if common == Some(Fact::Unknown) {
                    break;
                }
                advance(&mut coordinates, tensor.shape());
            }
            common.unwrap_or(Fact::Unknown)
        };
        self.prover.constants.borrow_mut().entry((value, index.clone(), *order)).or_insert_with(find).clone()
    }
}

/// Moves to the next element in row-major order.
fn advance(coordinates: &mut [usize], shape: &[usize]) {
    for (coordinate, &size) in coordinates.iter_mut().zip(shape).rev() {
        *coordinate += 1;
        if *coordinate < size {
            return;
        }
        *coordinate = 0;
    }
}
