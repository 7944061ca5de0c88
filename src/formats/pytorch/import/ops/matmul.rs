//! Matmuls and other contractions.

use super::Node;
use crate::erased::IteratorExt;
use crate::error::{Result, ensure};
use crate::formats::build::complex::conjugate;
use crate::formats::build::einsum::einsum;
use crate::formats::build::grouped::{chosen_matmul, grouped_matmul};
use crate::formats::build::{axes_of, exact_shape, layout, shape, shape_from};
use crate::ir::{Dim, Op, Var};

table! { n;
    "matmul linalg_matmul mm bmm mv dot" "other mat2 vec tensor" => matmul(n)?;
    "outer ger" "vec2" => n.y()?.unsqueeze(1) * n.value("vec2")?;
    "inner" "other" => inner(n.y()?, second(n)?)?;
    "linalg_vecdot vdot" "x y other dim" => (conjugate(n.y()?) * second(n)?).sum_axis(n.int("dim").unwrap_or(-1) as isize);
    "tensordot" "other dims_self dims_other" => contract([n.y()?, second(n)?], [&n.ints("dims_self"), &n.ints("dims_other")])?;
    "linear" "weight bias" => linear(n)?;
    "bilinear" "input1 input2 weight bias" => bilinear(n)?;
    "_trilinear" "i1 i2 i3 expand1 expand2 expand3 sumdim unroll_dim" => trilinear(n)?;
    "addmm" "mat1 mat2 beta alpha" => added(n, Var::addmm, ["mat1", "mat2"])?;
    "addmv" "mat vec beta alpha" => added(n, Var::addmv, ["mat", "vec"])?;
    "addr" "vec1 vec2 beta alpha" => added(n, Var::addr, ["vec1", "vec2"])?;
    "addbmm" "batch1 batch2 beta alpha" => added(n, Var::addbmm, ["batch1", "batch2"])?;
    "baddbmm" "batch1 batch2 beta alpha" => added(n, Var::baddbmm, ["batch1", "batch2"])?;
    "einsum" "equation tensors path" => einsum(n.text("equation"), &n.tensors("tensors"))?;
    "_grouped_mm transformers.grouped_mm_fallback.default" "mat2 weight offs out_dtype" => grouped(n)?;
}

/// The second argument, in the dtype that the result is computed in.
fn second<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    n.converted(n.call.arguments.get(1).map(|it| &it.1), "other", n.dtype()?.widened())
}

/// If the matrices of one side are looked up in a small table, as a mixture of experts may look up its weights, this
/// groups the items by their matrix and never builds the lookup.
fn matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [a, b] = [n.y()?, second(n)?];
    let is_batched = a.ty().rank() == 3 && b.ty().rank() == 3 && a.dim(0) == b.dim(0);
    match (looked_up(a).filter(|_| is_batched), looked_up(b).filter(|_| is_batched)) {
        (None, Some([table, choices])) => chosen_matmul(n.known(), a, table, choices),
        (Some([table, choices]), None) => Ok(chosen_matmul(n.known(), b.t(), table.t(), choices)?.t()),
        _ => Ok(a.matmul(b)),
    }
}

/// The table and the indices, if `matrices` are a lookup among a fixed number that is small enough for a matmul each.
fn looked_up(matrices: Var<'_>) -> Option<[Var<'_>; 2]> {
    const MOST_MATRICES: usize = 1024;

    match matrices.producer()? {
        (Op::Cast(_), source) => looked_up(source[0]).map(|[table, choices]| [table.cast(matrices.dtype()), choices]),
        (Op::Gather(_), operands) if operands[0].ty().rank() == 3 && operands[1].ty().rank() == 1 => {
            let count = operands[0].dim(0).fixed()?;
            (1..=MOST_MATRICES).contains(&count).then(|| [operands[0], operands[1]])
        }
        _ => None,
    }
}

