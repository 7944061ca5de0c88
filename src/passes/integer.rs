//! Finding the matmuls and convolutions of quantised values, and taking their zero points and scales out.
//!
//! An importer writes a quantised value as `(cast(bytes) - zero) · scale`, which has gradients and can be exported. The
//! product of two is rewritten here with `∘` for the matmul or convolution, and `1` for ones of the right shape:
//!
//! ```text
//! (a - za)·sa ∘ (b - zb)·sb   becomes   (a∘b - za·(1∘b) - zb·(a∘1 - za·depth)) · sa·sb
//! ```
//!
//! Each `∘` is then of widened bytes, which [`narrow`](super::narrow) gives to the integer kernel. The sums are exact, so
//! only the scaling rounds differently.

use super::narrow::{MAX_BYTE_DEPTH, MAX_STEPS, before_cast, has_cast_from};
use super::rewrite::{one, rewrite};
use crate::erased::IteratorExt;
use crate::error::Result;
use crate::ir::ops::{Binary, Broadcast, Conv, Factor, Fill, MatMul};
use crate::ir::{Block, Dim, Op, Type, Var};
use crate::tensor::{DType, Scalar};

/// The greatest depth at which f32 holds every sum of the products of centred bytes.
const MAX_EXACT_F32_DEPTH: usize = (1 << 24) / (255 * 255);

/// Whether [`find_integer_matmuls`] may have anything to do.
pub(super) fn has_byte_casts(block: &Block) -> bool {
    has_cast_from(block, &[DType::U8, DType::I8])
}

pub(super) fn find_integer_matmuls(block: &Block) -> Result<Block> {
    rewrite(block, |site| {
        let (Op::MatMul(_) | Op::Conv(Conv { gives: Factor::Output, .. }), &[a, b]) = (site.op, site.operands) else {
            return None;
        };
        let dtype = Some(a.dtype()).filter(|dtype| matches!(dtype, DType::F32 | DType::F64))?;
        site.op.def().requirements(&[&a.ty(), &b.ty()]).is_empty().then_some(())?;
        let (a, b) = (Quantized::of(a, MAX_STEPS)?, Quantized::of(b, MAX_STEPS)?);
        let product = match site.op {
            Op::MatMul(matmul) => integer_matmul(*matmul, a, b, dtype),
            Op::Conv(conv) => integer_conv(conv, a, b, dtype),
            _ => None,
        };
        product.or_else(|| exactly_in_f32(site.op, a, b).filter(|_| dtype == DType::F64)).map(one)
    })
}

/// A zero point or a scale: one number, or a vector along an axis.
#[derive(Clone, Copy)]
struct Coefficient<'g> {
    values: Var<'g>,
    axis: Option<usize>,
}

impl<'g> Coefficient<'g> {
    /// Recognises one in the operand of an elementwise op.
    fn of(operand: Var<'g>) -> Option<Self> {
        let small = match operand.producer() {
            Some((Op::Broadcast(_), source)) => source[0],
            Some((Op::Fill(Fill { ty, value }), _)) => {
                operand.beside(Fill { ty: Type::scalar(ty.dtype()), value }, &[])
            }
            _ => operand,
        };
        let shape = small.ty().fixed_shape()?;
        match Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] != 1))[..] {
            [] => Some(Self { values: small.reshaped(&[]), axis: None }),
            [axis] => Some(Self {
                values: small.reshaped(&[shape[axis].into()]),
                axis: Some(axis + operand.ty().rank() - shape.len()),
            }),
            _ => None,
        }
    }

    /// Its values in `dtype`, shaped to broadcast along `axis` of a value of this rank.
    fn along(self, axis: usize, rank: usize, dtype: DType) -> Var<'g> {
        let values = self.values.cast(dtype);
        if self.axis.is_none() {
            return values;
        }
        values.reshaped(&[vec![values.dim(0)], vec![Dim::ONE; rank - axis - 1]].concat())
    }

    /// Whether it is known to be this number throughout.
    fn is_all(self, number: i128) -> bool {
        let mut values = self.values;
        while let Some((Op::Reshape(_), source)) = values.producer() {
            values = source[0];
        }
        match values.producer() {
            Some((Op::Constant(constant), _)) => constant.0.scalars().all(|value| value == Scalar::Int(number)),
            Some((Op::Fill(fill), _)) => fill.value == Scalar::Int(number),
            _ => false,
        }
    }
}

/// `(bytes - zero) · scale`.
#[derive(Clone, Copy)]
struct Quantized<'g> {
    bytes: Var<'g>,
    zero: Option<Coefficient<'g>>,
    scale: Option<Coefficient<'g>>,
}

