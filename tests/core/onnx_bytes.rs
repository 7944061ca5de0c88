//! Writing small ONNX models byte by byte.

use rillgraph::formats::Model;
use rillgraph::formats::onnx::Import;
use rillgraph::{DType, Tensor};

use crate::mutations::edit::varint;

pub(crate) type Bytes = Vec<u8>;

pub(crate) fn number(tag: u64, value: i64) -> Bytes {
    [varint(tag << 3), varint(value as u64)].concat()
}

pub(crate) fn field(tag: u64, bytes: impl AsRef<[u8]>) -> Bytes {
    [&varint(tag << 3 | 2), &varint(bytes.as_ref().len() as u64), bytes.as_ref()].concat()
}

pub(crate) fn names(tag: u64, list: &str) -> Bytes {
    list.split_whitespace().flat_map(|name| field(tag, name.trim_matches('_'))).collect()
}

/// From `outputs = domain.Op inputs`, where `_` is an input that is left out.
pub(crate) fn node_body(text: &str, attributes: &[Bytes]) -> Bytes {
    let (outputs, (op, inputs)) =
        text.split_once(" = ").map(|(left, right)| (left, right.split_once(' ').unwrap())).unwrap();
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    [names(1, inputs), names(2, outputs), field(4, op), field(7, domain), attributes.concat()].concat()
}

pub(crate) fn node(text: &str, attributes: &[Bytes]) -> Bytes {
    field(1, node_body(text, attributes))
}

pub(crate) fn int(name: &str, value: i64) -> Bytes {
    field(5, [field(1, name), number(3, value), number(20, 2)].concat())
}

/// An attribute that is a graph with one output.
pub(crate) fn branch(name: &str, output: &str, parts: &[Bytes]) -> Bytes {
    let graph = [parts.concat(), field(12, field(1, output))].concat();
    field(5, [field(1, name), field(6, graph), number(20, 5)].concat())
}

pub(crate) fn head(name: &str, tensor: &Tensor) -> Bytes {
    let dims = tensor.shape().iter().flat_map(|&size| number(1, size as i64)).collect();
    let code = match tensor.dtype() {
        DType::U8 => 2,
        dtype if dtype.is_float() => 1,
        _ => 7,
    };
    [dims, number(2, code), field(8, name)].concat()
}

pub(crate) fn stored(name: &str, tensor: Tensor) -> Bytes {
    field(5, [head(name, &tensor), field(9, tensor.as_bytes())].concat())
}

/// `dtype` is 1 for f32, 6 for i32 and 7 for i64.
pub(crate) fn input(name: &str, dtype: i64, shape: &str) -> Bytes {
    let dims =
        shape.split_whitespace().flat_map(|size| field(1, size.parse().map_or(field(2, size), |size| number(1, size))));
    field(
        11,
        [field(1, name), field(2, field(1, [number(1, dtype), field(2, Vec::from_iter(dims))].concat()))].concat(),
    )
}

/// With the output `y`.
pub(crate) fn model(parts: &[Bytes]) -> Bytes {
    [number(1, 9), field(8, number(2, 18)), field(7, [parts.concat(), field(12, field(1, "y"))].concat())].concat()
}

pub(crate) fn import(bytes: &[u8]) -> Model {
    Import::new().from_bytes(bytes).unwrap()
}