fn grouped<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [rows, matrices] = [n.y()?, second(n)?];
    match (rows.ty().rank(), matrices.ty().rank()) {
        (3, 3) => Ok(rows.matmul(matrices)),
        ranks => {
            ensure!(ranks == (2, 3), Unsupported, "only groups of rows are supported, each with its own matrix");
            grouped_matmul(n.known(), rows, matrices, n.tensor("offs")?)
        }
    }
}

fn inner<'g>(a: Var<'g>, b: Var<'g>) -> Result<Var<'g>> {
    if a.ty().rank() == 0 || b.ty().rank() == 0 { Ok(a * b) } else { contract([a, b], [&[-1], &[-1]]) }
}

/// Sums the products over pairs of axes, in one matmul. The result has the other axes of both operands.
fn contract<'g>(operands: [Var<'g>; 2], summed: [&[i64]; 2]) -> Result<Var<'g>> {
    ensure!(summed[0].len() == summed[1].len(), Type, "needs as many axes of one operand as of the other");
    // The operand with its summed axes last, and the sizes of its other axes and of the summed ones.
    let arranged = |side: usize| -> Result<_> {
        let x = operands[side];
        let summed = axes_of(x.ty().rank(), summed[side])?;
        let kept: Vec<_> = (0..x.ty().rank()).filter(|axis| !summed.contains(axis)).collect_dyn();
        let sizes = |axes: &[usize]| axes.iter().map(|&axis| x.dim(axis as isize)).collect_dyn::<Vec<_>>();
        Ok((x.permuted([&kept[..], &summed].concat()), sizes(&kept), sizes(&summed)))
    };
    let (a, rows, left_depth) = arranged(0)?;
    let (b, cols, right_depth) = arranged(1)?;
    let depth = crate::ir::unify_shapes(&left_depth, &right_depth)?;
    let matrix = |x: Var<'g>, kept: &[Dim]| {
        x.stretch(&[kept, &depth].concat(), x, "tensordot").reshaped(&[Dim::product(kept), Dim::product(&depth)])
    };
    Ok(matrix(a, &rows).matmul(matrix(b, &cols).t()).reshaped(&[rows, cols].concat()))
}

fn with_bias<'g>(n: &Node<'_, '_, 'g>, y: Var<'g>) -> Result<Var<'g>> {
    Ok(if n.has("bias") { y + n.value("bias")? } else { y })
}

fn linear<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let weight = n.value("weight")?;
    with_bias(n, n.y()?.matmul(if weight.ty().rank() == 1 { weight } else { weight.t() }))
}

fn bilinear<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let weight = n.value("weight")?;
    exact_shape::<3>(weight).and(shape_from(n.x()?, 1))?;
    with_bias(n, (contract([n.y()?, weight], [&[-1], &[1]])? * n.value("input2")?.unsqueeze(-2)).sum_axis(-1))
}

/// An `einsum` of three operands, each of which lists the axes that it lacks.
fn trilinear<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let rank = shape(layout::unsqueeze(n.x()?, &n.ints("expand1"))?).len();
    let letters = |lacking: &str| -> Result<String> {
        let lacking = axes_of(rank, &n.ints(lacking))?;
        Ok((0..rank).zip('a'..='z').filter(|(axis, _)| !lacking.contains(axis)).map(|(_, letter)| letter).collect())
    };
    let equation =
        format!("{},{},{}->{}", letters("expand1")?, letters("expand2")?, letters("expand3")?, letters("sumdim")?);
    einsum(&equation, &[n.y()?, n.value("i2")?, n.value("i3")?])
}

fn added<'g>(
    n: &Node<'_, '_, 'g>,
    op: fn(Var<'g>, Var<'g>, Var<'g>, f64, f64) -> Var<'g>,
    [a, b]: [&str; 2],
) -> Result<Var<'g>> {
    Ok(op(n.y()?, n.value(a)?, n.value(b)?, n.real("beta").unwrap_or(1.0), n.real("alpha").unwrap_or(1.0)))
}
