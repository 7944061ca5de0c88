//! Ops that make values from attributes, shapes and chance.

use std::f64::consts::TAU;

use super::super::{proto, tensor};
use super::{Item, Node};
use crate::erased::IteratorExt;
use crate::error::{Result, error};
use crate::formats::build::index::{self, Combine};
use crate::formats::build::{self, iota, item, shape, size};
use crate::ir::ops::Fill;
use crate::ir::{Dim, Type, Var};
use crate::tensor::{DType, Tensor};

table! { n;
    Constant "value value_float value_floats value_int value_ints sparse_value" => match n.sparse_tensor("sparse_value") {
        Some(sparse) => densified(n, sparse)?,
        None => n.importer.constant(n, &constant(n)?),
    };
    ConstantOfShape "value" => filled(n)?;
    Shape "start end" => shape_of(n)?;
    Size "" => size(n.g(), &n.x(0)?.ty().count());
    Range "stash_type" => build::range(n.known(), n.first()?);
    EyeLike "dtype k" => eye(n)?;
    OneHot "axis" => one_hot(n)?;
    HannWindow "periodic output_datatype" => cosine_window(n, [0.5, 0.5, 0.0])?;
    HammingWindow "periodic output_datatype alpha beta" => hamming_window(n)?;
    BlackmanWindow "periodic output_datatype" => cosine_window(n, [0.42, 0.5, 0.08])?;

    RandomUniform "shape dtype seed low high" => uniform(n, given_type(n)?);
    RandomUniformLike "dtype seed low high" => uniform(n, type_like(n)?);
    RandomNormal "shape dtype seed mean scale" => normal(n, given_type(n)?);
    RandomNormalLike "dtype seed mean scale" => normal(n, type_like(n)?);
    Bernoulli "dtype seed" => { let x = n.x(0)?; seeded(n, n.float("seed"), || x.bernoulli()).cast(type_like(n)?.dtype()) };
    Multinomial "dtype sample_size seed" => multinomial(n)?;
    Dropout "ratio seed" => dropout(n)?;

    // An optional is its element, or is absent.
    Optional "type" => n.item(0);
    OptionalHasElement "" => n.g().fill("bool[]", f64::from(!matches!(n.item(0), Item::Absent)));
    OptionalGetElement "" => element_of(n.item(0))?;
}

fn constant(n: &Node<'_, '_, '_>) -> Result<Tensor> {
    let scalar = n.float("value_float").map(|x| Tensor::scalar(x as f32)).or(n.int("value_int").map(Tensor::scalar));
    let floats = n.floats("value_floats").map(|list| Tensor::new([list.len()], list));
    let list = floats.or(n.ints("value_ints").map(|list| Tensor::new([list.len()], list))).transpose()?;
    n.required("value", n.tensor("value")?.or(scalar).or(list))
}

fn densified<'g>(n: &Node<'_, '_, 'g>, sparse: &proto::SparseTensor) -> Result<Var<'g>> {
    let part = |name: &str, stored: &Option<proto::Tensor>| {
        let stored = stored.as_ref().ok_or_else(|| error!(Format, "the sparse tensor has no {name}"))?;
        Ok::<_, crate::Error>(n.g().constant(&tensor::read(stored, n.importer.store)?))
    };
    let (values, indices) = (part("values", &sparse.values)?, part("indices", &sparse.indices)?);
    let zeros = values.new_zeros(sparse.dims.iter().map(|&size| Dim::integer(size)));
    if indices.ty().rank() == 1 {
        let flat = zeros.reshaped(&[zeros.ty().count()]);
        return Ok(index::scatter(flat, &[indices], values, Combine::Replace)?.reshaped(&shape(zeros)));
    }
    index::scatter(zeros, &index::listed_coordinates(indices, 0)?, values, Combine::Replace)
}

fn element_of(optional: Item<'_>) -> Result<Item<'_>> {
    if matches!(optional, Item::Absent) { Err(error!(Format, "the optional is empty")) } else { Ok(optional) }
}

fn filled<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let value = n.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0f32));
    let element = value.scalars().next().ok_or_else(|| error!(Format, "the value is empty"))?;
    Ok(n.g().source(Fill { ty: Type::new(value.dtype(), n.sizes(0)?), value: element }))
}

fn shape_of<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    n.known().add_lengths(n.x(0)?);
    let shape = shape(n.x(0)?);
    let rank = shape.len() as i64;
    let [start, end] = [("start", 0), ("end", rank)].map(|(name, default)| {
        let bound = n.int(name).unwrap_or(default);
        if bound < 0 { bound.saturating_add(rank) } else { bound }.clamp(0, rank) as usize
    });
    let shape = &shape[start..end.max(start)];
    Ok(match shape.iter().map(Dim::number).collect_dyn::<Option<Vec<_>>>() {
        Some(numbers) => g.constant(&Tensor::new([numbers.len()], numbers)?),
        None => g.stack(0, shape.iter().map(|dim| size(g, dim)).collect_dyn::<Vec<_>>()),
    })
}

