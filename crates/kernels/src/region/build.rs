//! Describing a region as a graph of values.

use super::{Arithmetic, Map, Opcode, Operand, Region, Width};
use crate::{ElementKind, ReduceOp};

/// Identifies a value of a region. Values are matrices, and all have the same number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueId(pub(super) usize);

/// How a value is defined.
#[derive(Clone, Debug)]
pub(super) enum Def {
    Input(usize),
    Constant(f32),
    Compute(Opcode, Vec<ValueId>),
    /// The columns of a value, starting at the given one.
    Slice(ValueId, usize),
    /// The parts, each with its width, since a splat can be used at any width.
    Concat(Vec<(ValueId, usize)>),
}

#[derive(Clone, Debug)]
pub(super) struct Value {
    pub(super) def: Def,
    pub(super) width: Width,
    /// Whether all columns are equal, so that a few vectors per row hold the value.
    pub(super) splat: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub(super) value: ValueId,
    pub(super) operand: Operand,
}

/// Collects the values of a region. Methods panic if widths disagree.
#[derive(Default)]
pub struct Builder {
    pub(super) values: Vec<Value>,
    pub(super) inputs: Vec<Operand>,
    pub(super) outputs: Vec<Output>,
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

    /// Maintains the invariant that every value of width 1 is a splat.
    fn splat_if_one_column(&mut self, id: ValueId) -> ValueId {
        match self.values[id.0].width {
            ONE => self.push(Def::Compute(Opcode::Splat, vec![id]), ONE, true),
            _ => id,
        }
    }

    /// Adds an input. Inputs are numbered in the order in which they are added.
    pub fn input(&mut self, kind: ElementKind, width: Width) -> ValueId {
        let mut id = self.push(Def::Input(self.inputs.len()), width, false);
        self.inputs.push(Operand { kind, width, time: 0 });
        if kind == ElementKind::Bool {
            id = self.push(Def::Compute(Opcode::FromBool, vec![id]), width, false);
        }
        self.splat_if_one_column(id)
    }

    /// Adds a constant, which is broadcast to any shape.
    pub fn constant(&mut self, value: f32) -> ValueId {
        self.push(Def::Constant(value), ONE, true)
    }

    /// Adds an elementwise operation, which takes one to three operands.
    pub fn map(&mut self, op: Map, operands: &[ValueId]) -> ValueId {
        assert!((1..=3).contains(&operands.len()), "an operation has one to three operands");
        let non_splat = operands.iter().map(|id| &self.values[id.0]).find(|value| !value.splat);
        let (width, splat) = non_splat.map_or((ONE, true), |value| (value.width, false));
        operands.iter().for_each(|&id| self.require_width(id, width));
        self.push(Def::Compute(Opcode::Map(op), operands.to_vec()), width, splat)
    }

    /// Reduces the `width` columns of each row to one.
    pub fn reduce(&mut self, op: ReduceOp, x: ValueId, width: Width) -> ValueId {
        self.require_width(x, width);
        self.push(Def::Compute(Opcode::Reduce(op), vec![x]), width, true)
    }

    /// Takes `len` columns from `start` on. `x` must have a fixed width.
    pub fn slice(&mut self, x: ValueId, start: usize, len: usize) -> ValueId {
        let Value { width, splat, .. } = self.values[x.0];
        if splat {
            return x;
        }
        assert!(matches!(width, Width::Fixed(cols) if start <= cols && len <= cols - start));
        let id = self.push(Def::Slice(x, start), Width::Fixed(len), false);
        self.splat_if_one_column(id)
    }

    /// Concatenates values along the columns. Each is given with its width.
    pub fn concat(&mut self, parts: &[(ValueId, usize)]) -> ValueId {
        parts.iter().for_each(|&(id, cols)| self.require_width(id, Width::Fixed(cols)));
        let total = parts.iter().try_fold(0usize, |sum, &(_, cols)| sum.checked_add(cols));
        let width = Width::Fixed(total.expect("the width overflows"));
        let id = self.push(Def::Concat(parts.to_vec()), width, false);
        self.splat_if_one_column(id)
    }