impl<'g> Quantized<'g> {
    fn of(x: Var<'g>, max_steps: usize) -> Option<Self> {
        let (op, operands) = x.producer()?;
        let inner = || Self::of(*operands.first()?, max_steps.checked_sub(1)?);
        match op {
            Op::Binary(Binary::Mul) => {
                Some(Self { scale: Some(Coefficient::of(operands[1])?), ..inner().filter(|it| it.scale.is_none())? })
            }
            Op::Binary(Binary::Sub) => {
                let plain = inner().filter(|it| it.zero.is_none() && it.scale.is_none())?;
                let zero = Coefficient::of(operands[1])?;
                let values = before_cast(zero.values, plain.bytes.dtype(), MAX_STEPS)?;
                Some(Self { zero: Some(Coefficient { values, ..zero }), ..plain })
            }
            Op::Cast(_) if matches!(operands[0].dtype(), DType::U8 | DType::I8) => {
                Some(Self { bytes: operands[0], zero: None, scale: None })
            }
            Op::Cast(_) if matches!(operands[0].dtype(), DType::F32 | DType::F64) => {
                inner().filter(|it| it.scale.is_none())
            }
            Op::Transpose(ref transpose) => {
                let inner = inner()?;
                let moved = |it: Coefficient<'g>| {
                    let axis = it.axis.and_then(|axis| transpose.order.iter().position(|&source| source == axis));
                    Coefficient { axis, ..it }
                };
                Some(Self {
                    bytes: inner.bytes.apply(op.clone()),
                    zero: inner.zero.map(moved),
                    scale: inner.scale.map(moved),
                })
            }
            Op::Reshape(_) | Op::Conform(_) | Op::Slice(_) | Op::Broadcast(_) => {
                let inner = inner().filter(|it| it.varies_only_along(None))?;
                Some(Self { bytes: x.beside(op, &[inner.bytes]), ..inner })
            }
            _ => {
                let bytes = [DType::U8, DType::I8].into_iter().find_map(|dtype| before_cast(x, dtype, max_steps));
                Some(Self { bytes: bytes.filter(|_| !operands.is_empty())?, zero: None, scale: None })
            }
        }
    }

    /// Whether its zero point and scale are each one number, or a vector along this axis.
    fn varies_only_along(self, axis: Option<usize>) -> bool {
        [self.zero, self.scale].iter().flatten().all(|it| it.axis.is_none() || it.axis == axis)
    }

    /// The bytes in the signedness of `dtype`, and their zero point as `i32` along an axis of the result, unless it is
    /// known to be zero.
    fn as_bytes_of(self, dtype: DType, axis: usize, rank: usize) -> (Var<'g>, Option<Var<'g>>) {
        let zero = self.zero.map(|zero| zero.along(axis, rank, DType::I32));
        if self.bytes.dtype() == dtype {
            return (self.bytes, zero.filter(|_| self.zero.is_some_and(|zero| !zero.is_all(0))));
        }
        let shift = if dtype == DType::U8 { 128 } else { -128 };
        let zero = zero.unwrap_or_else(|| self.bytes.guard().fill(Type::scalar(DType::I32), 0.0)) + shift as f64;
        let is_zero = self.zero.is_some_and(|zero| zero.is_all(-shift));
        ((self.bytes.cast(DType::I32) + shift as f64).cast(dtype), (!is_zero).then_some(zero))
    }
}

/// The matmul or convolution of bytes, as `i32`.
fn raw_product<'g>(op: impl Into<Op>, a: Var<'g>, b: Var<'g>) -> Var<'g> {
    a.cast(DType::F64).apply_with(op, b.cast(DType::F64)).cast(DType::I32)
}

fn ones<'g>(like: Var<'g>, shape: &[Dim]) -> Var<'g> {
    like.guard().fill(like.ty().with_shape(shape), 1.0)
}

/// The parts of the formula at the top of this file. Axis 1 of the result runs over the columns of `b`.
struct Terms<'a, 'g> {
    product: Var<'g>,
    zeros: [Option<Var<'g>>; 2],
    /// `1∘b` and `a∘1`.
    column_sums: &'a dyn Fn() -> Var<'g>,
    row_sums: &'a dyn Fn() -> Var<'g>,
    depth: usize,
}

impl<'g> Terms<'_, 'g> {
    fn combine(self, a: Quantized<'g>, b: Quantized<'g>, dtype: DType) -> Var<'g> {
        let Self { product: mut sums, zeros: [a_zero, b_zero], depth, .. } = self;
        if let Some(a_zero) = a_zero {
            sums = sums - a_zero * (self.column_sums)();
        }
        if let Some(b_zero) = b_zero {
            let row_sums = (self.row_sums)();
            sums = sums - b_zero * a_zero.map_or(row_sums, |a_zero| row_sums - a_zero * depth as f64);
        }
        let rank = sums.ty().rank();
        let scales = [(a.scale, 0), (b.scale, 1)].map(|(scale, axis)| Some(scale?.along(axis, rank, dtype)));
        let scale = scales.into_iter().flatten().reduce(|a, b| a * b);
        scale.map_or(sums.cast(dtype), |scale| sums.cast(dtype) * scale)
    }
}

