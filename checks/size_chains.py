"""Random chains of ops that depend on sizes, against ONNX Runtime and PyTorch.

    python checks/size_chains.py [--seeds 300] [--first 0]

Each seed makes an ONNX model, and every fourth a PyTorch module too. It is converted once, and
then run at many sizes from 0 up. Where the other runtime gives a result, rillgraph must give the
same. It may refuse only a run that breaks an assumption which the manual lists.
"""

import argparse
import collections
import contextlib
import logging
import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray

from common import Arrays, Refusal, command, compare, run
from onnx_chains import OnnxChain
from torch_chains import TorchChain

#: Parts of the errors with which a converted model refuses a run that its import left out.
ONNX_ASSUMPTIONS = ("names no axes", "makes a Reshape keep", "a size is negative")
#: How many runs each outcome has had.
Tally = collections.Counter[str]


def inputs(n: int, m: int) -> Arrays:
    x = np.arange(1, 1 + n * 3 * m, dtype=np.float32).reshape(n, 3, m)
    return {"x": x, "z": -np.arange(1, 1 + m, dtype=np.float32)}


def sizes(rng: random.Random) -> Iterator[tuple[int, int]]:
    yield from [(0, rng.randrange(6)), (rng.randrange(1, 6), 0), (1, rng.randrange(1, 4))]
    yield from [(2, rng.randrange(1, 9)), (rng.randrange(3, 9), 1)]
    yield from [(rng.randrange(2, limit), rng.randrange(2, limit)) for limit in (6, 12, 24)]


def runtime(model: bytes | Path) -> Callable[[Arrays], NDArray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    names = [it.name for it in session.get_inputs()]
    return lambda feeds: session.run(["y"], {name: feeds[name] for name in names})[0]


def attempt(compute: Callable[[Arrays], NDArray], feeds: Arrays) -> NDArray | None:
    """The other runtimes raise errors of many classes for sizes that they do not take."""
    try:
        return compute(feeds)
    except Exception:
        return None


def agree(model: Path, feeds: Arrays, expected: NDArray) -> None:
    (actual,) = run(model, feeds, "--threads", "1").values()
    compare(model.name, actual, expected, 1e-5)


def survive(model: Path, feeds: Arrays) -> None:
    """Without a reference any result will do, and so will an error, but not a crash."""
    with contextlib.suppress(Refusal):
        run(model, feeds, "--threads", "1")


def check_onnx(seed: int, folder: Path, tally: Tally) -> None:
    rng = random.Random(seed)
    chain = OnnxChain(rng)
    source, converted, exported = folder / "m.onnx", folder / "m.rill", folder / "back.onnx"
    onnx.save(chain.model(), source)
    runs = [inputs(*it) | {"k": np.array([rng.randrange(-6, 7)])} for it in sizes(rng)]
    try:
        reference = runtime(source)
    except Exception:
        tally["ONNX: invalid models"] += 1
        return
    results = [attempt(reference, feeds) if chain.is_defined(feeds) else None for feeds in runs]
    try:
        command("convert", source, converted)
    except Refusal:
        if all(result is None for result in results):
            tally["ONNX: invalid models"] += 1
            return
        raise
    command("convert", converted, exported)
    after_export = runtime(exported)
    for feeds, expected in zip(runs, results, strict=True):
        if expected is None:
            survive(converted, feeds)
            tally["ONNX: runs without a reference"] += 1
            continue
        try:
            agree(converted, feeds, expected)
        except Refusal as refusal:
            if not any(part in str(refusal) for part in ONNX_ASSUMPTIONS):
                raise
            if "#" in str(refusal):
                tally["ONNX: runs refused for a size that depends on data"] += 1
                continue
            # `run` specialises an ONNX file to its feeds, and so needs no assumption.
            agree(source, feeds, expected)
            tally["ONNX: runs that agree once specialised"] += 1
            continue
        compare("the export", after_export(feeds), expected, 1e-5)
        tally["ONNX: runs that agree"] += 1


def check_torch(seed: int, folder: Path, tally: Tally) -> None:
    rng = random.Random(seed)
    module = TorchChain(rng)

    def through(function: Callable[..., torch.Tensor]) -> Callable[[Arrays], NDArray]:
        return lambda feeds: function(*map(torch.from_numpy, feeds.values())).numpy()

    example = inputs(rng.randrange(7, 14), rng.randrange(7, 14))
    auto = torch.export.Dim.AUTO
    try:
        arguments = tuple(map(torch.from_numpy, example.values()))
        program = torch.export.export(
            module, arguments, dynamic_shapes=({0: auto, 2: auto}, {0: auto})
        )
        torch.export.save(program, folder / "m.pt2")
    except Exception:
        tally["PyTorch: modules that it cannot export"] += 1
        return
    command("convert", folder / "m.pt2", folder / "m.rill")
    guarded = through(program.module())
    n, _, m = example["x"].shape
    for size in [(n, m), (n + 1, m), (n, m + 2), (n + 6, m + 6), *sizes(rng)]:
        feeds = inputs(*size)
        # The exporter's own mistakes at sizes below 2 are not the importer's.
        expected = attempt(guarded, feeds)
        if expected is None:
            expected = attempt(through(module), feeds)
        # Circular padding leaves elements unwritten if it also crops, and those are NaN here.
        if expected is None or np.isnan(expected).any():
            survive(folder / "m.rill", feeds)
            tally["PyTorch: runs without a reference"] += 1
            continue
        try:
            agree(folder / "m.rill", feeds, expected)
            tally["PyTorch: runs that agree"] += 1
        except Refusal:
            # The exporter takes sizes to be at least 2, and has no guard for that.
            if min(size) >= 2 and attempt(guarded, feeds) is not None:
                raise
            tally["PyTorch: runs outside what it exported"] += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    onnxruntime.set_default_logger_severity(4)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)

    tally: Tally = collections.Counter()
    failures = 0
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        for check in [check_onnx, check_torch] if seed % 4 == 0 else [check_onnx]:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    check(seed, Path(folder), tally)
                except Exception as error:
                    failures += 1
                    text = " ".join(str(error).split())[:400]
                    print(
                        f"{check.__name__}, seed {seed}: {type(error).__name__}: {text}", flush=True
                    )
    for outcome, count in sorted(tally.items()):
        print(f"{count:6} {outcome}")
    print(f"{failures:6} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
