"""The ops of ONNX Runtime's optimisers and quantisers, other than attention."""

import itertools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from .case import RUNTIME, Case, Input, fed, floats, integers

SIZES = [(1, 1), (2, 5)]


def layer_cases(batch: int, steps: int) -> Iterator[Case]:
    def case(op: str, inputs: list[Input], outputs: Any = 1, **attributes: Any) -> Case:
        return Case(op, inputs, attributes, outputs, opset=12, is_differentiated=steps > 1)

    x = fed(floats(batch, steps, 8), "bt")
    gain, shift, bias = floats(3, 8)
    yield case(RUNTIME + "Gelu", [x])
    yield case(RUNTIME + "BiasGelu", [x, bias])
    yield case(RUNTIME + "FastGelu", [x])
    yield case(RUNTIME + "FastGelu", [x, bias])
    yield case(RUNTIME + "QuickGelu", [x])
    yield case(RUNTIME + "QuickGelu", [x], alpha=1.0)
    yield case("LayerNormalization", [x, gain, shift], 3, epsilon=0.1)
    yield case("SimplifiedLayerNormalization", [x, gain], 2)
    for skip in [fed(floats(batch, steps, 8), "bt"), fed(floats(steps, 8), "t")]:
        op = RUNTIME + "SkipLayerNormalization"
        yield case(op, [x, skip, gain])
        yield case(op, [x, skip, gain, shift, bias], [0, 3], epsilon=0.1)
        op = RUNTIME + "SkipSimplifiedLayerNormalization"
        yield case(op, [x, skip, gain])
        yield case(op, [x, skip, gain, bias], [0, 3], epsilon=0.1)

    op = RUNTIME + "EmbedLayerNormalization"
    ids, segments, mask = (fed(integers(np.int32, 0, n, batch, steps), "bt") for n in [9, 2, 2])
    words, places, kinds = floats(9, 8), floats(6, 8), floats(2, 8)
    yield case(op, [ids, None, words, places, None, gain, shift], 2)
    for rows, names in [(batch, "bt"), (1, "_t")]:
        positions = fed(integers(np.int32, 0, 6, rows, steps), names)
        yield case(op, [ids, segments, words, places, kinds, gain, shift, mask, positions], 3)

    other, gate = (fed(floats(batch, steps, width), "bt") for width in [8, 1])
    yield case(RUNTIME + "GatedAdd", [x, other, gate])
    yield case(RUNTIME + "GatedRMSNorm", [x, floats(4), other])
    yield case(RUNTIME + "GatedRMSNorm", [x, gain, other], activation="sigmoid", epsilon=0.1)
    yield case(RUNTIME + "LinearAttentionGate", [x, bias, gain, other], 2)

    for flags in itertools.product([0, 1], repeat=4):
        operands: list[Input] = []
        for side, matrix in enumerate([(steps, 4), (4, 3)]):
            is_turned, is_batch_turned = flags[2 * side : 2 * side + 2]
            first, second = matrix[::-1] if is_turned else matrix
            shape = (first, batch, 2, second) if is_batch_turned else (batch, 2, first, second)
            operands.append(fed(floats(*shape), "_b" if is_batch_turned else "b"))
        named = dict(zip(["transA", "transBatchA", "transB", "transBatchB"], flags, strict=True))
        yield Case(RUNTIME + "FusedMatMul", operands, named | {"alpha": 0.5})
    yield case(RUNTIME + "FusedMatMul", [x, bias], transB=1)
    yield case(RUNTIME + "TransposeMatMul", [x, floats(3, 8)], transB=1)

    linear: list[Input] = [fed(floats(steps, 8), "t"), floats(3, 8), floats(3)]
    for name in ["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"]:
        yield Case(RUNTIME + "FusedGemm", linear, {"transB": 1, "activation": name})
    for name, others in [
        *((name, []) for name in ["LeakyRelu", "Elu", "ThresholdedRelu"]),
        *((name, ["beta"]) for name in ["HardSigmoid", "ScaledTanh", "ParametricSoftplus"]),
        ("Selu", ["gamma"]),
    ]:
        parameters = {"activation_alpha": 0.3} | {f"activation_{it}": 0.6 for it in others}
        attributes = {"transB": 1, "alpha": 0.5, "beta": 2.0, "activation": name, **parameters}
        yield Case(RUNTIME + "FusedGemm", linear, attributes)

    images = fed(floats(batch, 4, steps, 3), "b_t")
    conv: list[Input] = [images, floats(6, 2, 3, 3), floats(6)]
    window: dict[str, Any] = {"pads": [1] * 4, "group": 2}
    residual = fed(floats(batch, 6, steps, 3), "b_t")
    yield case(RUNTIME + "FusedConv", [*conv, residual], activation="Relu", **window)
    for name, values in [("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.1, 0.4])]:
        attributes = window | {"activation": name, "activation_params": values}
        yield Case(RUNTIME + "FusedConv", conv, attributes)


def integer_cases(batch: int, steps: int) -> Iterator[Case]:
    # Without VNNI, ONNX Runtime's sums saturate unless the weights have seven bits.
    for (dtype, low), shape in itertools.product([(np.int8, -64), (np.uint8, 0)], [(), (7,)]):
        weights, scale = integers(dtype, low, low + 128, 40, 7), np.abs(floats(*shape, scale=0.01))
        zero, bias = (integers(dtype, 0, 9, *shape), floats(7)) if shape else (None, None)
        inputs: list[Input] = [fed(floats(batch, steps, 40), "bt"), weights, scale, zero, bias]
        yield Case(RUNTIME + "DynamicQuantizeMatMul", inputs, kernel="pack")
        x = fed(integers(np.uint8, 0, 256, batch, steps, 40), "bt")
        own_scale, own_zero = fed(np.array(0.02, np.float32)), fed(np.array(99, np.uint8))
        inputs = [x, weights, own_scale, scale, own_zero, zero, bias]
        yield Case(RUNTIME + "MatMulIntegerToFloat", inputs, kernel="pack")

    for directions, columns in [(1, ()), (2, (12,))]:
        inputs = [fed(floats(steps, batch, 5), "tb")]
        inputs += [integers(np.int8, -64, 64, directions, depth, 12) for depth in [5, 3]]
        inputs += [
            floats(directions, 24),
            None,
            fed(floats(directions, batch, 3), "_b"),
            None,
            None,
        ]
        for _ in range(2):
            inputs.append(np.abs(floats(directions, *columns, scale=0.01)))
            inputs.append(np.zeros((directions, *columns), np.int8))
        attributes = {"hidden_size": 3, "direction": ["forward", "bidirectional"][directions - 1]}
        # In a batch, ONNX Runtime quantises the states of several sequences together.
        tolerance = 1e-4 if batch == 1 else 1e-2
        yield Case(RUNTIME + "DynamicQuantizeLSTM", inputs, attributes, 3, tolerance=tolerance)

    scale, zero = np.array(0.01, np.float32), np.array(7, np.int16)
    yield Case(RUNTIME + "QuantizeLinear", [fed(floats(batch, steps), "bt"), scale, zero])
    x = fed(integers(np.int16, -999, 999, batch, steps), "bt")
    yield Case(RUNTIME + "DequantizeLinear", [x, scale, zero])
    images, zero = fed(integers(np.uint8, 0, 256, batch, steps, 4, 3), "bt"), np.array(9, np.uint8)
    yield Case(RUNTIME + "NhwcMaxPool", [images], {"kernel_shape": [1, 2]})
    filters = [integers(np.int8, -64, 64, 5, 3, 1, 2), scale, np.array(0, np.int8)]
    inputs = [images, scale, zero, *filters, np.array(0.0137, np.float32), zero]
    yield Case(RUNTIME + "QLinearConv", inputs, {"channels_last": 1})


def lookup_cases(batch: int, steps: int) -> Iterator[Case]:
    op = RUNTIME + "GatherBlockQuantized"
    ids = fed(integers(np.int64, -7, 7, batch, steps), "bt")
    for bits, has_zeros in itertools.product([2, 4, 8], [False, True]):
        zeros = integers(np.uint8, 0, 256, 6, -(-3 * bits // 8)) if has_zeros else None
        inputs: list[Input] = [integers(np.uint8, 0, 256, 6, 5 * bits), ids, floats(6, 3), zeros]
        yield Case(op, inputs, {"bits": bits, "block_size": 16})
    for dtype, low in [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)]:
        table, zeros = (integers(dtype, low, low + 16, 7, n, 3) for n in [21, 2])
        for axis in range(3):
            inputs = [table, ids, floats(7, 2, 3), zeros if axis else None]
            yield Case(op, inputs, {"block_size": 16, "gather_axis": axis})
        yield Case("DequantizeLinear", [table, fed(floats(7, 2, 3)), zeros], {"block_size": 16})
        zero = integers(dtype, 0, 3)
        inputs = [fed(floats(steps), "t"), np.array(0.1, np.float32), zero]
        yield Case("QuantizeLinear", inputs, refusal="int4 in QuantizeLinear")


def blockwise_cases(batch: int, steps: int) -> Iterator[Case]:
    x = fed(floats(batch, steps, 33), "bt")
    sizes = {"K": 33, "N": 3, "block_size": 16}
    inputs: list[Input] = [x, integers(np.uint8, 0, 256, 50), floats(7)]
    for kind in [0, 1]:
        yield Case(RUNTIME + "MatMulBnb4", inputs, sizes | {"quant_type": kind})
    inputs = [x, integers(np.uint8, 0, 256, 3, 3, 8), floats(9), None, integers(np.int32, 0, 3, 33)]
    yield Case(RUNTIME + "MatMulNBits", inputs, sizes | {"bits": 4})

    ids, segments, mask = (fed(integers(np.int32, 0, n, batch, steps), "bt") for n in [9, 2, 2])
    weights = [integers(np.uint8, 0, 256, *rows, 8) for rows in [(9,), (6,), (2,), (), ()]]
    scales = [np.array(0.01 * n, np.float32) for n in range(1, 6)]
    zeros = [np.array(120 + n, np.uint8) for n in range(5)]
    inputs = [ids, segments, *weights, mask, *scales, *zeros]
    yield Case(RUNTIME + "QEmbedLayerNormalization", inputs, outputs=2)


def expert_cases(batch: int, steps: int) -> Iterator[Case]:
    routed: list[Input] = [fed(floats(batch, steps, 64), "bt"), fed(floats(batch * steps, 4), "r")]
    gated = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
    limited = gated | {"swiglu_limit": 0.5, "activation_alpha": 1.7, "activation_beta": 1.0}
    plain = [{"activation_type": name, "k": 2} for name in ["relu", "gelu", "silu", "identity"]]
    for attributes, normalizes in itertools.product([gated, limited, *plain], [0, 1]):
        inner = 64 if "swiglu_fusion" in attributes else 32
        first, second = floats(4, inner, 64, scale=0.2), floats(4, 64, 32, scale=0.2)
        inputs = [*routed, first, floats(4, inner), second, floats(4, 64) if normalizes else None]
        attributes = attributes | {"normalize_routing_weights": normalizes}
        yield Case(
            RUNTIME + "MoE", inputs, attributes, is_differentiated="swiglu_limit" in attributes
        )

    for bits, block, normalizes in itertools.product([4, 8], [0, 32], [0, 1]):
        inputs, zeros = list(routed), []
        for depth in [64, 32]:
            blocks = [depth // block] if block else []
            scales = np.abs(floats(4, 64, *blocks, scale=0.5**bits))
            inputs += [integers(np.uint8, 0, 256, 4, 64, depth * bits // 8), scales, floats(4, 64)]
            if block and normalizes:
                zeros.append(integers(np.uint8, 0, 256, 4, 64, -(-blocks[0] * bits // 8)))
        attributes = limited | {"expert_weight_bits": bits, "normalize_routing_weights": normalizes}
        attributes |= {"block_size": block} if block else {}
        inputs += [None, None, None, *zeros]
        case = Case(RUNTIME + "QMoE", inputs, attributes, kernel="affine4" if bits == 4 else "")
        if bits == 8 and block:
            # ONNX Runtime's only kernel for these rounds the activations to 8 bits.
            case.tolerance = 2e-2
        yield case


def alias_cases(batch: int, steps: int) -> Iterator[Case]:
    x = fed(floats(batch, 3, steps), "b_t")
    yield Case(RUNTIME + "ExpandDims", [x, np.array(-2, np.int32)])
    yield Case(RUNTIME + "Trilu", [x, np.array(1)], {"upper": 0})
    yield Case(RUNTIME + "GatherND", [x, np.array([[0, 2], [0, 1]], np.int32)])
    inputs: list[Input] = [x, floats(3, 1, 4), floats(3), fed(floats(batch, 3, 3), "b")]
    yield Case(RUNTIME + "CausalConvWithState", inputs, {"activation": "silu"}, outputs=2)
    inputs = [fed(floats(batch, 2, steps, 3), "b_t"), fed(floats(batch, 2, 2, 2), "b")]
    yield Case(RUNTIME + "GridSample", inputs, {"mode": "bilinear"})


def cases() -> Iterator[Case]:
    groups = [layer_cases, integer_cases, lookup_cases, blockwise_cases, expert_cases, alias_cases]
    for group, size in itertools.product(groups, SIZES):
        yield from group(*size)
