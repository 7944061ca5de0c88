"""ONNX Runtime's attention ops and its rotary embedding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .case import RUNTIME, Case, Input, fed, floats, integers

HEADS, WIDTH = 4, 16
HIDDEN = HEADS * WIDTH
#: The batch, the new steps and the earlier ones.
SIZES = [(1, 1, 0), (2, 5, 0), (3, 1, 4), (2, 3, 2)]


def paddings(batch: int, steps: int, keys: int) -> list[Input]:
    """Each form of a padding mask. All leave the first key visible, or the first of a range."""
    ends = integers(np.int32, 1, keys + 1, batch)
    full = integers(np.int32, 0, 2, batch, steps, keys)
    full[..., 0] = 1
    return [None, fed(ends, "b"), fed(full[:, 0], "bk"), fed(full, "btk")]


def packed_cases() -> Iterator[Case]:
    op = RUNTIME + "Attention"
    for batch, steps, past in SIZES:
        x, keys = fed(floats(batch, steps, 6), "bt"), steps + past
        weights = [floats(6, 3 * HIDDEN, scale=0.4), floats(3 * HIDDEN)]
        cache = fed(floats(2, batch, HEADS, past, WIDTH), "_b_p") if past else None
        bias = fed(floats(1, HEADS, steps, keys), "__tk")
        ends = integers(np.int32, 1, keys + 1, batch)
        ranges = fed(np.concatenate([ends, ends // 2]), "m")
        for form, padding in enumerate([*paddings(batch, steps, keys), ranges]):
            for causal in [0, 1]:
                attributes = {"num_heads": HEADS, "unidirectional": causal}
                has_bias = form == 2 + causal and not past
                inputs = [x, *weights, padding, cache, bias if has_bias else None]
                is_typical = steps == 3 and form == 2
                yield Case(
                    op,
                    inputs,
                    attributes,
                    outputs=2,
                    is_differentiated=is_typical,
                    kernel="= attention" if is_typical else "",
                )
        sizes = {"qkv_hidden_sizes": [8, 8, 12], "scale": 0.3, "mask_filter_value": -2.0}
        inputs = [x, floats(6, 28), floats(28), paddings(batch, steps, steps)[2]]
        yield Case(op, inputs, {"num_heads": 2, **sizes})

        for shape in [(), (3 * HIDDEN,)]:
            inputs = [
                fed(integers(np.uint8, 0, 256, batch, steps, 6), "bt"),
                integers(np.int8, -64, 64, 6, 3 * HIDDEN),
                weights[1],
                fed(np.array(0.01, np.float32)),
                np.abs(floats(*shape, scale=0.01)),
                paddings(batch, steps, keys)[1 + len(shape)],
                fed(np.array(120, np.uint8)),
                integers(np.int8, -3, 4, *shape),
                cache,
            ]
            attributes = {"num_heads": HEADS, "unidirectional": len(shape)}
            yield Case(RUNTIME + "QAttention", inputs, attributes, outputs=2, kernel="pack")
    yield Case(op, [x, *weights], {"num_heads": 5}, refusal="into 5 heads")
    yield Case(op, [x, *weights], {"num_heads": 0}, refusal="at least one head")
    yield Case(op, [x, *weights], {"num_heads": 4, "do_rotary": 1}, refusal="`do_rotary`")
    short = fed(np.ones(3, np.int32), "m")
    yield Case(op, [x, *weights, short], {"num_heads": 4}, refusal="does not fit the batch")


def multi_head_cases() -> Iterator[Case]:
    op = RUNTIME + "MultiHeadAttention"
    for batch, steps, past in SIZES:
        keys = steps + past
        sides = [fed(floats(batch, steps, HIDDEN), "bt") for _ in range(3)]
        caches = [fed(floats(batch, HEADS, past, WIDTH), "b_p") for _ in range(2)] if past else []
        bias = fed(floats(batch, 1, steps, keys), "b_tk")
        for form, padding in enumerate(paddings(batch, steps, keys)):
            for causal in [0, 1]:
                inputs = [*sides, floats(3 * HIDDEN) if form % 2 else None, padding]
                inputs += [bias if form == causal else None, *caches]
                attributes = {"num_heads": HEADS, "unidirectional": causal}
                is_typical = steps == 3 and form == 1
                yield Case(op, inputs, attributes, outputs=3, is_differentiated=is_typical)
        inputs = [*sides, None, paddings(batch, steps, keys)[2], bias, *caches]
        yield Case(op, inputs, {"num_heads": HEADS, "mask_filter_value": -3.0}, outputs=4)

        # Attention to another sequence, whose keys and values may be a cache already.
        other = [fed(floats(batch, 7, width), "bs") for width in [HIDDEN, 8]]
        for causal in [0, 1]:
            attributes = {"num_heads": HEADS, "unidirectional": causal}
            yield Case(op, [sides[0], *other, floats(2 * HIDDEN + 8)], attributes)
        other = [fed(floats(batch, HEADS, 7, WIDTH), "b_s") for _ in range(2)]
        bias_of_queries = np.concatenate([floats(HIDDEN), np.zeros(2 * HIDDEN, np.float32)])
        yield Case(op, [sides[0], *other, bias_of_queries], {"num_heads": HEADS, "scale": 0.1})


def tables(pairs: int) -> list[NDArray]:
    angles = floats(20, pairs)
    return [np.cos(angles), np.sin(angles)]


def grouped_case(
    totals: list[int], steps: int, capacity: int, extra: dict[int, Input], **attributes: Any
) -> Case:
    """`totals` are the lengths of the sequences after the call. `extra` has inputs by place."""
    batch = len(totals)
    inputs: list[Input] = [fed(floats(batch, steps, n * WIDTH), "bt") for n in [HEADS, 2, 2]]
    inputs += [fed(floats(batch, 2, capacity, WIDTH), "b_p") for _ in range(2)]
    inputs += [fed(np.array(totals, np.int32) - 1, "b"), fed(np.array(max(totals), np.int32))]
    inputs += [None] * (max(extra, default=0) + 1 - len(inputs))
    for place, given in extra.items():
        inputs[place] = given
    attributes |= {"num_heads": HEADS, "kv_num_heads": 2}
    outputs = 4 if "qk_output" in attributes else 3
    return Case(RUNTIME + "GroupQueryAttention", inputs, attributes, outputs)


def grouped_cases() -> Iterator[Case]:
    # Prompts, steps of decoding and a later prompt, with caches that grow and ones that have room.
    calls = [([1], 1, 0), ([5, 3], 5, 0), ([5, 2], 1, 4), ([7], 3, 4), ([4, 6], 1, 9), ([3], 3, 8)]
    for totals, steps, capacity in calls:
        batch, call = len(totals), (totals, steps, capacity)
        whole: dict[int, Input] = dict(enumerate(tables(WIDTH // 2), 7))
        packed = {0: fed(floats(batch, steps, (HEADS + 4) * WIDTH), "bt"), 1: None, 2: None}
        positions = fed(integers(np.int64, 0, 9, batch, steps), "bt")
        bias = fed(floats(batch, 1, steps, max(totals)), "b_tk")

        typical = grouped_case(*call, whole, do_rotary=1)
        typical.kernel, typical.is_differentiated = "limits shared_heads", steps > 1
        yield typical
        yield grouped_case(*call, whole | packed, do_rotary=1, rotary_interleaved=1, scale=0.2)
        yield grouped_case(*call, whole | {9: positions}, do_rotary=1)
        yield grouped_case(*call, {}, local_window_size=2)
        yield grouped_case(*call, {}, causal=0)
        yield grouped_case(*call, {10: bias}, softcap=1.5)
        yield grouped_case(*call, {}, smooth_softmax=1)
        with_sinks = grouped_case(*call, {11: floats(HEADS)})
        with_sinks.is_differentiated = steps == 3
        yield with_sinks
        yield grouped_case(*call, {}, qk_output=1)
        yield grouped_case(*call, {}, qk_output=2)
    yield grouped_case([4, 4], 4, 0, {3: None, 4: None})
    sliding: dict[str, Any] = {"local_window_size": 3, "sliding_window_cache": 1}
    for call in [([3], 3, 3), ([9, 9], 9, 3), ([7, 4], 1, 3), ([11], 4, 5)]:
        yield grouped_case(*call, {}, **sliding)
    for call in [([1], 1, 5), ([6, 6], 6, 5), ([6, 10], 1, 5), ([9], 5, 5)]:
        # These leave rows of their caches unused, whose values are not specified.
        yield replace(grouped_case(*call, {}, **sliding), compared=1)
    yield replace(grouped_case([5, 7], 2, 5, {}), refusal="only a batch of one")
    yield grouped_case([5, 7], 2, 9, {16: fed(np.array([2, 2], np.int32), "b")})
    quantised = grouped_case([1], 1, 0, {}, k_quant_type="PER_TENSOR")
    yield replace(quantised, refusal="`k_quant_type`")


def rotary_cases() -> Iterator[Case]:
    op = RUNTIME + "RotaryEmbedding"
    for batch, steps, _ in SIZES[:2]:
        joined, split = floats(batch, steps, HIDDEN), floats(batch, HEADS, steps, WIDTH)
        for x in [fed(joined, "bt"), fed(split, "b_t")]:
            each = fed(integers(np.int64, 0, 20, batch, steps), "bt")
            for positions in [each, fed(np.array([3]))]:
                inputs: list[Input] = [x, positions, *tables(WIDTH // 2)]
                yield Case(op, inputs, {"scale": 2.0}, is_differentiated=steps > 1)
                partial = {"interleaved": 1, "num_heads": HEADS, "rotary_embedding_dim": 6}
                yield Case(op, [x, positions, *tables(3)], partial)
            positions = fed(integers(np.int64, 0, 20, 3, batch, steps), "_bt")
            for layout in [0, 1]:
                sections = {"mrope_section": [4, 2, 2], "mrope_layout": layout, "scale": 1.5}
                sections |= {"interleaved": layout, "num_heads": HEADS}
                inputs = [x, positions, *tables(WIDTH // 2)]
                yield Case(RUNTIME + "MRotaryEmbedding", inputs, sections)


def linear_cases() -> Iterator[Case]:
    for batch, steps, past in SIZES:
        for rule, query_heads, decay_width in [
            ("linear", 2, 0),
            ("gated", 4, 6),
            ("delta", 1, 0),
            ("gated_delta", 2, 2),
        ]:
            widths = [3 * query_heads, 3 * min(query_heads, 2), 8]
            inputs: list[Input] = [fed(floats(batch, steps, n, scale=0.5), "bt") for n in widths]
            inputs.append(fed(floats(batch, 2, 3, 4), "b") if past else None)
            decay = fed(-np.abs(floats(batch, steps, decay_width)), "bt")
            inputs.append(decay if decay_width else None)
            inputs.append(fed(floats(batch, steps, 2), "bt") if "delta" in rule else None)
            attributes = {"update_rule": rule, "q_num_heads": query_heads, "kv_num_heads": 2}
            op = RUNTIME + "LinearAttention"
            yield Case(op, inputs, attributes, outputs=2, is_differentiated=steps == 3)


def cases() -> Iterator[Case]:
    for group in [packed_cases, multi_head_cases, grouped_cases, rotary_cases, linear_cases]:
        yield from group()
