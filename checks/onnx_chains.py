"""Random ONNX models of slices, pads, ranges, reshapes and windows, for `size_chains.py`."""

import random

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from common import Arrays

END = 2**63 - 1


class OnnxChain:
    """A model from `x[n, 3, m]`, `z[m]` and the integer `k` to `y`.

    `current` has three axes throughout. A size is the name of a vector of one integer.
    """

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.nodes: list[onnx.NodeProto] = []
        #: Sizes that must not be negative for ONNX to define the result, with their node counts.
        self.preconditions: list[tuple[str, int]] = []
        self.current = "x" if rng.random() < 0.8 else self.table()
        steps = [self.slice] * 4 + [self.pad] * 3 + [self.reshape] * 2
        steps += [self.range, self.window, self.add_slices, self.join, self.fill]
        for _ in range(rng.randint(1, 4)):
            self.current = rng.choice(steps)(rng.randrange(3))
        last = self.add("Squeeze", self.current) if rng.random() < 0.1 else self.current
        self.nodes.append(helper.make_node("Identity", [last], ["y"]))

    def model(self, output: str = "y", node_count: int | None = None) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, "m"]),
            helper.make_tensor_value_info("z", TensorProto.FLOAT, ["m"]),
            helper.make_tensor_value_info("k", TensorProto.INT64, [1]),
        ]
        outputs = [helper.make_empty_tensor_value_info(output)]
        graph = helper.make_graph(self.nodes[:node_count], "chain", inputs, outputs)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def is_defined(self, feeds: Arrays) -> bool:
        """Whether the preconditions hold. ONNX Runtime does not check them all, and may crash."""
        for size, node_count in self.preconditions:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads = 1
            model = self.model(size, node_count).SerializeToString()
            try:
                if onnxruntime.InferenceSession(model, options).run(None, feeds)[0][0] < 0:
                    return False
            except Exception:
                return False
        return True

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op, inputs, [name], None, None, None, None, **attributes)
        )
        return name

    def constant(self, *numbers: int) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))

    def floats(self, *shape: int) -> str:
        values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 0.5
        return self.add("Constant", value=numpy_helper.from_array(values))

    def table(self) -> str:
        return self.floats(self.rng.randint(1, 9), 3, self.rng.randint(4, 16))

    def length(self, axis: int, of: str | None = None) -> str:
        return self.add("Shape", of or self.current, start=axis, end=axis + 1)

    def require(self, *sizes: str) -> None:
        least = self.add("Min", *sizes)
        self.preconditions.append((least, len(self.nodes)))

    def size(self, depth: int | None = None) -> str:
        """A random expression in the sizes, which may be negative."""
        rng = self.rng
        depth = rng.choice([0, 0, 1, 1, 2, 2, 3]) if depth is None else depth
        if depth == 0:
            return rng.choices(
                [
                    lambda: self.constant(rng.randint(-9, 12)),
                    lambda: self.length(rng.randrange(3)),
                    lambda: self.length(0, rng.choice(["x", "z"])),
                    lambda: "k",
                ],
                [8, 4, 6, 1],
            )[0]()
        a = self.size(depth - 1)
        op = rng.choice(
            [
                "Add",
                "Sub",
                "Sub",
                "Sub",
                "Mul",
                "Div",
                "Div",
                "Mod",
                "Min",
                "Max",
                "Neg",
                "Abs",
                "Where",
            ]
        )
        if op in ("Neg", "Abs"):
            return self.add(op, a)
        if op == "Mul":
            return self.add(op, a, self.constant(rng.choice([-2, -1, 2])))
        if op in ("Div", "Mod"):
            by = self.constant(rng.choice([-3, -2, 2, 2, 3, 4]))
            if rng.random() < 0.2:
                by = self.add("Add", self.length(0, "z"), self.constant(1))
            return self.add(op, a, by, **({"fmod": rng.randrange(2)} if op == "Mod" else {}))
        b = self.size(rng.randrange(depth))
        if op == "Where":
            test = self.add(rng.choice(["Less", "Equal", "GreaterOrEqual"]), a, b)
            return self.add(op, test, self.size(0), self.size(0))
        return self.add(op, *rng.sample([a, b], 2))

    def slice(self, axis: int) -> str:
        step = self.rng.choice([1, 1, 1, 1, 2, 3, -1, -2])
        far = self.rng.choice([END, 2**31 - 1, 10**9])
        first, beyond = (0, far) if step > 0 else (-1, -far)
        start = self.constant(first) if self.rng.random() < 0.25 else self.size()
        end = self.constant(beyond) if self.rng.random() < 0.35 else self.size()
        return self.add("Slice", self.current, start, end, self.constant(axis), self.constant(step))

    def pad(self, axis: int) -> str:
        mode = self.rng.choice(["constant", "constant", "edge", "reflect", "wrap"])
        amounts = [self.constant(0) if self.rng.random() < 0.2 else self.size() for _ in range(2)]
        cuts = [self.add("Min", amount, self.constant(0)) for amount in amounts]
        kept = self.add("Add", self.length(axis), self.add("Add", *cuts))
        if mode == "constant":
            self.require(kept)
        else:
            # A border needs an element to repeat, and ONNX Runtime pads no empty tensor with one.
            count = self.add("Reshape", self.add("Size", self.current), self.constant(1))
            spare = self.add("Sub", self.add("Min", kept, count), self.constant(1))
            reaches = [self.add("Sub", spare, it) for it in amounts] if mode != "edge" else []
            self.require(spare, *reaches)
        pads = self.add("Concat", *amounts, axis=0)
        return self.add("Pad", self.current, pads, "", self.constant(axis), mode=mode)

    def reshape(self, axis: int) -> str:
        rng = self.rng
        sizes = [self.length(it) for it in rng.sample(range(3), 3)]
        if rng.random() < 0.4:
            sizes[:2] = [self.add("Mul", *sizes[:2]), self.constant(1)]
        if rng.random() < 0.6:
            sizes[axis] = self.constant(-1)
            others = [
                lambda: self.constant(0),
                lambda: self.length(0, "z"),
                lambda: self.add("Max", "k", self.constant(0)),
            ]
            if rng.random() < 0.5:
                sizes[axis - 1] = rng.choice(others)()
            # Beside a size of 0, ONNX leaves open what -1 stands for.
            count = self.add("Reshape", self.add("Size", self.current), self.constant(1))
            self.require(self.add("Sub", count, self.constant(1)))
        elif rng.random() < 0.3:
            sizes[axis] = self.add(
                "Where", self.add("Less", "k", sizes[0]), self.constant(-1), sizes[axis]
            )
        shape = self.add("Concat", *sizes, axis=0)
        return self.add("Reshape", self.current, shape, allowzero=int(rng.random() < 0.2))

    def beside(self, axis: int, vector: str) -> str:
        """Appends a vector along an axis, repeated along the others."""
        column = self.add(
            "Unsqueeze", vector, self.constant(*(it for it in range(3) if it != axis))
        )
        sizes = [self.constant(1) if it == axis else self.length(it) for it in range(3)]
        block = self.add("Expand", column, self.add("Concat", *sizes, axis=0))
        return self.add("Concat", self.current, block, axis=axis)

    def range(self, axis: int) -> str:
        step = self.constant(self.rng.choice([1, 1, 2, 3, -1, -2]))
        scalars = [
            self.add("Squeeze", it, self.constant(0)) for it in (self.size(), self.size(), step)
        ]
        return self.beside(
            axis, self.add("Cast", self.add("Range", *scalars), to=TensorProto.FLOAT)
        )

    def fill(self, axis: int) -> str:
        return self.beside(axis, self.add("ConstantOfShape", self.size()))

    def window(self, axis: int) -> str:
        """Convolves the last axis, whichever is asked for."""
        size, stride, padding = (
            self.rng.randint(1, 3),
            self.rng.randint(1, 3),
            self.rng.randint(0, 1),
        )
        images = self.add("Unsqueeze", self.current, self.constant(1))
        room = self.add("Add", self.length(2), self.constant(2 * padding - size))
        self.require(room, *(self.add("Sub", self.length(it), self.constant(1)) for it in (1, 2)))
        options = {"strides": [1, stride], "pads": [0, padding, 0, padding]}
        result = self.add("Conv", images, self.floats(1, 1, 1, size), **options)
        return self.add("Squeeze", result, self.constant(1))

    def add_slices(self, axis: int) -> str:
        """Broadcasts two slices, which are often equally long, or of one element."""
        bounds = [(1, END), (0, -1), (0, 1), (-1, END), (0, END), (0, 5), (2, END), (0, -2)]
        parts = [
            self.add(
                "Slice", self.current, self.constant(start), self.constant(end), self.constant(axis)
            )
            for start, end in self.rng.sample(bounds, 2)
        ]
        return self.add("Add", *parts)

    def join(self, axis: int) -> str:
        return self.add("Concat", self.slice(axis), self.slice(axis), axis=axis)
