"""Compares the import of quantised ONNX models with ONNX Runtime, and checks which kernels run.

The models are single ops with extreme values, and a small network after each of ONNX Runtime's
quantisers.
"""

import itertools
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime import quantization

from common import Arrays, command, compare, run

RANDOM = np.random.default_rng(0)
SIGNS = [np.uint8, np.int8]


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feeds: Arrays
    #: What the optimised program must have.
    kernel: str
    #: A rounding near a tie may go either way, and changes a result by a step of its scale.
    tolerance: float = 0.0


def model_of(nodes: list[onnx.NodeProto], feeds: Arrays, stored: Arrays) -> onnx.ModelProto:
    def declared(name: str, array: NDArray) -> onnx.ValueInfoProto:
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, dtype, ["batch", *array.shape[1:]])

    inputs = [declared(name, array) for name, array in feeds.items()]
    tensors = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "", inputs, [onnx.ValueInfoProto(name="y")], tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def single(
    op: str, x: NDArray, others: Sequence[NDArray | None], **attributes: Any
) -> tuple[onnx.ModelProto, Arrays]:
    names = ["" if it is None else f"input{at}" for at, it in enumerate(others)]
    stored = {name: it for name, it in zip(names, others, strict=True) if it is not None}
    node = helper.make_node(op, ["x", *names], ["y"], **attributes)
    return model_of([node], {"x": x}, stored), {"x": x}


def extreme(dtype: Any, *shape: int) -> NDArray:
    limits = np.iinfo(dtype)
    anywhere = RANDOM.integers(limits.min, limits.max + 1, shape)
    ends = RANDOM.choice([limits.min, limits.max], shape)
    return np.where(RANDOM.random(shape) < 0.5, ends, anywhere).astype(dtype)


def floats(*shape: int, scale: float = 1.0) -> NDArray:
    return np.asarray(scale * RANDOM.standard_normal(shape), np.float32)


