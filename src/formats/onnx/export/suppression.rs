//! The ONNX form of non-maximum suppression.

use super::graph::{Builder, int, text};
use crate::ir::{Dim, Type};
use crate::tensor::DType;

impl Builder<'_> {
    /// `NonMaxSuppression` lists the image, the class and the index of each chosen box. This spreads the indices over the
    /// rows of a result of type `ty`.
    pub(super) fn suppression(&mut self, [boxes, scores, candidates, threshold]: [&str; 4], ty: &Type) -> String {
        let (classes, count) = (self.shape(&ty.shape()[1..2]), self.shape(&ty.shape()[2..]));
        let excluded = self.number(DType::F32, f64::NEG_INFINITY);
        let scores = self.add("Where", &[candidates, scores, &excluded]);
        let threshold = self.cast(threshold, DType::F64, DType::F32);
        let chosen = self.add("NonMaxSuppression", &[boxes, &scores, &count, &threshold, &excluded]);
        let [images, own_classes, indices] = [0.0, 1.0, 2.0].map(|column| {
            let column = self.number(DType::I64, column);
            self.add_with("Gather", &[&chosen, &column], vec![int("axis", 1)])
        });
        let rows = self.add("Mul", &[&images, &classes]);
        let rows = self.add("Add", &[&rows, &own_classes]);

        // The boxes of a row are consecutive in the list, so each is as far from the row's first there as in the row.
        let [zero, one, greatest, missing] = [0.0, 1.0, f64::INFINITY, -1.0].map(|it| self.number(DType::I64, it));
        let total = self.add("Size", &[&rows]);
        let positions = self.add("Range", &[&zero, &total, &one]);
        let firsts = self.expand(&greatest, &ty.with_shape([Dim::product(&ty.shape()[..2])]));
        let firsts = self.add_with("ScatterElements", &[&firsts, &rows, &positions], vec![text("reduction", "min")]);
        let firsts = self.add("Gather", &[&firsts, &rows]);
        let columns = self.add("Sub", &[&positions, &firsts]);
        let starts = self.add("Mul", &[&rows, &count]);
        let targets = self.add("Add", &[&starts, &columns]);
        let flat = self.expand(&missing, &ty.with_shape([ty.count()]));
        let flat = self.add("ScatterElements", &[&flat, &targets, &indices]);
        self.reshape(&flat, ty.shape())
    }
}
