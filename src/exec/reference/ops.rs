//! What each op without a body computes, before rounding.

use std::ops::Range;

use ndarray::{ArrayView1, ArrayViewD, Axis, Dimension};
use rillgraph_kernels::Isa;

use super::array::{Array, add, filled, from_elements, map, to_array, zeros, zip_map};
use super::env::Env;
use super::{ctc, custom, fourier, suppression, take, window};
use crate::error::Result;
use crate::ir::ops::{
    ArgMax, ArgSort, Binary, Dequantize, MatMul, Orthonormalize, Pooling, RightLayout, Transpose, checked_index,
};
use crate::ir::{Dim, Op, Type};
use crate::tensor::{Scalar, Tensor};

fn rows(x: &Array, range: Range<usize>) -> ArrayViewD<'_, Scalar> {
    x.slice_axis(Axis(0), range.into())
}

fn sequences(env: &Env<'_>, level: &Dim) -> Vec<Range<usize>> {
    env.offsets(level).windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// Applies `op` to operands `x` of types `types`. Its first result has type `ty`.
pub(super) fn apply(env: &Env<'_>, op: &Op, x: &[&Array], types: &[&Type], ty: &Type) -> Result<Vec<Array>> {
    let shape = env.shape(ty);
    let count = shape.iter().product();
    let result = match op {
        Op::Constant(constant) => to_array(&constant.0),
        Op::Omitted(omitted) => return Err(omitted.failure()),
        Op::Fill(fill) => filled(&shape, fill.value),
        Op::Size(size) => filled(&shape, env.size(&size.dim).into()),
        Op::Lengths(op) => from_elements(&shape, sequences(env, &op.level).iter().map(|range| range.len().into())),
        Op::Iota(op) if op.restarts => {
            from_elements(&shape, sequences(env, &op.size).iter().flat_map(|range| 0..range.len()).map(Scalar::from))
        }
        Op::Iota(_) => from_elements(&shape, (0..count).map(Scalar::from)),
        Op::Training(_) => filled(&shape, true.into()),
        Op::Random(random) => {
            let each = count / x[0].len().max(1);
            from_elements(&shape, x[0].iter().flat_map(|key| (0..each).map(|at| random.draw(key.integer() as u64, at))))
        }

        Op::Unary(unary) => map(x[0], &|x| unary.apply(x)),
        Op::Binary(binary) => zip_map(x[0], x[1], &|a, b| binary.apply(a, b)),
        Op::Compare(compare) => zip_map(x[0], x[1], &|a, b| compare.apply(a, b)),
        Op::Select(_) => {
            let choices = x[0].iter().zip(x[1].iter().zip(x[2]));
            from_elements(&shape, choices.map(|(condition, (&a, &b))| if condition.is_true() { a } else { b }))
        }
        Op::Cast(_) | Op::StopGradient(_) | Op::Conform(_) | Op::Barrier(_) => x[0].clone(),
        Op::BitCast(op) => {
            let stored = Tensor::from_scalars(types[0].dtype(), &shape, &mut x[0].iter().copied())?;
            to_array(&Tensor::from_bytes(op.0, &shape[..], stored.as_bytes())?)
        }

        Op::Reshape(_) => from_elements(&shape, x[0].iter().copied()),
        Op::Broadcast(_) => zip_map(&zeros(&shape, ty), x[0], &|_, x| x),
        Op::SumTo(_) => {
            let mut sums = zeros(&shape, ty);
            for (index, &term) in x[0].indexed_iter() {
                let own = &index.slice()[index.ndim() - shape.len()..];
                let at: Vec<_> = own.iter().zip(&shape).map(|(&i, &size)| if size == 1 { 0 } else { i }).collect();
                sums[&at[..]] = add(sums[&at[..]], term);
            }
            sums
        }
        Op::Transpose(transpose) => x[0].clone().permuted_axes(&transpose.order[..]),
        Op::Slice(slice) => {
            let [start, end] = slice.bounds.each_ref().map(|bound| env.size(bound));
            x[0].slice_axis(Axis(slice.axis), (start..end).into()).to_owned()
        }
        Op::Concat(concat) => {
            let parts: Vec<_> = x.iter().map(|part| part.view()).collect();
            ndarray::concatenate(Axis(concat.axis), &parts).expect("the types make the shapes agree")
        }

        Op::Gather(_) => {
            let chosen = indices(x[1], x[0].shape()[0])?;
            from_elements(&shape, chosen.into_iter().flat_map(|row| rows(x[0], row..row + 1).into_iter().copied()))
        }
        Op::ScatterAdd(_) => {
            let mut sums = zeros(&shape, ty);
            let mut terms = x[0].iter();
            for row in indices(x[1], shape[0])? {
                let mut row = sums.index_axis_mut(Axis(0), row);
                row.iter_mut().zip(&mut terms).for_each(|(sum, &term)| *sum = add(*sum, term));
            }
            sums
        }
        Op::Scatter(_) => {
            let mut table = x[0].clone();
            for (&index, row) in x[1].iter().zip(x[2].outer_iter()) {
                checked_index(index, shape[0])
                    .into_iter()
                    .for_each(|at| table.index_axis_mut(Axis(0), at).assign(&row));
            }
            table
        }
        Op::Take(own) => take::take(env, *own, &op.def().sequence_levels(types), x[0], x[1], ty)?,
        Op::Spread(own) => take::spread(env, own.adjoint(), &op.def().sequence_levels(types), x[0], x[1], ty)?,
        Op::ArgSort(_) => {
            let orders =
                x[0].lanes(Axis(shape.len() - 1)).into_iter().flat_map(|lane| ArgSort::of(lane.len(), &|at| lane[at]));
            from_elements(&shape, orders.map(Scalar::from))
        }
        Op::TopK(op) => {
            let count = env.size(&op.count);
            let first = |lane: ArrayView1<'_, Scalar>| {
                // Reversing both the elements and their order keeps ties as they were.
                let place = |at: usize| if op.is_descending { lane.len() - 1 - at } else { at };
                let order = ArgSort::of(lane.len(), &|at| lane[place(at)]);
                Vec::from_iter((0..count).map(|at| Scalar::from(place(order[place(at)]))))
            };
            from_elements(&shape, x[0].lanes(Axis(shape.len() - 1)).into_iter().flat_map(first))
        }
        Op::Suppression(_) => suppression::run(x, &shape),
        Op::OneHot(op) => {
            let classes = env.size(&op.classes);
            let row = |index| (0..classes).map(move |class| Scalar::from(class == index));
            from_elements(&shape, indices(x[0], classes)?.into_iter().flat_map(row))
        }

        Op::Reduce(reduce) if x[0].is_empty() => filled(&shape, reduce.reduction.identity(ty.dtype())),
        Op::Reduce(reduce) => {
            let start = reduce.reduction.identity(ty.dtype());
            let combiner = reduce.reduction.combiner();
            let fold = |x: Array, &axis: &usize| {
                lanes(&x, axis, &with_unit_axis(&x, axis), &|lane| {
                    lane.iter().fold(start, |a, &b| combiner.apply(a, b))
                })
            };
            from_elements(&shape, reduce.axes.iter().rev().fold(x[0].clone(), fold).iter().copied())
        }
        Op::ArgMax(op) => lanes(x[0], op.axis, &shape, &|lane| ArgMax::of(lane.iter().copied()).unwrap_or(0).into()),
        Op::Cumulative(op) => {
            let mut totals = x[0].clone();
            for mut lane in totals.lanes_mut(Axis(op.axis)) {
                if op.reverse {
                    lane.invert_axis(Axis(0));
                }
                for at in 1..lane.len() {
                    lane[at] = op.combiner().apply(lane[at - 1], lane[at]);
                }
            }
            totals
        }
        Op::Softmax(op) => {
            let top = reals(x[0], op.axis, &|lane| lane.iter().fold(f64::NEG_INFINITY, |a, &b| a.max(b)));
            let shifted = combine(x[0], &top, &|x, top| x - top);
            let total = reals(&shifted, op.axis, &|lane| lane.iter().map(|x| x.exp()).sum());
            combine(&shifted, &total, &|x, total| if op.log { x - total.ln() } else { x.exp() / total })
        }
        Op::Normalize(op) => {
            let mean = |terms: &[f64], f: fn(f64) -> f64| terms.iter().map(|&x| f(x)).sum::<f64>() / terms.len() as f64;
            let centred = combine(x[0], &reals(x[0], op.axis, &|lane| mean(lane, |x| x)), &|x, mean| x - mean);
            let scale = reals(&centred, op.axis, &|lane| 1.0 / (mean(lane, |x| x * x) + op.epsilon.real()).sqrt());
            return Ok(vec![combine(&centred, &scale, &|x, scale| x * scale), scale]);
        }
        Op::Orthonormalize(_) => {
            let mut matrix: Vec<_> = x[0].iter().map(|x| x.real()).collect();
            Orthonormalize::apply(&mut matrix, shape[1]);
            from_elements(&shape, matrix.into_iter().map(Scalar::Real))
        }
        Op::Fourier(op) => fourier::run(*op, x[0]),
        Op::MatMul(layout) => matmul(*layout, x[0], x[1], &shape, ty),
        Op::Dequantize(op) => dequantize(op, x[0]),
        Op::Conv(conv) => window::conv(conv, x, &shape, ty),
        Op::WindowPool(pool) => window::pool(pool, x, &shape),
        Op::Unpool(unpool) => window::unpool(&unpool.0, x[0], x[1], ty),

        Op::SegmentReduce(op) => {
            let pooled = sequences(env, &types[0].shape()[0]).into_iter().flat_map(|range| {
                let zero = Scalar::of(ty.dtype(), 0.0);
                lanes(&rows(x[0], range).to_owned(), 0, &shape[1..], &|lane| match op.0 {
                    Pooling::Sum => lane.iter().copied().fold(zero, add),
                    chosen => choose(chosen, lane).map_or(zero, |row| lane[row]),
                })
            });
            from_elements(&shape, pooled)
        }
        Op::SegmentMask(op) => {
            let mut mask = zeros(&shape, ty);
            for range in sequences(env, &types[0].shape()[0]) {
                let values = rows(x[0], range.clone());
                let mut marks = mask.slice_axis_mut(Axis(0), range.into());
                for (lane, mut marks) in values.lanes(Axis(0)).into_iter().zip(marks.lanes_mut(Axis(0))) {
                    choose(op.0, lane).into_iter().for_each(|row| marks[row] = true.into());
                }
            }
            mask
        }
        Op::SegmentExpand(op) => {
            let owners = sequences(env, &op.level).into_iter().enumerate().flat_map(|(i, range)| range.map(move |_| i));
            from_elements(&shape, owners.flat_map(|row| rows(x[0], row..row + 1).into_iter().copied()))
        }
        Op::Ctc(op) => ctc::run(env, *op, x, types, &shape)?,
        Op::Custom(op) => return custom::run(env, op, x, types),
        Op::Scan(_)
        | Op::Recompute(_)
        | Op::CustomGradient(_)
        | Op::While(_)
        | Op::Sizing(_)
        | Op::Collective(_)
        | Op::Attention(_)
        | Op::AttentionGrad(_)
        | Op::CacheAppend(_)
        | Op::CachedAttention(_)
        | Op::Fused(_)
        | Op::Pack(_)
        | Op::PackNarrow(_)
        | Op::DecodeRows(_)
        | Op::EncodeRows(_)
        | Op::Im2col(_)
        | Op::Col2im(_)
        | Op::Convolve(_)
        | Op::ConvolveTransposed(_)
        | Op::GatherAlong(_)
        | Op::Depthwise(_)
        | Op::NanCheck(_) => {
            unreachable!("{} is not interpreted here", op.name())
        }
    };
    Ok(vec![result])
}

