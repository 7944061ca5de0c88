"""Compares control flow and open sizes with ONNX Runtime, and their gradients with differences.

Each model is converted once, without example feeds, and must then serve all its runs.
`python onnx_control.py [PART OF A NAME]`
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from numpy.typing import NDArray

from common import TOLERANCE, Arrays, Refusal, command, compare, run

RANDOM = np.random.default_rng(0)
STORED: Arrays = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "three": np.array(3),
    "first": np.array(0),
    "last": np.array(-1),
    "yes": np.array(True),
    "endless": np.array(2**63 - 1),
    "half": np.array(0.5, np.float32),
    "w": RANDOM.standard_normal((3, 3)).astype(np.float32),
    "kernel": RANDOM.standard_normal((3, 2, 3, 2)).astype(np.float32),
}


@dataclass
class Case:
    name: str
    #: In ONNX's text form. It may use any of `STORED`. An output `loss` is differentiated for `w`.
    graph: str
    runs: list[Arrays]
    opset: int = 19
    #: Whether no one program serves all runs, so that each is imported for its own feeds.
    is_specialised: bool = False

    def model(self, stored: Arrays) -> onnx.ModelProto:
        header = f'<ir_version: 9, opset_import: ["": {self.opset}]> g '
        model = onnx.parser.parse_model(header + self.graph)
        used = (name for name in stored if name in self.graph)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(stored[it], it) for it in used)
        return model


def noise(*shape: int) -> NDArray:
    return RANDOM.standard_normal(shape).astype(np.float32)


def either(**feeds: NDArray) -> list[Arrays]:
    return [feeds | {"c": np.array(truth)} for truth in (True, False)]


def rounds(*counts: int, **feeds: NDArray) -> list[Arrays]:
    return [feeds | {"m": np.array(count)} for count in counts]


LOSS = "loss = ReduceSumSquare<keepdims=0>(y)"


def branches() -> Iterator[Case]:
    yield Case(
        "if with a cache",
        f"""(float[s, 3] x, float[p, 3] past, bool c)
            => (float[?, ?] y, float[?, ?] k, float loss) {{
            h = MatMul(x, w)
            all, k = If(c)<
                then_branch = a() => (float[?, ?] a1, float[?, ?] a2) {{
                    a1 = Concat<axis=0>(past, h) a2 = Constant<value=float[0, 1] {{}}>() }},
                else_branch = b() => (float[?, ?] b1, float[?, ?] b2) {{ b1 = Tanh(h)
                b2 = Neg(x) }}>
            y = Softmax<axis=0>(all) {LOSS} }}""",
        either(x=noise(2, 3), past=noise(4, 3)) + either(x=noise(1, 3), past=noise(0, 3)),
    )
    yield Case(
        "if with a size from inside",
        f"""(float[n, 3] x, bool c) => (float[?, ?] y, float loss) {{
            y = If(c)<
                then_branch = a() => (float[?, ?] a1) {{
                    top = ReduceMax<keepdims=0>(x, one) keep = Greater(top, half)
                    kept = Compress<axis=0>(x, keep) a1 = MatMul(kept, w) }},
                else_branch = b() => (float[?, ?] b1) {{ b1 = Slice(w, zero, two) }}> {LOSS} }}""",
        either(x=noise(7, 3)) + either(x=-np.ones((2, 3), np.float32)),
    )
    yield Case(
        "if with sequences of two lengths",
        """(float[n] x, bool c) => (float[?] y) {
            list = SequenceConstruct(x)
            chosen = If(c)<
                then_branch = a() => (seq(float[?]) a1) { t = Tanh(x)
                a1 = SequenceInsert(list, t) },
                else_branch = b() => (seq(float[?]) b1) { b1 = Identity(list) }>
            y = ConcatFromSequence<axis=0>(chosen) }""",
        either(x=noise(4)),
    )
    chain = "y0 = Identity(x)"
    for depth in range(1, 17):
        chain = f"""k{depth} = Constant<value=int64[1] {{{depth}}}>() c{depth} = Equal(m, k{depth})
            y{depth} = If(c{depth})<
                then_branch = a() => (float[?] t{depth}) {{ t{depth} = Tile(x, k{depth}) }},
                else_branch = b() => (float[?] y{depth - 1}) {{ {chain} }}>"""
    yield Case(
        "if in a long chain",
        f"(float[n] x, int64 m) => (float[?] y16) {{ {chain} }}",
        rounds(0, 3, 16, x=noise(2)),
    )
    yield Case(
        "if with two ranks by an input",
        """(float[n, 3] x, bool c) => (float[] y) {
            y = If(c)<
                then_branch = a() => (float[] a1) { a1 = ReduceSum<keepdims=0>(x, zero) },
                else_branch = b() => (float[] b1) { b1 = Tanh(x) }> }""",
        either(x=noise(2, 3)),
        is_specialised=True,
    )
    yield Case(
        "if with a branch that fits other sizes",
        """(float[n, k] x) => (float[] y) {
            k = Shape<start=1>(x) c = Equal(k, one)
            column = If(c)<
                then_branch = a() => (float[] a1) { s = Squeeze(x, one) a1 = Relu(s) },
                else_branch = b() => (float[] b1) { b1 = Tanh(x) }>
            y = Softmax(column) }""",
        [{"x": noise(3, 1)}, {"x": noise(3, 2)}],
        is_specialised=True,
    )


def loops() -> Iterator[Case]:
    step = "body = step(int64 i, bool go"
    yield Case(
        "loop that stacks a size from inside",
        f"""(float[n, 3] x, int64 m) => (float[?, ?, ?] y, float loss) {{
            y = Loop(m, "")<{step}) => (bool on, float[?, ?] out) {{
                on = Identity(go) start = Unsqueeze(i, zero) end = Add(start, two)
                frame = Slice(x, start, end) out = MatMul(frame, w) }}> {LOSS} }}""",
        rounds(1, 4, x=noise(6, 3)),
    )
    grow = """mean = ReduceMean(rows, zero) mixed = MatMul(mean, w) row = Tanh(mixed)
        longer = Concat<axis=0>(rows, row)"""
    yield Case(
        "loop that grows up to a limit",
        f"""(float[n, 3] x, int64 m) => (float[?, ?] y, float loss) {{
            y = Loop(m, yes, x)<{step}, float[?, 3] rows) => (bool on, float[?, 3] longer) {{
                on = Identity(go) {grow} }}> {LOSS} }}""",
        rounds(0, 1, 5, x=noise(2, 3)),
    )
    for limit in ('""', "endless"):
        yield Case(
            f"loop that grows until its data stop it, with the limit {limit}",
            f"""(float[n, 3] x, float bar) => (float[?, ?] y) {{
                y = Loop({limit}, yes, x)<{step}, float[?, 3] rows)
                    => (bool on, float[?, 3] longer) {{
                    {grow} sizes = Abs(longer) total = ReduceSum<keepdims=0>(sizes)
                    on = Less(total, bar) }}> }}""",
            [{"x": noise(2, 3), "bar": np.array(bar, np.float32)} for bar in (0, 20, 700)],
        )
    yield Case(
        "loop that grows by ever more, and shrinks",
        f"""(float[n, 3] x, int64 m) => (float[?, ?] y, float[?] rest) {{
            minus = Unsqueeze(last, zero) flat = Reshape(x, minus)
            y, rest = Loop(m, yes, x, flat)<{step}, float[?, ?] a, float[?] b)
                => (bool on, float[?, ?] a2, float[?] b2) {{
                on = Identity(go) t = Tanh(a) a2 = Concat<axis=1>(a, t)
                far = Unsqueeze(endless, zero)
                b2 = Slice(b, one, far) }}> }}""",
        rounds(0, 2, 9, x=noise(2, 3)),
    )
    yield Case(
        "loop that appends to a sequence",
        f"""(float[t, n, 3] x, float[n, 3] h0) => (float[?, ?, ?] y, float loss) {{
            steps = SplitToSequence<keepdims=0>(x) m = SequenceLength(steps) none = SequenceEmpty()
            h, all = Loop(m, yes, h0, none)<{step}, float[?, 3] a, seq(float[?, 3]) list)
                => (bool on, float[?, 3] a2, seq(float[?, 3]) longer) {{
                on = Identity(go) given = SequenceAt(steps, i) mixed = MatMul(a, w)
                sum = Add(mixed, given) a2 = Tanh(sum) longer = SequenceInsert(list, a2) }}>
            y = ConcatFromSequence<axis=1, new_axis=1>(all) {LOSS} }}""",
        [{"x": noise(t, n, 3), "h0": noise(n, 3)} for t, n in [(1, 1), (5, 2)]],
    )
    yield Case(
        "loop that reads, inserts and erases",
        f"""(float[n, 3] x, int64 m) => (float[?, ?] y, float loss) {{
            start = SequenceConstruct(x, x)
            all = Loop(m, yes, start)<{step}, seq(float[?, 3]) list)
                => (bool on, seq(float[?, 3]) next) {{
                on = Identity(go) end = SequenceAt(list, last) mixed = MatMul(end, w)
                new = Tanh(mixed)
                two_more = SequenceInsert(list, new, i) more = SequenceInsert(two_more, mixed)
                next = SequenceErase(more, first) }}>
            y = ConcatFromSequence<axis=1>(all) {LOSS} }}""",
        rounds(0, 1, 4, x=noise(2, 3)),
    )
    yield Case(
        "loop that counts a sequence from nothing",
        f"""(float[n] x, int64 m) => (float[?] y) {{
            none = SequenceEmpty()
            all = Loop(m, yes, none)<{step}, seq(float[?]) list)
                => (bool on, seq(float[?]) longer) {{
                on = Identity(go) len = SequenceLength(list) start = Unsqueeze(len, zero)
                end = Add(start, two) part = Slice(x, start, end)
                longer = SequenceInsert(list, part) }}>
            y = ConcatFromSequence<axis=0>(all) }}""",
        rounds(1, 3, x=noise(6)),
    )
    yield Case(
        "loop that appends pieces of different sizes",
        f"""(float[n, 3] x) => (float[?, ?] y, float[?] kept, float loss) {{
            pieces = SplitToSequence(x, three) m = SequenceLength(pieces) none = SequenceEmpty()
            all, chosen = Loop(m, "", none, none)<{step}, seq(float[?, 3]) a, seq(float[?]) b)
                => (bool on, seq(float[?, 3]) a2, seq(float[?]) b2) {{
                on = Identity(go) piece = SequenceAt(pieces, i) mixed = MatMul(piece, w)
                t = Softmax<axis=0>(mixed) a2 = SequenceInsert(a, t) large = Greater(piece, half)
                minus = Unsqueeze(last, zero) mask = Reshape(large, minus)
                own = Compress(piece, mask) b2 = SequenceInsert(b, own) }}>
            y = ConcatFromSequence<axis=0>(all) kept = ConcatFromSequence<axis=0>(chosen)
            {LOSS} }}""",
        [{"x": noise(n, 3)} for n in (1, 6, 8)],
    )
    yield Case(
        "loop that its body ends, without a first condition",
        f"""(float[n] x, int64 m) => (float[?] y) {{
            y = Loop(m, "", x)<{step}, float[?] a) => (bool on, float[?] a2) {{
                a2 = Mul(a, half) on = Less(i, three) }}> }}""",
        rounds(2, 9, x=noise(2)),
    )
    yield Case(
        "sequence that is mapped, and indexed by an input",
        """(float[a] x, float[b] z, int64 m) => (float[?] y) {
            list = SequenceConstruct(x, z)
            all = SequenceMap(list)<body = f(float[?] e) => (float[?] s) { s = Softmax(e) }>
            y = SequenceAt(all, m) }""",
        rounds(0, -1, x=noise(2), z=noise(5)),
    )
    yield Case(
        "loop over a few tensors of different shapes",
        f"""(float[a] x, float[b] z) => (float[?] y) {{
            list = SequenceConstruct(x, z) m = SequenceLength(list) none = SequenceEmpty()
            all = Loop(m, yes, none)<{step}, seq(float[?]) done)
                => (bool on, seq(float[?]) longer) {{
                on = Identity(go) own = SequenceAt(list, i) t = Softmax(own)
                longer = SequenceInsert(done, t) }}>
            y = ConcatFromSequence<axis=0>(all) }}""",
        [{"x": noise(2), "z": noise(5)}],
    )
    yield Case(
        "scan of opset 8",
        """(int64[b] lengths, float[b, 3] h0, float[b, t, 3] x)
            => (float[?, ?] h, float[?, ?, ?] y) {
            h, y = Scan(lengths, h0, x)<num_scan_inputs=1, directions=[1],
                body = step(float[3] a, float[3] given) => (float[3] a2, float[3] out) {
                    a2 = Add(a, given) out = Tanh(a2) }> }""",
        [{"lengths": np.array([4, 2]), "h0": noise(2, 3), "x": noise(2, 4, 3)}],
        opset=8,
    )


def open_sizes() -> Iterator[Case]:
    images = [{"x": noise(2, 2, *size)} for size in [(1, 1), (2, 3), (7, 6), (8, 11)]]
    signature = "(float[None, 2, None, None] x) => (float[?, ?, ?, ?] y"
    window = "kernel_shape=[3, 2]"
    for side, strides in itertools.product(["UPPER", "LOWER"], [[2, 2], [3, 1]]):
        same = f'auto_pad="SAME_{side}", strides={strides}'
        for name, node in {
            "convolution": f") {{ y = Conv<{same}>(x, kernel) }}",
            "maximum": f", int64[?, ?, ?, ?] at) {{ y, at = MaxPool<{same}, {window}>(x) }}",
            "mean": f") {{ y = AveragePool<{same}, {window}>(x) }}",
            "padded mean": f") {{ y = AveragePool<{same}, {window}, count_include_pad=1>(x) }}",
            "norm": f") {{ y = LpPool<{same}, {window}>(x) }}",
        }.items():
            yield Case(f"same {name}, {side}, {strides}", signature + node, images)
    scales = [np.array([1, 1, *it], np.float32) for it in [(2, 3), (0.6, 1.7)]]
    for mode in ("nearest", "linear", "cubic"):
        yield Case(
            f"resize by fed scales, {mode}",
            f"""(float[n, 2, h, k] x, float[4] scales) => (float[?, ?, ?, ?] y) {{
                y = Resize<mode="{mode}">(x, "", scales) }}""",
            [image | {"scales": it} for image in images[1:] for it in scales],
        )
    for policy in ("not_larger", "not_smaller"):
        yield Case(
            f"resize to {policy}",
            f"""(float[n, 2, h, k] x, int64[2] box) => (float[?, ?, ?, ?] y) {{
                y = Resize<mode="linear", axes=[2, 3],
                    keep_aspect_ratio_policy="{policy}">(x, "", "", box) }}""",
            [image | {"box": np.array([9, 5])} for image in images],
        )
    yield Case(
        "one name for two sizes",
        "(float[length] a, float[length] b) => (float[?] y) { y = Concat<axis=0>(a, b) }",
        [{"a": noise(2), "b": noise(3)}],
        is_specialised=True,
    )


def runtime(model: onnx.ModelProto, feeds: Arrays) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def slope(case: Case, feeds: Arrays, direction: NDArray) -> float:
    """How fast ONNX Runtime's loss changes as `w` moves in a direction."""
    step = 1e-3
    ahead, behind = (
        runtime(case.model(STORED | {"w": STORED["w"] + sign * step * direction}), feeds)["loss"]
        for sign in (1, -1)
    )
    return float(ahead - behind) / (2 * step)


