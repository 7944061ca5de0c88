"""Standard ops for detection, signals and sequences, at sizes that ONNX's node cases lack."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .case import RANDOM, Case, Input, fed, floats, integers, longs


def region_cases() -> Iterator[Case]:
    for batch, height, count in [(1, 1, 1), (2, 9, 6), (2, 4, 0)]:
        x = fed(floats(batch, 3, height, 7), "b_h")
        # Some boxes reach beyond the image, and some are smaller than a pixel.
        corners = RANDOM.uniform(-4, 12, (count, 2))
        sizes = RANDOM.uniform(0, 4, (count, 2)) ** 2
        boxes = np.concatenate([corners, corners + sizes], 1).astype(np.float32)
        images = integers(np.int64, 0, batch, count)
        inputs: list[Input] = [x, fed(boxes, "r"), fed(images, "r")]
        for mode, ratio, opset in itertools.product(["avg", "max"], [0, 2, 3], [10, 16]):
            attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
            attributes |= {"sampling_ratio": ratio}
            is_typical = count > 1 and opset == 16
            yield Case(
                "RoiAlign",
                inputs,
                {"mode": mode, **attributes},
                opset=opset,
                is_differentiated=is_typical,
            )
        regions = np.concatenate([images[:, None] + 0.25, boxes], 1).astype(np.float32)
        pooling = {"pooled_shape": [2, 3], "spatial_scale": 0.5}
        yield Case("MaxRoiPool", [x, fed(regions, "r")], pooling, is_differentiated=count > 1)
    inputs = [x, floats(1, 4), longs(2)]
    yield Case("RoiAlign", inputs, refusal="index 2 is outside")


def suppression_cases() -> Iterator[Case]:
    for (batch, count), centred in itertools.product([(1, 0), (1, 1), (2, 30)], [0, 1]):
        boxes = fed(np.abs(floats(batch, count, 4)), "bn")
        scores = fed(floats(batch, 2, count), "b_n")
        overlap, least = np.array([0.2], np.float32), np.array([-0.5], np.float32)
        options: list[list[Input]] = [
            [],
            [longs(2**63 - 1), overlap],
            [longs(3), overlap, least],
            [fed(longs(4)), fed(overlap), fed(least)],
        ]
        for others in options:
            yield Case("NonMaxSuppression", [boxes, scores, *others], {"center_point_box": centred})


def deform_cases() -> Iterator[Case]:
    for batch, height in [(1, 1), (2, 6)]:
        for groups, offset_groups, stride in [(1, 1, 1), (2, 3, 2)]:
            places = ((height - 1) // stride + 1, 4)
            inputs: list[Input] = [
                fed(floats(batch, 6, height, 5), "b_h"),
                floats(4, 6 // groups, 3, 2),
                fed(floats(batch, offset_groups * 12, *places, scale=2), "b_p"),
            ]
            if groups > 1:
                inputs += [floats(4), fed(floats(batch, offset_groups * 6, *places), "b_p")]
            window = {"pads": [1, 0, 1, 1], "strides": [stride, 1], "dilations": [1, 2]}
            attributes = {"group": groups, "offset_group": offset_groups, **window}
            yield Case("DeformConv", inputs, attributes, is_differentiated=True)
    yield Case("DeformConv", inputs, {"group": 2, "offset_group": 4}, refusal="into 4 groups")


def signal_cases() -> Iterator[Case]:
    for batch, steps in [(1, 1), (2, 12)]:
        real, pairs = (fed(floats(batch, steps, parts), "bt") for parts in [1, 2])
        for length in [None, np.array(5), np.array(16)]:
            for x, inverse, onesided in [(real, 0, 0), (real, 0, 1), (pairs, 0, 0), (pairs, 1, 0)]:
                attributes = {"inverse": inverse, "onesided": onesided}
                yield Case("DFT", [x, length], attributes, opset=17, is_differentiated=steps > 1)
        yield Case("DFT", [pairs, None, np.array(0)])
        frame = min(steps, 5)
        yield Case("STFT", [real, np.array(2), floats(frame)], is_differentiated=True)
        yield Case("STFT", [pairs, np.array(3), None, np.array(frame)], {"onesided": 0})
    yield Case("DFT", [pairs], {"inverse": 1, "onesided": 1}, is_differentiated=True)
    for bands, points, low in [(1, 2, 0), (8, 16, 0), (80, 400, 20)]:
        sizes = [np.array(it) for it in [bands, points, 16000]]
        yield Case("MelWeightMatrix", [*sizes, *(np.array(it, np.float32) for it in [low, 7600])])


def recurrent_cases() -> Iterator[Case]:
    names = ["Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu"]
    names += ["Softsign", "Softplus", "Relu"]
    for (op, gates, count), first in itertools.product(
        [("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)], range(0, len(names), 2)
    ):
        steps, batch = (4, 2) if first else (1, 1)
        inputs: list[Input] = [fed(floats(steps, batch, 3), "tb")]
        inputs += [floats(2, 2 * gates, depth, scale=0.5) for depth in [3, 2]]
        attributes: dict[str, Any] = {
            "hidden_size": 2,
            "direction": "bidirectional",
            "activations": (2 * names)[first : first + 2 * count],
            "activation_alpha": [0.3, 0.4, 0.5, 0.6, 0.7, 0.8][: 2 * count],
            "activation_beta": [0.6, 0.5, 0.4, 0.3, 0.2, 0.1][: 2 * count],
        }
        yield Case(op, inputs, attributes, outputs=2, is_differentiated=first == 2)
    for name in names:
        attributes = {"hidden_size": 2, "direction": "bidirectional"}
        yield Case("LSTM", inputs, attributes | {"activations": ["Sigmoid", name, "Tanh"] * 2})
    yield Case("LSTM", inputs, attributes | {"activations": ["Sine"] * 6}, refusal='"Sine"')


def index_cases() -> Iterator[Case]:
    for count in [0, 1, 11]:
        x, updates = fed(floats(3, 2), "r"), floats(count, 2)
        updates[:1] = 0
        each, rows = (fed(integers(np.int64, -3, 3, count, n), "n") for n in [2, 1])
        for op, indices in [("ScatterElements", each), ("ScatterND", rows)]:
            inputs = [x, indices, fed(updates, "n")]
            yield Case(op, inputs, {"reduction": "mul"}, is_differentiated=True)
        items = fed(integers(np.int64, 0, 3, count, 2), "n")
        for is_sorted in [0, 1]:
            yield Case("Unique", [items], {"sorted": is_sorted}, outputs=4)
            yield Case("Unique", [items], {"sorted": is_sorted, "axis": 0}, outputs=4)
    for batch, side in [(1, 1), (3, 4)]:
        yield Case("Det", [fed(floats(batch, side, side), "bnn")], is_differentiated=True)
        yield Case("BitCast", [fed(floats(batch, side), "bn")], {"to": 6}, opset=26)
    certain = np.log(np.eye(3, dtype=np.float32) + 1e-30)
    yield Case("Multinomial", [fed(certain, "b")], {"sample_size": 4})

    pool = {"pool_int64s": [2, 0, 1, 2, 0, 0, 2, 1, 1, 0, 2], "ngram_counts": [0, 2, 8]}
    pool |= {"ngram_indexes": [1, 0, 5, 2, 3, 4]}
    for shape, mode in itertools.product([(1,), (2, 20)], ["TF", "IDF", "TFIDF"]):
        lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
        attributes = {"mode": mode, "weights": floats(6).tolist(), **pool, **lengths}
        tokens = fed(integers(np.int32, 0, 3, *shape), "bt"[-len(shape) :])
        yield Case("TfIdfVectorizer", [tokens], attributes)


def cases() -> Iterator[Case]:
    groups = [region_cases, suppression_cases, deform_cases, signal_cases, recurrent_cases]
    for group in [*groups, index_cases]:
        yield from group()