def integer_cases() -> Iterator[Case]:
    for left, right in itertools.product(SIGNS, SIGNS):
        signs = f"{left.__name__} by {right.__name__}"
        for rows, depth, cols in [(1, 1, 2), (5, 67, 35), (130, 600, 70)]:
            weights = [extreme(right, depth, cols), extreme(left), extreme(right, cols)]
            model = single("MatMulInteger", extreme(left, 2, rows, depth), weights)
            yield Case(f"MatMulInteger {signs} {depth}", *model, "pack")
        for groups, pads in [(1, [1, 2, 0, 1]), (1, [0] * 4), (6, [1] * 4)]:
            weights = [extreme(right, 24, 6 // groups, 3, 3), extreme(left), extreme(right)]
            images = extreme(left, 2, 6, 7, 5)
            model = single("ConvInteger", images, weights, pads=pads, group=groups, strides=[2, 1])
            yield Case(f"ConvInteger {signs} {pads}", *model, " i8" if groups == 1 else "f32[")


def blockwise_cases() -> Iterator[Case]:
    sizes = [(4, 32, 100), (4, 128, 300), (4, 16, 40), (8, 32, 64), (4, 64, 1)]
    for (bits, block, depth), zeros, level in itertools.product(sizes, "nuf", [0, 4]):
        cols, blocks = 21, -(-depth // block)
        zero_points = {
            "n": None,
            "u": extreme(np.uint8, cols * -(-blocks * bits // 8)),
            "f": np.abs(floats(cols, blocks, scale=5)),
        }[zeros]
        if zeros == "f" and bits == 8:
            continue
        codes = extreme(np.uint8, cols, blocks, block * bits // 8)
        inputs = [codes, floats(cols * blocks, scale=0.01), zero_points, None, floats(cols)]
        attributes = {"K": depth, "N": cols, "bits": bits, "block_size": block}
        x = floats(2, 9, depth)
        model = single("MatMulNBits", x, inputs, domain="com.microsoft", **attributes)
        if level:
            model[0].graph.node[0].attribute.append(helper.make_attribute("accuracy_level", level))
        kernel = "affine4" if bits == 4 and block > 16 else "matmul"
        name = f"MatMulNBits {bits} {block} {zeros} {level}"
        yield Case(name, *model, kernel, 2e-2 if level else 1e-5)


def scale_and_zero(scale: float, steps_below_zero: int, sign: Any) -> list[NDArray]:
    return [np.array(scale, np.float32), np.array(np.iinfo(sign).min + steps_below_zero, sign)]


def runtime_cases() -> Iterator[Case]:
    """ONNX Runtime's quantised forms of other ops."""
    for sign in SIGNS:
        x, other = extreme(sign, 3, 4, 6, 5), extreme(sign, 6, 1)
        own, second = scale_and_zero(0.03171, 100, sign), scale_and_zero(0.02237, 140, sign)
        result, fine = scale_and_zero(0.04193, 120, sign), scale_and_zero(1 / 256, 0, sign)
        window = {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "strides": [2, 1]}
        nodes: list[tuple[str, list[NDArray], dict[str, Any]]] = [
            ("Add", [other, *second, *result], {}),
            ("Mul", [other, *second, *result], {}),
            ("Sigmoid", fine, {}),
            ("LeakyRelu", result, {"alpha": 0.2}),
            ("AveragePool", result, window),
            ("AveragePool", result, window | {"channels_last": 1, "count_include_pad": 1}),
            ("GlobalAveragePool", result, {"channels_last": 0}),
            ("GlobalAveragePool", result, {"channels_last": 1}),
            ("Softmax", fine, {"axis": 2, "opset": 11}),
            ("Softmax", fine, {"axis": 2, "opset": 13}),
        ]
        for op, others, attributes in nodes:
            inputs = [*own, *others]
            model = single(f"QLinear{op}", x, inputs, domain="com.microsoft", **attributes)
            yield Case(f"QLinear{op} {sign.__name__} {attributes}", *model, "cast")

        # The input of these two is not their first.
        condition = floats(6, 5) > 0
        for op, inputs, place, attributes in [
            ("Concat", [*result, x, *own, x, *second], 3, {"axis": 1}),
            ("Where", [condition, x, *own, other, *second, *result], 2, {}),
        ]:
            model = single(f"QLinear{op}", x, inputs, domain="com.microsoft", **attributes)
            names = model[0].graph.node[0].input
            names[place] = "x"
            del names[0]
            yield Case(f"QLinear{op} {sign.__name__}", *model, "cast")

        rows, weights = extreme(sign, 5, 70), extreme(np.int8, 9, 70) // 2
        bias = RANDOM.integers(-5000, 5000, 9).astype(np.int32)
        inputs = [*own, weights, np.abs(floats(9, scale=1e-3)), np.zeros(9, np.int8), bias]
        for output in [result, []]:
            attributes = {"alpha": 0.5, "transB": 1}
            model = single("QGemm", rows, inputs + output, domain="com.microsoft", **attributes)
            yield Case(f"QGemm {sign.__name__}", *model, "pack", 0 if output else 1e-6)


def network() -> tuple[onnx.ModelProto, Arrays]:
    stored = {
        "w1": floats(16, 3, 3, 3, scale=0.3),
        "b1": floats(16),
        "w2": floats(16, 1, 3, 3, scale=0.3),
        "w3": floats(24, 16, 1, 1, scale=0.2),
        "w4": floats(40, 24 * 16, scale=0.05),
        "b4": floats(40),
        "w5": floats(40, 10, scale=0.2),
    }
    nodes = [
        helper.make_node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4),
        helper.make_node("Relu", ["c1"], ["r1"]),
        helper.make_node("Conv", ["r1", "w2"], ["c2"], pads=[1] * 4, group=16, strides=[2, 2]),
        helper.make_node("Conv", ["c2", "w3"], ["c3"]),
        helper.make_node("Flatten", ["c3"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w4", "b4"], ["h"], transB=1),
        helper.make_node("MatMul", ["h", "w5"], ["y"]),
    ]
    feeds = {"x": floats(6, 3, 8, 8)}
    model = model_of(nodes, feeds, stored)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["batch", 10]))
    return model, feeds


def quantiser_cases(folder: Path) -> Iterator[Case]:
    model, feeds = network()
    wide, narrow = folder / "wide.onnx", folder / "narrow.onnx"
    onnx.save(model, wide)

    class Calibration:
        def __init__(self) -> None:
            self.batches = iter([feeds])

        def get_next(self) -> Arrays | None:
            return next(self.batches, None)

    kinds = quantization.QuantType
    for kind, per_channel in itertools.product([kinds.QUInt8, kinds.QInt8], [False, True]):
        for form in [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator]:
            # Without VNNI, ONNX Runtime's sums saturate unless the weights have seven bits.
            options = {"per_channel": per_channel, "reduce_range": True}
            quantization.quantize_static(
                wide, narrow, Calibration(), form, activation_type=kind, **options
            )
            yield Case(f"{form} {kind} {per_channel}", onnx.load(narrow), feeds, " i8", 1e-2)
    quantization.quantize_dynamic(wide, narrow, weight_type=kinds.QUInt8)
    yield Case("dynamic", onnx.load(narrow), feeds, " i8", 1e-3)


def expected_result(case: Case) -> NDArray:
    """Integer ops use ONNX's reference, as ONNX Runtime saturates on some CPUs and lacks signs."""
    if "Integer" in case.name:
        from onnx.reference import ReferenceEvaluator

        return np.asarray(ReferenceEvaluator(case.model).run(None, case.feeds)[0])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
    return np.asarray(session.run(None, case.feeds)[0])


def main() -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path, saved = folder / "model.onnx", folder / "model.rill"
        cases = [*integer_cases(), *blockwise_cases(), *runtime_cases(), *quantiser_cases(folder)]
        for case in cases:
            onnx.save(case.model, path)
            command("convert", path, saved)
            expected = expected_result(case)
            for model, options in [(path, []), (saved, ["--no-optimize"])]:
                compare(case.name, run(model, case.feeds, *options)["y"], expected, case.tolerance)
            text = command("show", saved, "--optimized")
            products = [it for it in text.splitlines() if "= matmul" in it or "= conv" in it]
            assert case.kernel in text and not any("f64" in it for it in products), case.name
    print(f"{len(cases)} quantised models agree")


if __name__ == "__main__":
    main()