fn eye<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [rows, cols] = build::exact_shape(n.x(0)?)?;
    let offsets = iota(n.g(), &cols) - iota(n.g(), &rows).unsqueeze(1);
    Ok(offsets.equal(size(n.g(), &Dim::integer(n.int("k").unwrap_or(0)))).cast(type_like(n)?.dtype()))
}

/// An index out of range is all "off".
fn one_hot<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let g = n.g();
    let [indices, depth, values] = n.first()?;
    let depth = n.known().shape(item(depth.cast(DType::I64))).remove(0);
    let rank = indices.ty().rank() + 1;
    let axis = build::axis_of(rank, n.int("axis").unwrap_or(-1))?;
    let indices = indices.cast(DType::I64);
    let indices = indices.less(0.0).select(indices + size(g, &depth), indices).unsqueeze(axis as isize);
    let [off, on] = values.split(0).map(item);
    Ok(indices.equal(build::along(iota(g, &depth), axis, rank)).select(on, off))
}

fn cosine_window<'g>(n: &Node<'_, '_, 'g>, [a, b, c]: [f64; 3]) -> Result<Var<'g>> {
    let len = n.size(0)?;
    let period = size(n.g(), &len).cast(DType::F64) - f64::from(!n.flag("periodic", true));
    let phase = iota(n.g(), &len).cast(DType::F64) * TAU / period;
    Ok((a - b * phase.cos() + c * (phase * 2.0).cos()).cast(n.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

fn hamming_window<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let [alpha, beta] = if n.opset() < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    cosine_window(n, [n.float("alpha").unwrap_or(alpha), n.float("beta").unwrap_or(beta), 0.0])
}

/// Draws classes for each row of logits, by finding where uniform numbers fall among the cumulative probabilities.
fn multinomial<'g>(n: &Node<'_, '_, 'g>) -> Result<Var<'g>> {
    let logits = build::wide(n.x(0)?);
    let [batch, classes] = build::exact_shape(logits)?;
    let ty = Type::new(logits.dtype(), [batch, build::count(n.int("sample_size").unwrap_or(1))?.into(), Dim::ONE]);
    let bounds = logits.softmax(1).cumsum(1).unsqueeze(1);
    // Dividing by the total makes the last bounds exactly 1, which no draw reaches.
    let bounds = bounds / build::layout::narrow(bounds, 2, &(classes - 1), &Dim::ONE);
    let is_passed = bounds.less_equal(seeded(n, n.float("seed"), || n.g().uniform(ty)));
    Ok(is_passed.cast(n.dtype("dtype")?.unwrap_or(DType::I32)).sum_axes(vec![2], false))
}

fn given_type(n: &Node<'_, '_, '_>) -> Result<Type> {
    Ok(Type::new(
        n.dtype("dtype")?.unwrap_or(DType::F32),
        n.required("shape", n.ints("shape"))?.iter().map(|&size| Dim::integer(size)),
    ))
}

fn type_like(n: &Node<'_, '_, '_>) -> Result<Type> {
    let ty = n.x(0)?.ty();
    Ok(ty.with_dtype(n.dtype("dtype")?.unwrap_or(ty.dtype())))
}

fn seeded<'g>(n: &Node<'_, '_, 'g>, seed: Option<f64>, draw: impl FnOnce() -> Var<'g>) -> Var<'g> {
    n.g().with_seed(seed.unwrap_or(0.0).to_bits(), draw)
}

fn uniform<'g>(n: &Node<'_, '_, 'g>, ty: Type) -> Var<'g> {
    let low = n.float("low").unwrap_or(0.0);
    let high = n.float("high").unwrap_or(1.0);
    seeded(n, n.float("seed"), || n.g().uniform(ty)) * (high - low) + low
}

fn normal<'g>(n: &Node<'_, '_, 'g>, ty: Type) -> Var<'g> {
    seeded(n, n.float("seed"), || n.g().normal(ty)) * n.float("scale").unwrap_or(1.0) + n.float("mean").unwrap_or(0.0)
}

fn dropout<'g>(n: &Node<'_, '_, 'g>) -> Result<[Var<'g>; 2]> {
    let g = n.g();
    let x = n.x(0)?;
    if n.opset() < 12 {
        // These opsets have no training mode, and ONNX Runtime gives a mask of zeros.
        return Ok([x, g.fill(x.ty().with_dtype(if n.opset() < 10 { x.dtype() } else { DType::Bool }), 0.0)]);
    }
    let is_off = |mode: &Var<'g>| n.known().constant(*mode).is_some_and(|mode| !mode.scalars().any(|x| x.is_true()));
    let Some(trains) = n.optional(2).filter(|mode| !is_off(mode)) else {
        return Ok([x, g.fill(x.ty().with_dtype(DType::Bool), 1.0)]);
    };
    let rate =
        item(trains).select(n.optional(1).map_or_else(|| g.fill([], 0.5), |rate| item(rate).cast(DType::F32)), 0.0);
    let draws = seeded(n, n.int("seed").map(|seed| seed as f64), || g.uniform(x.ty().with_dtype(DType::F32)));
    let keeps = draws.greater_equal(rate);
    Ok([keeps.select(x * (1.0 / (1.0 - rate)).cast(x.dtype()), 0.0), keeps])
}