    /// Makes `x` the next output.
    pub fn output(&mut self, x: ValueId, kind: ElementKind, width: Width) {
        self.require_width(x, width);
        let id = match kind {
            ElementKind::F32 => x,
            ElementKind::Bool => self.push(Def::Compute(Opcode::ToBool, vec![x]), width, false),
        };
        self.outputs.push(Output { value: id, operand: Operand { kind, width, time: 0 } });
    }

    /// Compiles the region.
    pub fn finish(mut self) -> Region {
        self.fuse_arithmetic();
        super::compile::compile(&self)
    }

    /// How often each value is read, counting only values that an output needs.
    pub(super) fn use_counts(&self) -> Vec<usize> {
        let mut uses = vec![0; self.values.len()];
        self.outputs.iter().for_each(|output| uses[output.value.0] += 1);
        for (index, value) in self.values.iter().enumerate().rev() {
            match &value.def {
                _ if uses[index] == 0 => {}
                Def::Input(_) | Def::Constant(_) => {}
                Def::Compute(_, operands) => operands.iter().for_each(|id| uses[id.0] += 1),
                Def::Slice(id, _) => uses[id.0] += 1,
                Def::Concat(parts) => parts.iter().for_each(|(id, _)| uses[id.0] += 1),
            }
        }
        uses
    }

    /// Fuses an arithmetic operation into its only user, if that is arithmetic too. A multiplication
    /// followed by a row sum becomes a dot product. Each fusion saves a store and a load per element.
    fn fuse_arithmetic(&mut self) {
        let uses = self.use_counts();
        for index in 0..self.values.len() {
            if let Def::Compute(Opcode::Reduce(ReduceOp::Sum), terms) = &self.values[index].def
                && uses[terms[0].0] == 1
                && let Some((Arithmetic::Mul, factors)) = self.as_arithmetic(terms[0])
            {
                self.values[index].def = Def::Compute(Opcode::Dot, factors.to_vec());
            }
            let Some((outer, pair)) = self.as_arithmetic(ValueId(index)) else { continue };
            let fusable = pair.map(|id| {
                self.as_arithmetic(id)
                    .filter(|_| uses[id.0] == 1 && self.values[id.0].splat == self.values[index].splat)
            });
            let (opcode, operands) = match (outer, fusable) {
                (Arithmetic::Add, [Some((Arithmetic::Mul, [a, b])), Some((Arithmetic::Mul, [c, d]))]) => {
                    (Opcode::SumOfProducts, vec![a, b, c, d])
                }
                (_, [Some((inner, [a, b])), _]) => (Opcode::Fused { inner, outer }, vec![a, b, pair[1]]),
                (Arithmetic::Add | Arithmetic::Sub | Arithmetic::Mul, [_, Some((inner, [a, b]))]) => {
                    let outer = if let Arithmetic::Sub = outer { Arithmetic::ReverseSub } else { outer };
                    (Opcode::Fused { inner, outer }, vec![a, b, pair[0]])
                }
                _ => continue,
            };
            self.values[index].def = Def::Compute(opcode, operands);
        }
    }

    /// The operation and operands of a value, if it is plain binary arithmetic.
    fn as_arithmetic(&self, id: ValueId) -> Option<(Arithmetic, [ValueId; 2])> {
        let Def::Compute(Opcode::Map(op), operands) = &self.values[id.0].def else { return None };
        let arithmetic = match op {
            Map::Add => Arithmetic::Add,
            Map::Sub => Arithmetic::Sub,
            Map::Mul => Arithmetic::Mul,
            Map::Div => Arithmetic::Div,
            _ => return None,
        };
        Some((arithmetic, operands.as_slice().try_into().ok()?))
    }
}
