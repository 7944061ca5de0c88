//! Distances and similarities between vectors.

use super::Node;
use crate::error::{Result, ensure};
use crate::formats::build::reduce::ReductionAxes;
use crate::formats::build::{exact_shape, index, layout, shape_from};
use crate::ir::{Dim, Var};
use crate::tensor::DType;

table! { n;
    "cosine_similarity" "x1 x2 dim eps" => cosine_similarity(n)?;
    "pairwise_distance" "x1 x2 p eps keepdim" => pairwise_distance(n, n.y()?, n.value("x2")?)?;
    "dist" "other p" => ReductionAxes::new(n.y()? - n.value("other")?, None, false)?.norm(n.y()? - n.value("other")?, order(n));
    "cdist _cdist_forward" "x1 x2 p compute_mode" => between_rows(n, n.y()?, n.value("x2")?)?;
    "pdist _pdist_forward" "p" => within_rows(n)?;
}

/// The `p` of the norm.
fn order(n: &Node<'_, '_, '_>) -> f64 {
    n.real("p").unwrap_or(2.0)
}

fn norm_of_last_axis<'g>(n: &Node<'_, '_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    Ok(ReductionAxes::new(x, Some(&[-1]), n.flag("keepdim", false))?.norm(x, order(n)))
}

pub(super) fn pairwise_distance<'g>(n: &Node<'_, '_, 'g>, a: Var<'g>, b: Var<'g>) -> Result<Var<'g>> {
    norm_of_last_axis(n, a - b + n.real("eps").unwrap_or(1e-6))
}

/// The distance from each row of `a` to each row of `b`.
///
/// Euclidean distances between many rows come from a matmul, which needs no difference for each pair, but cancels
/// digits. So it is in f64, unless PyTorch would use a matmul in every run too.
fn between_rows<'g>(n: &Node<'_, '_, 'g>, a: Var<'g>, b: Var<'g>) -> Result<Var<'g>> {
    const FEW_ROWS: usize = 25;
    const ALWAYS_MATMUL: i64 = 1;
    const NEVER_MATMUL: i64 = 2;

    shape_from(a, 2).and(shape_from(b, 2))?;
    ensure!(order(n) >= 0.0, Type, "a distance cannot have the order {}", order(n));
    let mode = if n.is("pdist") { None } else { n.int("compute_mode") };
    let has_many = [a, b].map(|x| x.dim(-2).fixed().map(|rows| rows > FEW_ROWS));
    if order(n) != 2.0 || mode == Some(NEVER_MATMUL) || (has_many == [Some(false); 2] && mode != Some(ALWAYS_MATMUL)) {
        return norm_of_last_axis(n, a.unsqueeze(-2) - b.unsqueeze(-3));
    }
    let is_matmul_in_pytorch = !n.is("pdist") && (mode == Some(ALWAYS_MATMUL) || has_many.contains(&Some(true)));
    let [a, b] = [a, b].map(|x| if is_matmul_in_pytorch { x } else { x.cast(DType::F64) });
    let squares = (a * a).sum_keepdims(-1) + (b * b).sum_keepdims(-1).t() - a.matmul(b.t()) * 2.0;
    Ok(squares.masked_root(squares.less_equal(0.0), Var::sqrt))
}

/// The distance from each row to each later one.
fn within_rows<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let x = n.y()?;
    let [rows, _] = exact_shape(x)?;
    let is_later = x.indices_along(0).unsqueeze(1).less(x.indices_along(0));
    let pairs = (rows.clone() * &rows - &rows).quotient(2);
    let positions = index::true_positions(is_later).conform_axis(0, &pairs, "pdist");
    Ok(between_rows(n, x, x)?.reshaped(&[Dim::product(&[rows.clone(), rows])]).gather(positions))
}

fn cosine_similarity<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let a = n.y()?;
    let b = n.value("x2")?;
    let axis = n.int("dim").unwrap_or(1) as isize;
    let least = n.real("eps").unwrap_or(1e-8).powi(2);
    let unit = |x: Var<'g>| x / (x * x).sum_keepdims(axis).maximum(least).sqrt();
    Ok((unit(layout::expand(a, b.ty().shape())?) * unit(layout::expand(b, a.ty().shape())?)).sum_axis(axis))
}
