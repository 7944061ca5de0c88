//! Matmul against a plain f64 loop, on every instruction set of this machine.

mod guard_page;

use std::ops::Range;

use rillgraph_kernels::matmul::typed::{Matrix, Typed};
use rillgraph_kernels::matmul::{
    Epilogue, Operand, PrefetchQueue, RightOperand, Scratch, Sink, matmul, pack, pack_rows, packed_width, unpack,
};
use rillgraph_kernels::region::{self, Builder, Width};
use rillgraph_kernels::{ElementKind, Isa, RowIndices, View};

/// An epilogue that copies each block to `out`.
struct CopyOut<'a> {
    isa: Isa,
    copy: &'a region::Region,
    out: View<'a>,
    registers: &'a mut region::Scratch,
}

impl Epilogue for CopyOut<'_> {
    fn prefetch(&self, rows: Range<usize>, cols: Range<usize>, prefetch_queue: &mut PrefetchQueue) {
        prefetch_queue.push(self.out.rows(rows).cols(cols));
    }

    fn apply(&mut self, rows: Range<usize>, cols: Range<usize>, sums: View<'_>) {
        let target = self.out.rows(rows).cols(cols);
        let [height, width] = target.shape();
        self.copy.run(self.isa, height, &[width], |at| [sums, target][at], self.registers);
    }
}

fn random(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

fn transposed(data: &[f32], rows: usize, cols: usize) -> Vec<f32> {
    (0..rows * cols).map(|at| data[at % rows * cols + at / rows]).collect()
}

/// Computes one matmul with each layout of the operands, with and without an epilogue. All results
/// must have the same bits.
fn check(isa: Isa, m: usize, k: usize, n: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    let (a, b) = (random(&mut rng, m * k), random(&mut rng, k * n));
    let (at, bt) = (transposed(&a, m, k), transposed(&b, k, n));
    let lefts = [(View::new(&a, [m, k]), false), (View::new(&at, [k, m]), true)];
    let rights = [(View::new(&b, [k, n]), false), (View::new(&bt, [n, k]), true)];
    let [lefts, rights] = [lefts, rights].map(|pair| pair.map(|(view, t)| Operand::new(view, t)));
    let mut packed = vec![f32::NAN; k * packed_width(n)];
    pack(isa, rights[1], &mut packed);

    let mut copy = Builder::default();
    let block = copy.input(ElementKind::F32, Width::Dynamic(0));
    copy.output(block, ElementKind::F32, Width::Dynamic(0));
    let copy = copy.finish();

    let mut scratch = Scratch::default();
    let mut registers = region::Scratch::default();
    let mut results = Vec::new();
    for left in lefts {
        for right in [
            RightOperand::Unpacked(rights[0]),
            RightOperand::Unpacked(rights[1]),
            RightOperand::Packed(&packed, [k, n]),
            RightOperand::PackedCold(&packed, [k, n]),
        ] {
            let (mut direct, mut via_epilogue) = (vec![f32::NAN; m * n], vec![f32::NAN; m * n]);
            matmul(isa, left, right, Sink::Overwrite(View::new_mut(&mut direct, [m, n])), &mut scratch);
            let out = View::new_mut(&mut via_epilogue, [m, n]);
            matmul(
                isa,
                left,
                right,
                Sink::Epilogue(&mut CopyOut { isa, copy: &copy, out, registers: &mut registers }),
                &mut scratch,
            );
            results.extend([direct, via_epilogue]);
        }
    }
    let case = format!("{} {m}x{k}x{n}", isa.name());
    assert!(results.iter().all(|result| result == &results[0]), "{case}");
    for (at, &got) in results[0].iter().enumerate() {
        let terms = (0..k).map(|p| f64::from(a[at / n * k + p]) * f64::from(b[p * n + at % n]));
        assert!((f64::from(got) - terms.sum::<f64>()).abs() < 2e-5, "{case} at {at}");
    }
}

#[test]
fn every_tile_shape() {
    for isa in Isa::available() {
        for m in 0..=13 {
            for n in [0, 1, 3, 8, 16, 17, 33, 48, 63, 64, 65] {
                check(isa, m, [0, 1, 5, 18][(m + n) % 4], n);
            }
        }
    }
}

#[test]
fn several_blocks_along_each_axis() {
    for isa in Isa::available() {
        for [m, k, n] in [[55, 530, 70], [7, 400, 515], [3, 9, 2100], [1100, 515, 5], [5, 1100, 32]] {
            check(isa, m, k, n);
        }
    }
}

#[test]
fn indexed_rows_are_read_and_written_in_place() {
    let (a, b) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [1.0, 10.0]);
    for isa in Isa::available() {
        let mut c = [0.0; 4];
        let left = Operand::new(View::new(&a, [3, 2]).index_rows(RowIndices::new(&[2, 0])), false);
        let right = RightOperand::Unpacked(Operand::new(View::new(&b, [2, 1]), false));
        let out = View::new_mut(&mut c, [4, 1]).index_rows(RowIndices::new(&[1, 3]));
        matmul(isa, left, right, Sink::Overwrite(out), &mut Scratch::default());
        assert_eq!(c, [0.0, 65.0, 0.0, 21.0]);
    }
}

