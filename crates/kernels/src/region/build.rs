//! Describing a region as a graph of values.

use super::{Link, Map, Opcode, Region, Width};
use crate::{ElementKind, ReduceOp};

/// A value of a region: a matrix with as many rows as every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueId(pub(super) usize);

#[derive(Clone, Debug)]
pub(super) enum Def {
    Input(usize),
    Constant(f32),
    Compute(Opcode, Vec<ValueId>),
    Slice(ValueId, usize),
    /// Each part with its width, which a splat does not know itself.
    Concat(Vec<(ValueId, usize)>),
}

#[derive(Clone, Debug)]
pub(super) struct Value {
    pub(super) def: Def,
    pub(super) width: Width,
    /// Whether all columns are equal, so that a few vectors per row hold the value.
    pub(super) splat: bool,
}

/// Collects the values of a region. Methods panic if widths disagree.
#[derive(Default)]
pub struct Builder {
    pub(super) values: Vec<Value>,
    pub(super) inputs: Vec<(ElementKind, Width)>,
    pub(super) outputs: Vec<(ValueId, ElementKind, Width)>,
}

const ONE: Width = Width::Fixed(1);

impl Builder {
    fn push(&mut self, def: Def, width: Width, splat: bool) -> ValueId {
        self.values.push(Value { def, width, splat });
        ValueId(self.values.len() - 1)
    }

    fn require_width(&self, id: ValueId, width: Width) {
        let value = &self.values[id.0];
        assert!(value.splat || value.width == width, "widths disagree");
    }

    /// Keeps the rule that a value of width 1 is a splat.
    fn splat_if_single(&mut self, id: ValueId) -> ValueId {
        match self.values[id.0].width {
            ONE => self.push(Def::Compute(Opcode::Splat, vec![id]), ONE, true),
            _ => id,
        }
    }

    /// The next input.
    pub fn input(&mut self, kind: ElementKind, width: Width) -> ValueId {
        let mut id = self.push(Def::Input(self.inputs.len()), width, false);
        self.inputs.push((kind, width));
        if kind == ElementKind::Bool {
            id = self.push(Def::Compute(Opcode::FromFlags, vec![id]), width, false);
        }
        self.splat_if_single(id)
    }

    /// The same number everywhere.
    pub fn constant(&mut self, value: f32) -> ValueId {
        self.push(Def::Constant(value), ONE, true)
    }

    /// An elementwise operation on one to three operands, as it needs.
    pub fn map(&mut self, op: Map, operands: &[ValueId]) -> ValueId {
        assert!((1..=3).contains(&operands.len()), "an operation has one to three operands");
        let wide = operands.iter().map(|id| &self.values[id.0]).find(|value| !value.splat);
        let (width, splat) = wide.map_or((ONE, true), |value| (value.width, false));
        operands.iter().for_each(|&id| self.require_width(id, width));
        self.push(Def::Compute(Opcode::Map(op), operands.to_vec()), width, splat)
    }

    /// Folds the `width` columns of each row into one.
    pub fn reduce(&mut self, fold: ReduceOp, x: ValueId, width: Width) -> ValueId {
        self.require_width(x, width);
        self.push(Def::Compute(Opcode::ReduceOp(fold), vec![x]), width, true)
    }

    /// `len` columns from `start` on, of a value of fixed width.
    pub fn slice(&mut self, x: ValueId, start: usize, len: usize) -> ValueId {
        let Value { width, splat, .. } = self.values[x.0];
        if splat {
            return x;
        }
        assert!(matches!(width, Width::Fixed(cols) if start <= cols && len <= cols - start));
        let id = self.push(Def::Slice(x, start), Width::Fixed(len), false);
        self.splat_if_single(id)
    }

    /// Joins values side by side, each with its width.
    pub fn concat(&mut self, parts: &[(ValueId, usize)]) -> ValueId {
        parts.iter().for_each(|&(id, cols)| self.require_width(id, Width::Fixed(cols)));
        let total = parts.iter().try_fold(0usize, |sum, part| sum.checked_add(part.1));
        let width = Width::Fixed(total.expect("the width overflows"));
        let id = self.push(Def::Concat(parts.to_vec()), width, false);
        self.splat_if_single(id)
    }

    /// Makes `x` the next output.
    pub fn output(&mut self, x: ValueId, kind: ElementKind, width: Width) {
        self.require_width(x, width);
        let id = match kind {
            ElementKind::F32 => x,
            ElementKind::Bool => self.push(Def::Compute(Opcode::ToFlags, vec![x]), width, false),
        };
        self.outputs.push((id, kind, width));
    }

    /// Compiles the region.
    pub fn finish(mut self) -> Region {
        self.chain();
        super::compile::compile(&self)
    }

    /// How often each value is read, counting only values that an output needs.
    pub(super) fn use_counts(&self) -> Vec<usize> {
        let mut uses = vec![0; self.values.len()];
        self.outputs.iter().for_each(|output| uses[output.0.0] += 1);
        for (index, value) in self.values.iter().enumerate().rev() {
            match &value.def {
                _ if uses[index] == 0 => {}
                Def::Input(_) | Def::Constant(_) => {}
                Def::Compute(_, operands) => operands.iter().for_each(|id| uses[id.0] += 1),
                Def::Slice(id, _) => uses[id.0] += 1,
                Def::Concat(parts) => parts.iter().for_each(|part| uses[part.0.0] += 1),
            }
        }
        uses
    }

    /// Merges arithmetic into its only reader when that is arithmetic too, or a sum along rows,
    /// which saves a store and a load per element.
    fn chain(&mut self) {
        let uses = self.use_counts();
        for index in 0..self.values.len() {
            if let Def::Compute(Opcode::ReduceOp(ReduceOp::Sum), terms) = &self.values[index].def
                && let (1, Some((Link::Mul, factors))) = (uses[terms[0].0], self.as_link(terms[0]))
            {
                self.values[index].def = Def::Compute(Opcode::Dot, factors.to_vec());
            }
            let Some((outer, pair)) = self.as_link(ValueId(index)) else { continue };
            let absorbed = pair.map(|id| {
                self.as_link(id).filter(|_| uses[id.0] == 1 && self.values[id.0].splat == self.values[index].splat)
            });
            let (opcode, operands) = match (outer, absorbed) {
                (Link::Add, [Some((Link::Mul, [a, b])), Some((Link::Mul, [c, d]))]) => {
                    (Opcode::SumOfProducts, vec![a, b, c, d])
                }
                (_, [Some((inner, [a, b])), _]) => (Opcode::Chain { inner, outer }, vec![a, b, pair[1]]),
                (Link::Add | Link::Sub | Link::Mul, [_, Some((inner, [a, b]))]) => {
                    let outer = if let Link::Sub = outer { Link::SubFrom } else { outer };
                    (Opcode::Chain { inner, outer }, vec![a, b, pair[0]])
                }
                _ => continue,
            };
            self.values[index].def = Def::Compute(opcode, operands);
        }
    }

    fn as_link(&self, id: ValueId) -> Option<(Link, [ValueId; 2])> {
        let Def::Compute(Opcode::Map(op), operands) = &self.values[id.0].def else { return None };
        let link = match op {
            Map::Add => Link::Add,
            Map::Sub => Link::Sub,
            Map::Mul => Link::Mul,
            Map::Div => Link::Div,
            _ => return None,
        };
        Some((link, operands.as_slice().try_into().ok()?))
    }
}
