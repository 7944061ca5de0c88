"""Compares single ONNX ops with ONNX Runtime, and their gradients with finite differences.

`python onnx_operators.py [REGEX OF OPS]` runs the cases of `onnx_cases`: ONNX Runtime's own ops,
the forms of old opsets, and standard ops that ONNX's node cases try at only one size.
"""

import argparse
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from common import Arrays, Refusal, command, compare, run
from onnx_cases import all_cases
from onnx_cases.case import Case

#: Of the finite differences, which are taken in f64.
STEP = 1e-6
GRADIENT_TOLERANCE = 1e-5


def expected_results(case: Case, model: onnx.ModelProto, feeds: Arrays) -> Arrays:
    names = [it.name for it in model.graph.output]
    if case.uses_reference:
        results = ReferenceEvaluator(model).run(None, feeds)
    else:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return dict(zip(names, map(np.asarray, results), strict=True))


def check_gradients(case: Case, first_result: np.ndarray, path: Path) -> None:
    """Compares the slope of a weighted sum of the first result along a random direction."""
    random = np.random.default_rng(0)
    model, feeds = case.model(in_f64=True)
    weights = random.standard_normal(first_result.shape)
    model.graph.initializer.append(numpy_helper.from_array(weights, "weights"))
    model.graph.node.append(helper.make_node("Mul", ["y0", "weights"], ["loss"]))
    onnx.save(model, path)

    floats = [name for name, it in feeds.items() if it.dtype == np.float64]
    direction = {name: random.standard_normal(feeds[name].shape) for name in floats}
    fetches = [f"--fetch={name}@GRAD" for name in floats]
    found = run(path, feeds, "--threads=1", "--backward=loss", *fetches)
    slope = sum((found[f"{name}@GRAD"] * direction[name]).sum() for name in floats)

    def loss(step: float) -> float:
        moved = {name: np.asarray(feeds[name] + step * direction[name]) for name in floats}
        return float(run(path, feeds | moved, "--threads=1", "--fetch=loss")["loss"].sum())

    difference = (loss(STEP) - loss(-STEP)) / (2 * STEP)
    compare("the slope", np.array(slope), np.array(difference), GRADIENT_TOLERANCE)


def check(case: Case, path: Path) -> None:
    model, feeds = case.model()
    onnx.save(model, path)
    if case.refusal:
        try:
            run(path, feeds, "--threads=1")
        except Refusal as refusal:
            assert case.refusal in str(refusal), str(refusal)
            return
        raise AssertionError("it is not refused")
    expected = expected_results(case, model, feeds)
    actual = run(path, feeds, "--threads=1")
    for name, result in list(expected.items())[: case.compared]:
        compare(name, actual[name], result, case.tolerance)
    if case.kernel:
        text = command("show", path, "--optimized")
        assert case.kernel in text, f"the optimised program has no `{case.kernel}`"
    if case.is_differentiated:
        check_gradients(case, expected["y0"], path)


def failure_of(case: Case) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            check(case, Path(folder, "model.onnx"))
        except Exception as failure:
            why = " ".join(str(failure).split())[:400]
            return f"{case}\n    {type(failure).__name__}: {why}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--jobs", type=int, default=2, help="how many cases run at a time")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    cases = [
        case for case in all_cases() if any(re.search(it, case.op) for it in arguments.patterns)
    ]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = [failure for failure in pool.map(failure_of, cases) if failure]
    print(*failures, f"{len(cases) - len(failures)} of {len(cases)} cases pass", sep="\n")
    sys.exit(bool(failures) or not cases)


if __name__ == "__main__":
    main()