/// Centred bytes differ by up to twice as much as plain ones.
fn fits_i32(depth: &usize) -> bool {
    (1..=MAX_BYTE_DEPTH / 2).contains(depth)
}

fn integer_matmul<'g>(matmul: MatMul, a: Quantized<'g>, b: Quantized<'g>, dtype: DType) -> Option<Var<'g>> {
    let [depth_axis, column_axis] = matmul.right_axes();
    let shape = b.bytes.ty().fixed_shape().filter(|shape| shape.len() == 2 && shape[column_axis] > 1)?;
    let depth = Some(shape[depth_axis]).filter(fits_i32)?;
    (!matmul.transpose_left && a.varies_only_along(Some(0)) && b.varies_only_along(Some(column_axis))).then_some(())?;
    let ((left, a_zero), (right, b_zero)) = (a.as_bytes_of(DType::U8, 0, 2), b.as_bytes_of(DType::I8, 1, 2));
    let terms = Terms {
        product: raw_product(matmul, left, right),
        zeros: [a_zero, b_zero],
        column_sums: &|| raw_product(matmul, ones(left, &[Dim::ONE, depth.into()]), right),
        row_sums: &|| left.cast(DType::I32).sum_axes(vec![1], true),
        depth,
    };
    Some(terms.combine(a, b, dtype))
}

fn integer_conv<'g>(conv: &Conv, x: Quantized<'g>, w: Quantized<'g>, dtype: DType) -> Option<Var<'g>> {
    let shape = w.bytes.ty().fixed_shape()?;
    let depth = Some(shape[1..].iter().product()).filter(fits_i32)?;
    (conv.groups == 1 && x.varies_only_along(None) && w.varies_only_along(Some(0))).then_some(())?;
    let rank = shape.len();
    let ((mut images, x_zero), (weight, w_zero)) =
        (x.as_bytes_of(DType::U8, 0, rank), w.as_bytes_of(DType::I8, 1, rank));

    // The padding stands for zero, so its bytes are the zero point.
    let mut window_axes = conv.window_axes.clone();
    for (axis, window_axis) in (2..).zip(&mut window_axes) {
        let Some(zero) = x_zero.filter(|_| window_axis.padding != [0, 0]) else { continue };
        let [before, after] = std::mem::take(&mut window_axis.padding).map(|size| {
            let shape = images.ty().with_dim(axis, size).shape().to_vec();
            (size > 0).then(|| images.beside(Broadcast { shape }, &[zero.cast(DType::U8)]))
        });
        images =
            images.guard().concat(axis as isize, Vec::from_iter([before, Some(images), after].into_iter().flatten()));
    }
    let product = |images: Var<'g>, weight| {
        let spatial = images.ty().shape()[2..].to_vec();
        raw_product(Conv::new(Factor::Output, window_axes.clone(), 1, spatial), images, weight)
    };
    let window = [1, shape[1]].into_iter().chain(window_axes.iter().map(|axis| axis.extent()));
    let window: Vec<Dim> = window.map(Dim::from).collect_dyn();
    let terms = Terms {
        product: product(images, weight),
        zeros: [x_zero, w_zero],
        column_sums: &|| product(ones(images, &window), weight),
        row_sums: &|| product(images, ones(weight, weight.ty().with_dim(0, 1).shape())),
        depth,
    };
    Some(terms.combine(x, w, dtype))
}

/// Grouped convolutions and stacks of matmuls have no integer kernel, but shallow ones are exact in f32.
fn exactly_in_f32<'g>(op: &Op, a: Quantized<'g>, b: Quantized<'g>) -> Option<Var<'g>> {
    let depth = match op {
        Op::MatMul(matmul) => matmul.shapes(&a.bytes.ty(), &b.bytes.ty())[0][1].clone(),
        // Without groups, Winograd's method might round.
        Op::Conv(conv) if conv.groups > 1 => Dim::product(&b.bytes.ty().shape()[1..]),
        _ => return None,
    };
    (depth.fixed()? <= MAX_EXACT_F32_DEPTH && a.scale.is_none() && b.scale.is_none()).then_some(())?;
    let [a, b] = [a, b].map(|Quantized { bytes, zero, .. }| {
        let zero = zero.map(|zero| zero.along(zero.axis.unwrap_or(0), bytes.ty().rank(), DType::F32));
        zero.map_or(bytes.cast(DType::F32), |zero| bytes.cast(DType::F32) - zero)
    });
    Some(a.apply_with(op.clone(), b).cast(DType::F64))
}
