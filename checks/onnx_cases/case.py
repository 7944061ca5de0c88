"""A model of one node, and random inputs for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from common import TOLERANCE, Arrays

RANDOM = np.random.default_rng(0)
RUNTIME = "com.microsoft."


@dataclass
class Fed:
    """An input of the model. Any other array is an initializer."""

    array: NDArray
    #: Its declared sizes, of which the names are open.
    sizes: Sequence[str | int]


Input = Fed | NDArray | None


def floats(*shape: int, scale: float = 1.0) -> NDArray:
    return np.asarray(scale * RANDOM.standard_normal(shape), np.float32)


def integers(dtype: Any, low: int, high: int, *shape: int) -> NDArray:
    """From `low` up to `high`, which is left out."""
    return np.asarray(RANDOM.integers(low, high, shape), dtype)


def longs(*values: int) -> NDArray:
    return np.array(values, np.int64)


def fed(array: NDArray, names: str = "") -> Fed:
    """`names` has a letter for each of the first axes that is open, and `_` for a fixed one."""
    letters = names.ljust(array.ndim, "_")
    return Fed(array, [n if it == "_" else it for it, n in zip(letters, array.shape, strict=True)])


@dataclass
class Case:
    #: With its domain, unless that is the standard one.
    op: str
    inputs: Sequence[Input]
    attributes: dict[str, Any] = field(default_factory=dict)
    #: The number of outputs, or the places of those that are named.
    outputs: int | Sequence[int] = 1
    opset: int = 21
    tolerance: float = TOLERANCE
    is_differentiated: bool = False
    #: How many of the outputs are compared, if not all.
    compared: int | None = None
    #: What the optimised program must have.
    kernel: str = ""
    #: Whether ONNX's reference gives the results, since ONNX Runtime lacks this form.
    uses_reference: bool = False
    #: What the error must say, if the case is to be refused.
    refusal: str = ""

    def __str__(self) -> str:
        arrays = [it.array if isinstance(it, Fed) else it for it in self.inputs]
        shapes = " ".join("-" if it is None else str(list(it.shape)) for it in arrays)
        attributes = {key: it for key, it in self.attributes.items() if key != "body"}
        return f"{self.op} of opset {self.opset} {attributes} {shapes}"

    def model(self, in_f64: bool = False) -> tuple[onnx.ModelProto, Arrays]:
        """The model and its feeds. In f64, all floats are fed."""
        names = ["" if it is None else f"x{place}" for place, it in enumerate(self.inputs)]
        feeds, declared, stored = {}, [], []
        for name, given in zip(names, self.inputs, strict=True):
            if given is None:
                continue
            array = given.array if isinstance(given, Fed) else given
            is_widened = in_f64 and array.dtype == np.float32
            if not (is_widened or isinstance(given, Fed)):
                stored.append(numpy_helper.from_array(array, name))
                continue
            feeds[name] = array.astype(np.float64) if is_widened else array
            dtype = helper.np_dtype_to_tensor_dtype(feeds[name].dtype)
            sizes = given.sizes if isinstance(given, Fed) else array.shape
            declared.append(helper.make_tensor_value_info(name, dtype, sizes))

        places = range(self.outputs) if isinstance(self.outputs, int) else self.outputs
        outputs = [f"y{place}" if place in places else "" for place in range(max(places) + 1)]
        domain, _, op = self.op.rpartition(".")
        node = helper.make_node(op, names, outputs, domain=domain, **self.attributes)
        results = [onnx.ValueInfoProto(name=name) for name in outputs if name]
        if op == "MultiHeadAttention" and "y3" in outputs:
            # ONNX Runtime cannot infer the dtype of the scores.
            results[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        graph = helper.make_graph([node], "case", declared, results, stored)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds
