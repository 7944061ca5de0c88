//! Describing a region as a graph of values.

use std::collections::HashMap;

use super::columns::ByColumns;
use super::{Arithmetic, Map, Opcode, Operand, Region, Width, sweep};
use crate::lanewise::{Conversion, conversion, identity, map_loop, rounding};
use crate::{ElementKind, ReduceOp};

/// Identifies a value of a region. Values are matrices, and all have the same number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId(pub(super) usize);

/// How a value is defined.
#[derive(Clone, Debug)]
pub(super) enum Def {
    Input(usize),
    /// The bytes of one element, at the start of the array.
    Constant([u8; 8]),
    Compute(Opcode, Vec<ValueId>),
    /// The columns of a value, starting at the given one. Their kind may be another with the same bits.
    Slice(ValueId, usize),
    /// The parts, each with its width, since a splat can be used at any width.
    Concat(Vec<(ValueId, usize)>),
}

#[derive(Clone, Debug)]
pub(super) struct Value {
    pub(super) def: Def,
    pub(super) kind: ElementKind,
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
///
/// A comparison leaves its truth values in the kind that it has computed in, where they are cheapest to use. So the
/// operands of an operation may differ in kind if they are truth values, and only then.
#[derive(Default)]
pub struct Builder {
    pub(super) values: Vec<Value>,
    pub(super) inputs: Vec<Operand>,
    pub(super) outputs: Vec<Output>,
    /// The results of the conversions so far, by their source and target.
    conversions: HashMap<(ValueId, ElementKind), ValueId>,
    /// The source of each of those.
    converted_from: HashMap<ValueId, ValueId>,
}

const ONE: Width = Width::Fixed(1);

impl Builder {
    pub(super) fn push(&mut self, def: Def, kind: ElementKind, width: Width, splat: bool) -> ValueId {
        self.values.push(Value { def, kind, width, splat });
        ValueId(self.values.len() - 1)
    }

    /// Adds an elementwise instruction, whose result is a splat if all its operands are.
    pub(super) fn compute(&mut self, opcode: Opcode, operands: Vec<ValueId>, kind: ElementKind) -> ValueId {
        let non_splat = operands.iter().map(|id| &self.values[id.0]).find(|value| !value.splat);
        let (width, splat) = non_splat.map_or((ONE, true), |value| (value.width, false));
        operands.iter().for_each(|&id| self.require_width(id, width));
        self.push(Def::Compute(opcode, operands), kind, width, splat)
    }

    fn require_width(&self, id: ValueId, width: Width) {
        let value = &self.values[id.0];
        assert!(value.splat || value.width == width, "widths disagree");
    }

    /// Maintains the invariant that every value of width 1 is a splat.
    fn splat_if_one_column(&mut self, id: ValueId) -> ValueId {
        match self.values[id.0] {
            Value { width: ONE, kind, .. } => self.push(Def::Compute(Opcode::Splat, vec![id]), kind, ONE, true),
            _ => id,
        }
    }

    /// The kind of some values. If they are truth values of several kinds, it is the one that is cheapest to reach.
    fn common_kind(&self, values: impl Iterator<Item = ValueId>) -> ElementKind {
        let cheapest = values.map(|id| &self.values[id.0]).min_by_key(|value| (value.splat, value.kind.size()));
        cheapest.expect("an operation has operands").kind
    }

    /// Adds an input. Inputs are numbered in the order in which they are added.
    pub fn input(&mut self, kind: ElementKind, width: Width) -> ValueId {
        let id = self.push(Def::Input(self.inputs.len()), kind, width, false);
        self.inputs.push(Operand { kind, width, time: 0 });
        self.splat_if_one_column(id)
    }

    /// Adds a constant, which is broadcast to any shape. `element` starts with its bytes.
    pub fn constant(&mut self, kind: ElementKind, element: &[u8]) -> ValueId {
        let mut bytes = [0; 8];
        bytes[..kind.size()].copy_from_slice(&element[..kind.size()]);
        self.push(Def::Constant(bytes), kind, ONE, true)
    }

    /// Converts a value as Rust's `as` does. Anything but zero is true, and imaginary parts are dropped.
    pub fn convert(&mut self, x: ValueId, to: ElementKind) -> ValueId {
        let Value { kind: from, width, splat, .. } = self.values[x.0];
        if from == to {
            return x;
        }
        if let Some(&known) = self.conversions.get(&(x, to)) {
            return known;
        }
        let unrounded = self.converted_from.get(&x).copied().filter(|source| self.values[source.0].kind == to);
        let converted = match (unrounded.zip(rounding(to, from)), conversion(from, to)) {
            (Some((unrounded, round)), _) => self.compute(Opcode::Loop(round), vec![unrounded], to),
            (None, Conversion::Reinterpret) => self.push(Def::Slice(x, 0), to, width, splat),
            (None, Conversion::Direct(convert)) => self.compute(Opcode::Loop(convert), vec![x], to),
            (None, Conversion::Through(between)) => {
                let between = self.convert(x, between);
                return self.convert(between, to);
            }
        };
        self.conversions.insert((x, to), converted);
        self.converted_from.insert(converted, x);
        converted
    }