#[test]
fn packing_in_pieces_can_be_undone() {
    for isa in Isa::available() {
        for shape @ [depth, cols] in [[0, 3], [1, 1], [7, 17], [40, 64], [19, 150]] {
            let b = random(&mut fastrand::Rng::with_seed(2), depth * cols);
            let mut packed = vec![f32::NAN; depth * packed_width(cols)];
            for rows in [depth / 3..depth, 0..depth / 3] {
                let piece = Operand::new(View::new(&b, shape).rows(rows.clone()), false);
                pack_rows(isa, piece, rows, depth, &mut packed);
            }
            for (is_transposed, expected) in [(false, b.clone()), (true, transposed(&b, depth, cols))] {
                let mut out = vec![f32::NAN; b.len()];
                unpack(isa, &packed, shape, is_transposed, &mut out);
                assert_eq!(out, expected);
            }
        }
    }
}

#[test]
fn other_kinds_with_any_strides() {
    fn check<T: bytemuck::Pod + From<i8> + PartialEq>(isa: Isa, kind: ElementKind, sizes @ [m, k, n]: [usize; 3]) {
        let mut rng = fastrand::Rng::with_seed(3);
        let [a, b] = [m * k, k * n].map(|len| Vec::from_iter((0..len).map(|_| rng.i8(-1..=1))));
        let [a_typed, b_typed] = [&a, &b].map(|small| Vec::from_iter(small.iter().map(|&x| T::from(x))));
        for (a_strides, b_strides) in [([k, 1], [n, 1]), ([1, m], [1, k])] {
            let left = Matrix { bytes: bytemuck::cast_slice(&a_typed), strides: a_strides };
            let right = Matrix { bytes: bytemuck::cast_slice(&b_typed), strides: b_strides };
            let mut out = vec![T::from(99); m * n];
            let product = Typed { kind, a: left, b: right, sizes };
            product.multiply(isa, bytemuck::cast_slice_mut(&mut out), &mut Scratch::default());
            for (at, &got) in out.iter().enumerate() {
                let term =
                    |p| a[at / n * a_strides[0] + p * a_strides[1]] * b[p * b_strides[0] + at % n * b_strides[1]];
                assert!(got == T::from((0..k).map(term).sum()), "{kind:?} {sizes:?}");
            }
        }
    }
    for isa in Isa::available() {
        for sizes in [[1, 1, 1], [3, 0, 2], [5, 7, 3], [13, 300, 33], [2, 9, 300], [70, 4, 1]] {
            check::<f64>(isa, ElementKind::F64, sizes);
            check::<i32>(isa, ElementKind::I32, sizes);
            check::<i64>(isa, ElementKind::I64, sizes);
        }
    }
}
