"""Models of one ONNX op each, on large tensors.

Only a sample of each result leaves a model, since fresh pages for a whole one would cost more than
most ops.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
Case = tuple[onnx.ModelProto, dict[str, Array]]
CASES: dict[str, Callable[[], Case]] = {}
RANDOM = np.random.default_rng(0)
VOCABULARY = 250_000


def floats(*shape: int, dtype: DTypeLike = np.float32) -> Array:
    return (RANDOM.random(shape, dtype=np.float32) - 0.5).astype(dtype, copy=False)


def ints(limit: int, *shape: int, dtype: DTypeLike = np.int64) -> Array:
    return RANDOM.integers(0, limit, shape).astype(dtype, copy=False)


def i64(*values: int) -> Array:
    return np.array(values, np.int64)


def declared(name: str, value: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


def untyped(*names: str) -> list[onnx.ValueInfoProto]:
    return [helper.make_empty_tensor_value_info(name) for name in names]


def sampled(name: str, sample: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Reshape", [name, "flat"], [f"{name}.flat"]),
        helper.make_node("Size", [name], [f"{name}.size"]),
        helper.make_node("Mod", ["spots", f"{name}.size"], [f"{name}.spots"]),
        helper.make_node("Gather", [f"{name}.flat", f"{name}.spots"], [sample]),
    ]


def model(
    nodes: Sequence[onnx.NodeProto],
    feeds: dict[str, Array],
    stored: dict[str, Array],
    outputs: Sequence[str] = ("y",),
    opset: int = 20,
) -> Case:
    inputs = [declared(*feed) for feed in feeds.items()]
    weights = [numpy_helper.from_array(value, name) for name, value in stored.items()]
    samples = [f"{name}.sample" for name in outputs]
    weights += [
        numpy_helper.from_array(i64(-1), "flat"),
        numpy_helper.from_array(ints(1 << 40, 1024), "spots"),
    ]
    nodes = [
        *nodes,
        *(node for pair in zip(outputs, samples, strict=True) for node in sampled(*pair)),
    ]
    graph = helper.make_graph(nodes, "case", inputs, untyped(*samples), weights)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10
    ), feeds


def op(
    kind: str,
    fed: Sequence[Array],
    stored: Sequence[Array | None] = (),
    results: int = 1,
    **attributes: Any,
) -> Case:
    """One node, whose first operands are fed and whose others are initializers."""
    feeds = {f"x{place}": value for place, value in enumerate(fed)}
    names = ["" if value is None else f"w{place}" for place, value in enumerate(stored)]
    weights = {name: value for name, value in zip(names, stored, strict=True) if value is not None}
    outputs = [f"y{place}" for place in range(results)]
    return model(
        [helper.make_node(kind, [*feeds, *names], outputs, **attributes)], feeds, weights, outputs
    )


def attention(tokens: int, mask: str, heads: int = 2, width: int = 64) -> Case:
    """Decomposed, with a causal mask that is added or selected."""
    node = helper.make_node
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["raw"]),
        node("Mul", ["raw", "scale"], ["scores"]),
        node("Range", ["zero", "tokens", "one"], ["keys"]),
        node("Unsqueeze", ["keys", "last"], ["queries"]),
        node("Greater", ["keys", "queries"], ["later"]),
    ]
    if mask == "added":
        nodes += [
            node("Where", ["later", "low", "none"], ["bias"]),
            node("Add", ["scores", "bias"], ["masked"]),
        ]
    else:
        nodes += [node("Where", ["later", "low", "scores"], ["masked"])]
    nodes += [
        node("Softmax", ["masked"], ["weights"], axis=-1),
        node("MatMul", ["weights", "v"], ["y"]),
    ]
    numbers = {"scale": width**-0.5, "low": -np.inf, "none": 0.0}
    stored = {name: np.array(value, np.float32) for name, value in numbers.items()}
    stored |= {"zero": np.array(0), "one": np.array(1), "tokens": np.array(tokens), "last": i64(1)}
    return model(nodes, {name: floats(1, heads, tokens, width) for name in "qkv"}, stored)


def loop(rounds: int, work: Sequence[onnx.NodeProto], table: Array, row: Array) -> Case:
    """Each round `i` makes `table_out` of `table_in`."""
    inputs = [
        declared("i", np.array(0)),
        declared("on", np.array(True)),
        declared("table_in", table),
    ]
    nodes = [helper.make_node("Identity", ["on"], ["still_on"]), *work]
    body = helper.make_graph(
        nodes, "body", inputs, [declared("still_on", np.array(True)), declared("table_out", table)]
    )
    node = helper.make_node("Loop", ["rounds", "", "table"], ["y"], body=body)
    return model(
        [node], {"table": table, "row": row}, {"rounds": np.array(rounds), "place": i64(1, 1)}
    )


def row_writes(rounds: int, width: int = 256) -> Case:
    work = [
        helper.make_node("Reshape", ["i", "place"], ["at"]),
        helper.make_node("ScatterND", ["table_in", "at", "row"], ["table_out"]),
    ]
    return loop(rounds, work, floats(rounds, width), floats(1, width))


def resize(mode: str, shape: Sequence[int], factor: float) -> Case:
    return op(
        "Resize", [floats(*shape)], [None, np.array([1, 1, factor, factor], np.float32)], mode=mode
    )


def conv(
    shape: Sequence[int], weight: Sequence[int], kind: str = "Conv", **attributes: Any
) -> Case:
    return op(kind, [floats(*shape)], [floats(*weight)], **attributes)


def quantised_product(rows: int) -> Case:
    weight = (ints(128, 768, 768) - 64).astype(np.int8)
    return op("MatMulInteger", [ints(128, rows, 768, dtype=np.uint8)], [weight])


def power_of_constant(exponent: float) -> Case:
    constant = helper.make_node("Constant", [], ["exponent"], value_float=float(exponent))
    return model([constant, helper.make_node("Pow", ["x", "exponent"], ["y"])], {"x": square()}, {})


def square(dtype: DTypeLike = np.float32) -> Array:
    return (
        floats(1024, 2048, dtype=dtype)
        if np.dtype(dtype).kind == "f"
        else ints(100, 1024, 2048, dtype=dtype) + 1
    )


def flags() -> Array:
    return floats(1024, 2048) > 0


def image() -> Array:
    return floats(1, 32, 256, 256)


CASES |= {
    "attention 4096, added mask": lambda: attention(4096, "added", heads=1),
    "attention 4096, selected mask": lambda: attention(4096, "selected", heads=1),
    "Loop, 1000 row writes": lambda: row_writes(1000),
    "Loop, 2000 row writes": lambda: row_writes(2000),
    "TopK 50 of 8x250k": lambda: op("TopK", [floats(8, VOCABULARY)], [i64(50)], results=2),
    "TopK 1 of 8x250k": lambda: op("TopK", [floats(8, VOCABULARY)], [i64(1)], results=2),
    "TopK 2 of 32kx64": lambda: op("TopK", [floats(32768, 64)], [i64(2)], results=2),
    "TopK all of 250k": lambda: op("TopK", [floats(1, VOCABULARY)], [i64(VOCABULARY)], results=2),
    "ArgMax 8x250k": lambda: op("ArgMax", [floats(8, VOCABULARY)], axis=-1),
    "ArgMax channels": lambda: op("ArgMax", [image()], axis=1),
    "Softmax 8x250k": lambda: op("Softmax", [floats(8, VOCABULARY)]),
    "LogSoftmax 8x250k": lambda: op("LogSoftmax", [floats(8, VOCABULARY)]),
    "Softmax channels": lambda: op("Softmax", [image()], axis=1),
    "Softmax 1Mx2": lambda: op("Softmax", [floats(1 << 20, 2)]),
    "CumSum last axis": lambda: op("CumSum", [square()], [np.array(1)]),
    "CumSum first axis": lambda: op("CumSum", [square()], [np.array(0)]),
    "CumSum i64": lambda: op("CumSum", [square(np.int64)], [np.array(1)]),
    "ReduceSum first axis": lambda: op("ReduceSum", [square()], [i64(0)]),
    "ReduceSum all": lambda: op("ReduceSum", [square()]),
    "ReduceSum 512kx4": lambda: op("ReduceSum", [floats(1 << 19, 4)], [i64(1)]),
    "ReduceMax first axis": lambda: op("ReduceMax", [square()], [i64(0)]),
    "ReduceMin last axis": lambda: op("ReduceMin", [square()], [i64(1)]),
    "ReduceMean middle axis": lambda: op("ReduceMean", [floats(16, 256, 512)], [i64(1)]),
    "ReduceProd": lambda: op("ReduceProd", [square() / 100 + 1], [i64(1)]),
    "Gather rows": lambda: op("Gather", [floats(8192, 256), ints(8192, 8192)]),
    "Gather last axis": lambda: op("Gather", [square(), ints(2048, 2048)], axis=1),
    "Gather scalars": lambda: op("Gather", [floats(1 << 16), ints(1 << 16, 1 << 20)]),
    "GatherElements": lambda: op("GatherElements", [square(), ints(2048, 1024, 1024)], axis=1),
    "GatherND": lambda: op("GatherND", [floats(128, 128, 64), ints(128, 32768, 2)]),
    "ScatterND rows": lambda: op(
        "ScatterND", [square(), RANDOM.permutation(1024)[:64, None], floats(64, 2048)]
    ),
    "ScatterElements add": lambda: op(
        "ScatterElements",
        [floats(4096, 128), ints(4096, 8192, 128), floats(8192, 128)],
        reduction="add",
    ),
    "OneHot": lambda: op(
        "OneHot", [ints(1000, 2048)], [np.array(1000), np.array([0, 1], np.float32)]
    ),
    "NonZero": lambda: op("NonZero", [floats(1024, 1024) > 0.4]),
    "Compress": lambda: op("Compress", [floats(8192, 256), floats(8192) > 0], axis=0),
    "Transpose 2-d": lambda: op("Transpose", [square()]),
    "Transpose to channels last": lambda: op("Transpose", [image()], perm=[0, 2, 3, 1]),
    "Transpose heads": lambda: op("Transpose", [floats(4, 512, 16, 64)], perm=[0, 2, 1, 3]),
    "Transpose u8 image": lambda: op(
        "Transpose", [ints(256, 1080, 1920, 3, dtype=np.uint8)], perm=[2, 0, 1]
    ),
    "Concat cache": lambda: op("Concat", [floats(1, 8, 4096, 64), floats(1, 8, 1, 64)], axis=2),
    "Concat pairs": lambda: op("Concat", [floats(1 << 20, 1), floats(1 << 20, 1)], axis=1),
    "Slice, step 2": lambda: op("Slice", [square()], [i64(0), i64(2048), i64(1), i64(2)]),
    "Slice, reversed": lambda: op("Slice", [square()], [i64(-1), i64(-9999), i64(1), i64(-1)]),
    "Pad zeros": lambda: op("Pad", [image()], [i64(0, 0, 1, 1, 0, 0, 1, 1)]),
    "Pad reflect": lambda: op("Pad", [image()], [i64(0, 0, 1, 1, 0, 0, 1, 1)], mode="reflect"),
    "Tile": lambda: op("Tile", [floats(256, 512)], [i64(4, 4)]),
    "Expand heads": lambda: op("Expand", [floats(2, 1, 4096, 64)], [i64(2, 4, 4096, 64)]),
    "Trilu": lambda: op("Trilu", [square()]),
    "DepthToSpace": lambda: op("DepthToSpace", [image()], blocksize=2, mode="CRD"),
    "Resize nearest x2": lambda: resize("nearest", (1, 32, 128, 128), 2),
    "Resize linear x2": lambda: resize("linear", (1, 32, 128, 128), 2),
    "Resize linear x0.25": lambda: resize("linear", (1, 3, 1080, 1920), 0.25),
    "Resize cubic x2": lambda: resize("cubic", (1, 8, 128, 128), 2),
    "GridSample": lambda: op("GridSample", [floats(1, 32, 128, 128), floats(1, 128, 128, 2) * 2]),
    "ConvTranspose 4x4/2": lambda: conv(
        (1, 64, 64, 64), (64, 64, 4, 4), "ConvTranspose", strides=[2, 2]
    ),
    "ConvTranspose 1-d 16/8": lambda: conv(
        (1, 256, 800), (256, 128, 16), "ConvTranspose", strides=[8]
    ),
    "ConvTranspose depthwise": lambda: conv(
        (1, 64, 64, 64), (64, 1, 4, 4), "ConvTranspose", strides=[2, 2], group=64
    ),
    "Conv 32 groups": lambda: conv((1, 256, 56, 56), (256, 8, 3, 3), group=32, pads=[1] * 4),
    "Conv 2 groups": lambda: conv((1, 128, 56, 56), (128, 64, 3, 3), group=2, pads=[1] * 4),
    "Conv 1-d 16 groups, 128 wide": lambda: conv(
        (1, 768, 250), (768, 48, 128), group=16, pads=[64, 64]
    ),
    "Conv depthwise 7x7": lambda: conv((1, 96, 112, 112), (96, 1, 7, 7), group=96, pads=[3] * 4),
    "Conv depthwise x2": lambda: conv((1, 64, 112, 112), (128, 1, 3, 3), group=64, pads=[1] * 4),
    "Conv 1-d dilated": lambda: conv((1, 32, 65536), (32, 32, 7), dilations=[3], pads=[9, 9]),
    "Conv to 1 channel": lambda: conv((1, 32, 256, 256), (1, 32, 3, 3), pads=[1] * 4),
    "Conv 3-d": lambda: conv((1, 16, 32, 32, 32), (16, 16, 3, 3, 3), pads=[1] * 6),
    "MaxPool": lambda: op("MaxPool", [image()], kernel_shape=[3, 3], strides=[2, 2]),
    "MaxPool 1 channel": lambda: op("MaxPool", [floats(1, 1, 1024, 1024)], kernel_shape=[5, 5]),
    "MaxPool with indices": lambda: op(
        "MaxPool", [image()], results=2, kernel_shape=[2, 2], strides=[2, 2]
    ),
    "AveragePool": lambda: op("AveragePool", [image()], kernel_shape=[2, 2], strides=[2, 2]),
    "InstanceNormalization": lambda: op(
        "InstanceNormalization", [image()], [floats(32), floats(32)]
    ),
    "LayerNormalization": lambda: op(
        "LayerNormalization", [square()], [floats(2048), floats(2048)]
    ),
    "MatMul 1x2048x2048": lambda: op("MatMul", [floats(1, 2048)], [floats(2048, 2048)]),
    "MatMul by a vector": lambda: op("MatMul", [square(), floats(2048, 1)]),
    "MatMul 64k of 4x4": lambda: op("MatMul", [floats(65536, 4, 4), floats(65536, 4, 4)]),
    "MatMul f16": lambda: op(
        "MatMul", [floats(128, 768, dtype=np.float16)], [floats(768, 768, dtype=np.float16)]
    ),
    "MatMul f64": lambda: op(
        "MatMul", [floats(128, 768, dtype=np.float64)], [floats(768, 768, dtype=np.float64)]
    ),
    "MatMul i64": lambda: op("MatMul", [ints(9, 128, 512), ints(9, 512, 512)]),
    "MatMulInteger 128 rows": lambda: quantised_product(128),
    "DynamicQuantizeLinear": lambda: op("DynamicQuantizeLinear", [square()], results=3),
    "Add f16": lambda: op("Add", [square(np.float16), square(np.float16)]),
    "Add f64": lambda: op("Add", [square(np.float64), square(np.float64)]),
    "Tanh f64": lambda: op("Tanh", [square(np.float64)]),
    "Softmax f64": lambda: op("Softmax", [square(np.float64)]),
    "Add i64": lambda: op("Add", [square(np.int64), square(np.int64)]),
    "Add i64, broadcast": lambda: op("Add", [ints(9, 1024, 1), ints(9, 1, 2048)]),
    "Mod i64": lambda: op("Mod", [square(np.int64)], [np.array(7)]),
    "Less i64, broadcast": lambda: op("Less", [ints(9, 1024, 1), ints(9, 1, 2048)]),
    "ReduceSum i64": lambda: op("ReduceSum", [square(np.int64)], [i64(1)]),
    "And": lambda: op("And", [flags(), flags()]),
    "Not": lambda: op("Not", [flags()]),
    "Greater f32": lambda: op("Greater", [square(), square()]),
    "Where f32": lambda: op("Where", [flags(), square(), square()]),
    "Cast bool to f32": lambda: op("Cast", [flags()], to=onnx.TensorProto.FLOAT),
    "Cast u8 to f32": lambda: op("Cast", [square(np.uint8)], to=onnx.TensorProto.FLOAT),
    "Cast f32 to i64": lambda: op("Cast", [square() * 100], to=onnx.TensorProto.INT64),
    "Cast f16 to f32": lambda: op("Cast", [square(np.float16)], to=onnx.TensorProto.FLOAT),
    "Cast f32 to f16": lambda: op("Cast", [square()], to=onnx.TensorProto.FLOAT16),
    "Sin": lambda: op("Sin", [square() * 10]),
    "Atan": lambda: op("Atan", [square()]),
    "Pow 2, an initializer": lambda: op("Pow", [square()], [np.array(2, np.float32)]),
    "Pow 2, a Constant": lambda: power_of_constant(2),
    "Pow 3": lambda: op("Pow", [square()], [np.array(3, np.float32)]),
    "Pow 0.3": lambda: op("Pow", [square() + 1], [np.array(0.3, np.float32)]),
    "Round": lambda: op("Round", [square() * 10]),
    "Floor": lambda: op("Floor", [square() * 10]),
    "Softplus": lambda: op("Softplus", [square()]),
    "Mul by channel": lambda: op("Mul", [image()], [floats(32, 1, 1)]),
    "Sub, 3 wide": lambda: op("Sub", [floats(1024, 1, 3), floats(1, 1024, 3)]),
}