fn indices(x: &Array, count: usize) -> Result<Vec<usize>> {
    x.iter().map(|&index| checked_index(index, count)).collect()
}

/// Maps each run of elements along `axis` to one element of an array of `shape`.
fn lanes(x: &Array, axis: usize, shape: &[usize], f: &dyn Fn(ArrayView1<'_, Scalar>) -> Scalar) -> Array {
    from_elements(shape, x.lanes(Axis(axis)).into_iter().map(f))
}

/// Like [`lanes`] for floats, keeping the axis with size 1.
fn reals(x: &Array, axis: usize, f: &dyn Fn(&[f64]) -> f64) -> Array {
    lanes(x, axis, &with_unit_axis(x, axis), &|lane| {
        Scalar::Real(f(&lane.iter().map(|x| x.real()).collect::<Vec<_>>()))
    })
}

/// The shape of `x` with size 1 along `axis`.
fn with_unit_axis(x: &Array, axis: usize) -> Vec<usize> {
    let mut shape = x.shape().to_vec();
    shape[axis] = 1;
    shape
}

/// Combines floats, broadcasting the second array.
fn combine(a: &Array, b: &Array, f: &dyn Fn(f64, f64) -> f64) -> Array {
    zip_map(a, b, &|a, b| Scalar::Real(f(a.real(), b.real())))
}

/// The row of a sequence's column that a pooling takes.
fn choose(pooling: Pooling, lane: ArrayView1<'_, Scalar>) -> Option<usize> {
    match pooling {
        Pooling::Max => ArgMax::of(lane.iter().copied()),
        Pooling::Last => lane.len().checked_sub(1),
        Pooling::First | Pooling::Sum => (!lane.is_empty()).then_some(0),
    }
}

fn dequantize(op: &Dequantize, words: &Array) -> Array {
    let portable = Isa::available().last().expect("every CPU has one");
    let decode = |row: ArrayView1<'_, Scalar>| {
        let words = Vec::from_iter(row.iter().map(|word| word.integer() as u32));
        let mut floats = vec![0.0; op.layout().shape[0]];
        op.encoding.decode(portable, &words, 1, &mut floats);
        floats.into_iter().map(|x| Scalar::Real(x.into()))
    };
    let stored = from_elements(&op.stored_shape(), words.lanes(Axis(1)).into_iter().flat_map(decode));
    stored.permuted_axes(&Transpose { order: op.order.clone() }.inverse().order[..])
}

fn matmul(layout: MatMul, a: &Array, b: &Array, shape: &[usize], ty: &Type) -> Array {
    let [row, col] = [shape.len() - 2, shape.len() - 1];
    // Both with the depth last, so that each element is the dot product of two lanes.
    let lanes_of = |x: &Array, swap: bool| -> Vec<Vec<Scalar>> {
        x.lanes(Axis(if swap { row } else { col })).into_iter().map(|lane| lane.to_vec()).collect()
    };
    let a = lanes_of(a, layout.transpose_left);
    let b = lanes_of(b, layout.right == RightLayout::Plain);
    let element = |at: usize| {
        let left = at / shape[col];
        let right = at / (shape[row] * shape[col]) * shape[col] + at % shape[col];
        let terms = a[left].iter().zip(&b[right]).map(|(&a, &b)| Binary::Mul.apply(a, b));
        terms.fold(Scalar::of(ty.dtype(), 0.0), add)
    };
    from_elements(shape, (0..shape.iter().product()).map(element))
}