    /// Adds an elementwise operation, which takes one to three operands.
    pub fn map(&mut self, op: Map, operands: &[ValueId]) -> ValueId {
        assert!((1..=3).contains(&operands.len()), "an operation has one to three operands");
        let kind = self.common_kind(operands.iter().copied().skip(usize::from(op == Map::Select)));
        let computed = kind.computed_as();
        let mut kinds = [computed; 3];
        // A selection only moves bits, so a condition from a comparison of integers need not become a float.
        if op == Map::Select && computed == ElementKind::F32 && self.values[operands[0].0].kind != computed {
            kinds[0] = ElementKind::I32;
        }
        let operands = operands.iter().zip(kinds).map(|(&id, kind)| self.convert(id, kind)).collect();
        let result = self.compute(opcode_of(op, kinds[0]), operands, computed);
        match kind {
            ElementKind::Complex if op.is_comparison() => self.convert(result, ElementKind::Bool),
            _ if op.is_comparison() => result,
            _ => self.convert(result, kind),
        }
    }

    /// Reduces the `width` columns of each row to one.
    pub fn reduce(&mut self, op: ReduceOp, x: ValueId, width: Width) -> ValueId {
        self.require_width(x, width);
        let kind = self.values[x.0].kind;
        let computed = kind.computed_as();
        let terms = self.convert(x, computed);
        let mut total = self.push(Def::Compute(Opcode::Reduce(op), vec![terms]), computed, width, true);
        if computed != kind && op == ReduceOp::Max {
            // The maximum of no elements is the least value of the narrow kind.
            let least = self.constant(kind, &identity(op, kind));
            let least = self.convert(least, computed);
            total = self.map(Map::Max, &[total, least]);
        }
        self.convert(total, kind)
    }

    /// Takes `len` columns from `start` on. `x` must have a fixed width.
    pub fn slice(&mut self, x: ValueId, start: usize, len: usize) -> ValueId {
        let Value { kind, width, splat, .. } = self.values[x.0];
        if splat {
            return x;
        }
        assert!(matches!(width, Width::Fixed(cols) if start <= cols && len <= cols - start));
        let id = self.push(Def::Slice(x, start), kind, Width::Fixed(len), false);
        self.splat_if_one_column(id)
    }

    /// Concatenates values along the columns. Each is given with its width.
    pub fn concat(&mut self, parts: &[(ValueId, usize)]) -> ValueId {
        parts.iter().for_each(|&(id, cols)| self.require_width(id, Width::Fixed(cols)));
        let total = parts.iter().try_fold(0usize, |sum, &(_, cols)| sum.checked_add(cols));
        let width = Width::Fixed(total.expect("the width overflows"));
        let kind = self.common_kind(parts.iter().map(|&(id, _)| id));
        let parts = parts.iter().map(|&(id, cols)| (self.convert(id, kind), cols)).collect();
        let id = self.push(Def::Concat(parts), kind, width, false);
        self.splat_if_one_column(id)
    }

    /// Makes `x` the next output, converted to `kind`.
    pub fn output(&mut self, x: ValueId, kind: ElementKind, width: Width) {
        self.require_width(x, width);
        let value = self.convert(x, kind);
        self.outputs.push(Output { value, operand: Operand { kind, width, time: 0 } });
    }

    /// Compiles the region.
    pub fn finish(mut self) -> Region {
        self.fuse_arithmetic();
        super::compile::compile(&self)
    }

    /// Compiles a region whose dynamic widths usually have these values. If its rows are then narrow, calls with many
    /// rows get a faster form, which has the same bits.
    pub fn finish_for(self, dynamic_widths: &[usize]) -> Region {
        let by_columns = ByColumns::new(&self, dynamic_widths).map(Box::new);
        Region { by_columns, ..self.finish() }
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

/// The instruction for an operation on elements of this kind.
pub(super) fn opcode_of(op: Map, kind: ElementKind) -> Opcode {
    if kind == ElementKind::F32 && sweep::has_sweep(op) { Opcode::Map(op) } else { Opcode::Loop(map_loop(op, kind)) }
}
