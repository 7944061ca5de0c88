//! The matrix product, for operands of any rank.

use super::Var;
use super::arithmetic::unify_shapes;
use crate::error::ensure;
use crate::ir::Dim;
use crate::ir::ops::{MatMul, OpDef};

impl Var<'_> {
    /// The matrix product, with the rules of NumPy's `matmul`.
    ///
    /// The last two axes are matrices, and any before them broadcast. A vector is a row on the left
    /// and a column on the right, and its added axis is dropped from the result.
    #[track_caller]
    pub fn matmul(self, other: Self) -> Self {
        self.compose("matmul", &[other], |left| {
            let right = other.ty();
            ensure!(left.rank() > 0 && right.rank() > 0, Type, "cannot multiply a scalar; use `*`");
            let (rows, depth) = left.shape().split_at(left.rank() - 1);
            let (batch, matrix) = right.shape().split_at(right.rank().saturating_sub(2));
            let cols = &matrix[1..];

            // The op's own rule comes first, so that its error shows the operands as written.
            let agreed = if depth[0].may_equal(&matrix[0]) { &matrix[0] } else { &depth[0] };
            let as_matrix = right.with_shape([matrix[0].clone(), Dim::product(cols)]);
            MatMul::PLAIN.infer(&[&left.with_shape([&Dim::ONE, agreed]), &as_matrix])?;
            let a = self.conform_axis(left.rank() - 1, agreed, "matmul");

            if batch.is_empty() {
                let a = a.reshaped(&[Dim::product(rows), agreed.clone()]);
                let product = a.apply_with(MatMul::PLAIN, other.reshaped(as_matrix.shape()));
                return Ok(product.reshaped(&[rows, cols].concat()));
            }
            let (own_batch, row) = rows.split_at(rows.len().saturating_sub(1));
            let batch = unify_shapes(own_batch, batch)?;
            let anchor = if a.ty().mentions_active() { a } else { other };
            let a = a.stretch(&[&batch[..], &[Dim::product(row), agreed.clone()]].concat(), anchor, "matmul");
            let b = other.stretch(&[&batch, matrix].concat(), anchor, "matmul");
            Ok(a.apply_with(MatMul::PLAIN, b).reshaped(&[&batch, row, cols].concat()))
        })
    }
}
