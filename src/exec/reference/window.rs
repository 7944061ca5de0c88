//! Convolution and pooling, one term at a time.

use ndarray::{Dimension, indices};

use super::array::{Array, add, from_elements, zeros};
use crate::ir::Type;
use crate::ir::ops::{ArgMax, Binary, Conv, Reduction, WindowAxis, WindowPool};
use crate::tensor::Scalar;

/// Each tap of a window at one position that is not over padding, with the element under it.
fn taps(window_axes: &[WindowAxis], position: &[usize], sizes: &[usize]) -> Vec<(Vec<usize>, Vec<usize>)> {
    let all = indices(window_axes.iter().map(|window_axis| window_axis.size).collect::<Vec<_>>()).into_iter();
    let element = |tap: &[usize]| -> Option<Vec<usize>> {
        (0..window_axes.len()).map(|axis| window_axes[axis].element(position[axis], tap[axis], sizes[axis])).collect()
    };
    all.filter_map(|tap| Some((tap.slice().to_vec(), element(tap.slice())?))).collect()
}

pub(super) fn conv(conv: &Conv, operands: &[&Array], shape: &[usize], ty: &Type) -> Array {
    let mut result = zeros(shape, ty);
    let [input, weight, output] = conv.factors(&[operands[0].shape(), operands[1].shape()], shape);
    for at in indices(output) {
        let group = at[1] / (output[1] / conv.groups);
        for (tap, element) in taps(&conv.window_axes, &at.slice()[2..], &input[2..]) {
            for channel in 0..weight[1] {
                let input = [&[at[0], group * weight[1] + channel], &element[..]].concat();
                let mut index_in = vec![input, [&[at[1], channel], &tap[..]].concat(), at.slice().to_vec()];
                let own = index_in.remove(conv.gives as usize);
                let term = Binary::Mul.apply(operands[0][&index_in[0][..]], operands[1][&index_in[1][..]]);
                result[&own[..]] = add(result[&own[..]], term);
            }
        }
    }
    result
}

/// The elements of `x` that one element of its pooling takes.
fn taken(pool: &WindowPool, x: &Array, at: &[usize]) -> Vec<Vec<usize>> {
    let spatial = pool.axis..pool.axis + pool.window_axes.len();
    let taps = taps(&pool.window_axes, &at[spatial.clone()], &x.shape()[spatial.clone()]).into_iter();
    let all: Vec<_> = taps.map(|(_, element)| [&at[..spatial.start], &element, &at[spatial.end..]].concat()).collect();
    match pool.reduction {
        Reduction::Sum => all,
        Reduction::Max => {
            ArgMax::of(all.iter().map(|at| x[&at[..]])).map(|first| all[first].clone()).into_iter().collect()
        }
    }
}

pub(super) fn pool(pool: &WindowPool, operands: &[&Array], shape: &[usize]) -> Array {
    let values = operands[operands.len() - 1];
    let nothing = if operands.len() == 1 { pool.reduction } else { Reduction::Sum }.identity(crate::DType::F64);
    let element = |at: &[usize]| -> Scalar {
        taken(pool, operands[0], at).iter().map(|at| values[&at[..]]).reduce(add).unwrap_or(nothing)
    };
    from_elements(shape, indices(shape).into_iter().map(|at| element(at.slice())))
}

pub(super) fn unpool(pool: &WindowPool, x: &Array, pooled: &Array, ty: &Type) -> Array {
    let mut sums = zeros(x.shape(), ty);
    for (at, &term) in pooled.indexed_iter() {
        taken(pool, x, at.slice()).iter().for_each(|at| sums[&at[..]] = add(sums[&at[..]], term));
    }
    sums
}
