//! Finding the structure of a causal mask.
//!
//! Such a mask varies from query to query only through one comparison, `key < limit[query]`. However it is then
//! combined with padding masks and constants, it has just two different rows: the one that results if the comparison is
//! true, and the one if it is false. So it is computed for those two cases alone.

use crate::erased::IteratorExt;
use crate::ir::ops::{Broadcast, Compare, Fill, Iota};
use crate::ir::{Dim, Op, Type, Var, Vars};
use crate::tensor::{DType, Scalar};

/// The most nodes of a mask that are followed.
const MAX_NODES: usize = 100;

/// Each of some masks `[.., queries, keys]` as its two rows, followed by the limit of each query.
pub(super) fn split<'g>(masks: &[Var<'g>]) -> Option<Vars<'g>> {
    let mut splitter = Splitter { limits: None, budget: MAX_NODES };
    let rows: Vec<_> = masks.iter().map(|&mask| splitter.rows(mask)).collect_dyn::<Option<_>>()?;
    let limits = splitter.limits.filter(|limits| limits.dim(0) == masks[0].dim(-2))?;
    Some(rows.into_iter().map(|rows| limits.guard().concat(-2, rows)).chain([limits]).collect_dyn())
}

struct Splitter<'g> {
    /// Those of the comparison, once it has been met.
    limits: Option<Var<'g>>,
    budget: usize,
}

/// The type of one row of a value whose last two axes are the queries and the keys.
fn one_row(ty: &Type) -> Type {
    ty.with_dim(ty.rank() - 2, 1)
}

impl<'g> Splitter<'g> {
    /// The row of `x` for the keys below a query's limit, and that for the others.
    fn rows(&mut self, x: Var<'g>) -> Option<[Var<'g>; 2]> {
        let ty = x.ty();
        if ty.rank() < 2 || ty.shape()[ty.rank() - 2].is_one() {
            return Some([x; 2]);
        }
        self.budget = self.budget.checked_sub(1)?;
        let row = one_row(&ty);
        let (op, operands) = x.producer()?;
        // Whether an operand has the same queries and keys, or is the same for all of either.
        let lines_up = |may_stretch: bool| {
            let own = operands[0].ty();
            let pairs = own.shape().iter().rev().zip(ty.shape().iter().rev()).take(2);
            (may_stretch || own.rank() >= 2)
                && pairs.into_iter().all(|(own, size)| own == size || (may_stretch && own.is_one()))
        };
        match op {
            Op::Fill(fill) => Some([x.beside(Fill { ty: row, ..fill }, &[]); 2]),
            Op::Broadcast(_) if lines_up(true) => {
                Some(self.rows(operands[0])?.map(|own| own.apply(Broadcast { shape: row.shape().to_vec() })))
            }
            Op::Reshape(_) | Op::Conform(_) if lines_up(false) => {
                Some(self.rows(operands[0])?.map(|own| own.reshaped(row.shape())))
            }
            // Cutting off later keys leaves the others their positions.
            Op::Slice(ref slice) if slice.axis + 1 == ty.rank() && slice.bounds[0].fixed() == Some(0) => {
                Some(self.rows(operands[0])?.map(|own| own.apply(op.clone())))
            }
            Op::Compare(compare @ (Compare::Less | Compare::LessEqual))
                if operands.iter().any(|&side| is_key_position(side)) =>
            {
                let early = self.comparison(compare, [operands[0], operands[1]])?;
                Some([early, !early].map(|truth| x.beside(Fill { ty: row.clone(), value: Scalar::from(truth) }, &[])))
            }
            _ if op.is_elementwise() => {
                let rows: Vec<_> = operands.iter().map(|&operand| self.rows(operand)).collect_dyn::<Option<_>>()?;
                Some([0, 1].map(|case| {
                    x.guard().emit(op.clone(), &rows.iter().map(|rows| rows[case]).collect_dyn::<Vars<'g>>())[0]
                }))
            }
            _ => None,
        }
    }

    /// Notes the limits of a comparison of the keys' positions with a number for each query. Returns its result for the
    /// keys below those limits.
    fn comparison(&mut self, compare: Compare, [a, b]: [Var<'g>; 2]) -> Option<bool> {
        let is_key_first = is_key_position(a);
        let (Op::Broadcast(_), bounds) = if is_key_first { b } else { a }.producer()? else { return None };
        let (own, queries) = (bounds[0].ty(), a.dim(-2));
        (own.rank() >= 2 && own.count() == queries && own.shape()[own.rank() - 2] == queries).then_some(())?;
        let bounds = bounds[0].reshaped(&[queries]).cast(DType::I64);
        // `key <= bound` and `bound < key` both change after the bound, and the other two at it.
        let is_after = is_key_first == (compare == Compare::LessEqual);
        let limits = if is_after { bounds.minimum(a.size_of_axis(a.ty().rank() - 1)) + 1.0 } else { bounds };
        self.limits.get_or_insert(limits).is(limits).then_some(is_key_first)
    }
}

/// Whether each element is the index of its place on the last axis.
fn is_key_position(mut x: Var<'_>) -> bool {
    let keys: Dim = x.dim(-1);
    while matches!(x.dtype(), DType::I32 | DType::I64) && x.ty().shape().last() == Some(&keys) {
        match x.producer() {
            Some((Op::Iota(Iota { restarts: false, .. }), _)) => return true,
            Some((Op::Constant(constant), _)) => {
                return x.ty().count() == keys
                    && constant.0.scalars().zip(0usize..).all(|(x, index)| x == Scalar::from(index));
            }
            Some((Op::Broadcast(_) | Op::Reshape(_) | Op::Cast(_), source)) => x = source[0],
            _ => break,
        }
    }
    false
}
