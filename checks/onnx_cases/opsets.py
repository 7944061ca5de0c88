"""The forms that standard ops have in the oldest and the newest opsets."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx.parser

from .case import Case, Input, fed, floats, integers, longs

SCAN_BODY = """body (float[2] sum, float[2] x) => (float[2] next, float[2] seen) {
    next = Add(sum, x) seen = Mul(next, x) }"""


def old_cases(batch: int, steps: int) -> Iterator[Case]:
    def case(op: str, opset: int, inputs: list[Input], outputs: int = 1, **attributes: Any) -> Case:
        return Case(op, inputs, attributes, outputs, opset)

    x = fed(floats(batch, 3, steps, 4), "b_t")
    yield case("Slice", 9, [x], starts=[1, -3], ends=[2**31 - 1, -1], axes=[2, 3])
    yield case("Slice", 7, [x], starts=[0, 1], ends=[1, 100])
    yield case("DynamicSlice", 9, [x, longs(1), longs(3), longs(2)])
    yield case("Pad", 10, [x], pads=[0, 0, 1, 2, 0, 1, 2, -1], value=1.5)
    yield case("Pad", 7, [x], pads=[0, 0, 0, 2, 0, 0, 0, 1], mode="reflect")
    yield case("Pad", 7, [x], pads=[0, 0, 2, 0, 0, 0, 1, 0], mode="edge")
    yield case("TopK", 9, [x], 2, k=2, axis=1)
    yield case("TopK", 10, [x, longs(3)], 2)
    yield case("Clip", 7, [x], min=-0.5)
    yield case("Split", 7, [x], 2, axis=3, split=[1, 3])
    yield case("Softmax", 7, [x])
    yield case("Flatten", 7, [x], axis=2)
    yield case("MaxPool", 7, [x], kernel_shape=[1, 2])
    yield case("Gemm", 7, [fed(floats(steps, 3), "t"), floats(3, 2), floats(2)], beta=0.5)
    for opset in [7, 10, 12]:
        yield case("Dropout", opset, [x], 2)
    for mode, scales in itertools.product(["nearest", "linear"], [[2.0, 3.0], [1.5, 1.7]]):
        yield case("Upsample", 7, [x], mode=mode, scales=[1.0, 1.0, *scales])
        yield case("Upsample", 9, [x, np.array([1, 1, *scales], np.float32)], mode=mode)
        yield case("Resize", 10, [x, np.array([1, 1, scales[0], 0.8], np.float32)], mode=mode)

    fixed = fed(floats(batch, 3, steps, 4), "b")
    for spatial, shape in [(1, (3,)), (0, (3, steps, 4))]:
        inputs: list[Input] = [fixed, *floats(3, *shape), np.abs(floats(*shape))]
        yield case("BatchNormalization", 7, inputs, spatial=spatial)
    yield case("BatchNormalization", 9, [x, *floats(3, 3), np.abs(floats(3))], 5, momentum=0.8)

    for op in ["Affine", "ScaledTanh", "ParametricSoftplus"]:
        yield case(op, 7, [x], alpha=0.5, beta=2.0)
    yield case("Scale", 7, [x], scale=3.0)
    yield case("ImageScaler", 7, [x], scale=0.5, bias=[1.0, 2.0, 3.0])
    yield case("Crop", 7, [x], border=[1, 0, 2, 0])
    yield case("Crop", 7, [x], border=[1, 0, 0, 0], scale=[1, 2])

    scanned: list[Input] = [fed(floats(batch, 2), "b"), fed(floats(batch, steps, 2), "bt")]
    body = onnx.parser.parse_graph(SCAN_BODY)
    lengths = fed(integers(np.int64, 1, steps + 1, batch), "b")
    for given, direction in itertools.product([None, lengths], [0, 1]):
        inputs = [given, *scanned]
        yield case("Scan", 8, inputs, 2, body=body, num_scan_inputs=1, directions=[direction])


def new_cases(batch: int, steps: int) -> Iterator[Case]:
    def case(op: str, inputs: list[Input], outputs: int = 1, **attributes: Any) -> Case:
        first = inputs[0]
        has_floats = getattr(first, "array", first).dtype == np.float32  # type: ignore[union-attr]
        return Case(
            op,
            inputs,
            attributes,
            outputs,
            opset=29,
            uses_reference=True,
            is_differentiated=has_floats and steps > 1,
        )

    x, other = (fed(floats(batch, steps, 4), "bt") for _ in range(2))
    yield case("Expm1", [x])
    yield case("Log1p", [fed(np.abs(x.array), "bt")])
    yield case("GeGLU", [x, other], approximate="tanh")
    yield case("SwiGLU", [x, other], alpha=0.5)
    # Near a divisor of zero, a finite difference would cross the jumps of the remainder.
    yield case("Mod", [x, fed(other.array + np.sign(other.array) / 4, "bt")])
    yield case("LogCumSumExp", [x], axis=1)
    yield case("Gemm", [x, floats(3, 4), floats(3)], transB=1, alpha=0.5)
    yield case("Gemm", [fed(floats(4)), floats(4, 3)], transA=1)
    yield case("MeanVarianceNormalization", [x], axes=[2], epsilon=0.1)
    yield case("SpaceToDepth", [fed(floats(batch, 3, 2, 4), "b")], blocksize=2, mode="CRD")
    yield case("HammingWindow", [np.array(steps + 1)])
    yield case("HammingWindow", [np.array(steps + 1)], alpha=0.6, beta=0.3, periodic=0)
    shifts = integers(np.int8, -2, 10, 4)
    for direction in ["LEFT", "RIGHT"]:
        bytes_ = fed(integers(np.int8, -128, 128, steps, 4), "t")
        yield case("BitShift", [bytes_, shifts], direction=direction)

    groups = fed(integers(np.int64, 0, 3, steps, 2), "t")
    rows = fed(floats(steps, 4), "t")
    yield case("GroupedMatMul", [rows, floats(4, 4, 5), groups, floats(4, 5)])
    yield case("GroupedMatMul", [rows, floats(3, 5, 4), groups], transB=1)
    yield case("ScatterElements", [floats(3, 2), groups, floats(steps, 2)], reduction="mean")
    whole: list[Input] = [
        integers(np.int32, -9, 9, 3, 2),
        groups,
        integers(np.int32, -9, 9, steps, 2),
    ]
    yield case("ScatterElements", whole, reduction="mean")
    nowhere = np.zeros((2, 0), np.int64)
    yield case("ScatterND", [rows, nowhere, floats(2, steps, 4)], reduction="add")

    heads = [fed(floats(batch, 2, steps, 4), "b_t") for _ in range(3)]
    yield case("Attention", [*heads], left_window_size=2, right_window_size=1)
    widths = [fed(floats(batch, steps, n, scale=0.5), "bt") for n in [6, 6, 8, 4, 4]]
    inputs: list[Input] = [*widths[:3], None, *widths[3:]]
    yield case("LinearAttention", inputs, 3, q_num_heads=2, kv_num_heads=2, v_num_heads=4)

    forms: list[tuple[dict[str, int], int]] = [({"bits": 3}, 3), ({"radix": 3, "group_size": 7}, 0)]
    word_types: list[tuple[int, Any]] = [(2, np.uint8), (12, np.uint32)]
    for (form, bits), (code, dtype) in itertools.product(forms, word_types):
        codes = fed(integers(np.uint8, 0, 3, 3 * steps, batch), "tb")
        yield case("Pack", [codes], axis=0, output_type=code, **form)
        if bits:
            count = -(-3 * steps * bits // np.iinfo(dtype).bits)
            words = fed(integers(dtype, 0, np.iinfo(dtype).max, batch, count), "bw")
            yield case("Unpack", [words, np.array(3 * steps)], **form)
    digits = fed(integers(np.uint8, 0, 243, batch, steps), "bt")
    yield case("Unpack", [digits, np.array(5 * steps - 2)], radix=3, group_size=5)


def cases() -> Iterator[Case]:
    for group, size in itertools.product([old_cases, new_cases], [(1, 1), (3, 5)]):
        yield from group(*size)
    yield Case("Relu", [fed(floats(2))], opset=30, refusal="Relu of opset 30")