def check(case: Case, folder: Path) -> None:
    model, path = case.model(STORED), folder / "model.onnx"
    onnx.save(model, path)
    if not case.is_specialised:
        command("convert", path, path.with_suffix(".rill"))
        path = path.with_suffix(".rill")
    for feeds in case.runs:
        actual = run(path, feeds)
        for name, expected in runtime(model, feeds).items():
            compare(name, actual[name], expected, TOLERANCE)
        if "loss" in actual:
            gradient = run(path, feeds, "--backward", "loss", "--fetch", "w@GRAD")["w@GRAD"]
            direction = noise(3, 3)
            expected_slope = slope(case, feeds, direction)
            np.testing.assert_allclose(np.sum(gradient * direction), expected_slope, 1e-2, 1e-2)


def main() -> None:
    part = "".join(sys.argv[1:2])
    cases = [it for it in [*branches(), *loops(), *open_sizes()] if part in it.name]
    failures = 0
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(case, Path(folder))
            except (AssertionError, Refusal, RuntimeError) as failure:
                print(f"{case.name} FAILED: {str(failure)[:1000]}", flush=True)
                failures += 1
    print(f"{len(cases) - failures} of {len(cases)} cases pass")
    sys.exit(failures > 0 or not cases)


if __name__ == "__main__":
    main()
