"""Runs ONNX's node cases. Each must pass, or be refused as `onnx_refusals.tsv` says.

`python onnx_nodes.py [--update] [PART OF A NAME]` first downloads the cases to `target/onnx`.
"""

import argparse
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from common import DTYPES, ROOT, Arrays, Refusal, run

# The last release whose wheel has the cases as files.
RELEASE = "onnx==1.22.0"
INSIDE = "onnx/backend/test/data/node"
REFUSALS = Path(__file__).with_name("onnx_refusals.tsv")
# Their results depend on a generator, so only dtypes and shapes are compared.
RANDOM = ("test_bernoulli", "test_training_dropout")
# Their stored results were computed in f32, with errors above the tolerance where they should be 0.
INEXACT = ("test_dft_inverse",)


def download() -> Path:
    folder = ROOT / "target/onnx"
    if not (folder / INSIDE).is_dir():
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, RELEASE], check=True)
        with zipfile.ZipFile(next(folder.glob("onnx-*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(INSIDE)])
    return folder / INSIDE


def is_plain(graph: onnx.GraphProto) -> bool:
    """Whether it has only real tensors of 8 to 64 bits, and no sequences or optionals."""
    plain = [dtype for dtype in DTYPES.values() if dtype.kind != "c"]
    codes = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in plain}
    edges = all(
        value.type.tensor_type.elem_type in codes for value in [*graph.input, *graph.output]
    )
    return edges and not any("Optional" in node.op_type for node in graph.node)


def read(case: Path, side: str, values: list[onnx.ValueInfoProto]) -> Arrays:
    paths = [case / f"test_data_set_0/{side}_{index}.pb" for index in range(len(values))]
    return {
        value.name: onnx.numpy_helper.to_array(onnx.load_tensor(path))
        for value, path in zip(values, paths, strict=True)
    }


def expected_results(case: Path, model: onnx.ModelProto, feeds: Arrays) -> Arrays:
    stored = read(case, "output", list(model.graph.output))
    if not case.name.startswith(INEXACT):
        return stored
    wide = {name: it.astype(float) if it.dtype.kind == "f" else it for name, it in feeds.items()}
    exact = ReferenceEvaluator(model).run(None, wide)
    return {
        name: np.asarray(it, stored[name].dtype) for name, it in zip(stored, exact, strict=True)
    }


def outcome(case: Path) -> tuple[str, str]:
    model = onnx.load(case / "model.onnx")
    if not is_plain(model.graph):
        return "skipped", ""
    try:
        feeds = read(case, "input", list(model.graph.input))
        results = run(case / "model.onnx", feeds, "--threads", "1")
        for name, expected in expected_results(case, model, feeds).items():
            actual = results[name]
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
                f"{name} is {actual.dtype}{actual.shape}"
            )
            if case.name.startswith(RANDOM) and "zero_ratio" not in case.name:
                continue
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                relative = 2**-6 if expected.dtype == DTYPES["BF16"] else 1e-3
                np.testing.assert_allclose(
                    actual.astype(float), expected.astype(float), relative, 1e-7
                )
    except Refusal as refusal:
        lines = str(refusal).split("model.onnx: ")[-1].splitlines()
        reasons = lines[1:] if lines[0].endswith("what is not supported") else lines[:1]
        return "refused", "; ".join(reason.strip() for reason in reasons)
    except (AssertionError, RuntimeError) as failure:
        return "failed", " ".join(str(failure).split())[:300]
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="rewrite the list of refusals")
    parser.add_argument("part", nargs="?", default="")
    arguments = parser.parse_args()
    cases = sorted(case for case in download().iterdir() if arguments.part in case.name)
    with ThreadPoolExecutor(2) as pool:
        outcomes = dict(zip((case.name for case in cases), pool.map(outcome, cases), strict=True))
    if arguments.update:
        REFUSALS.write_text(
            "".join(
                f"{name}\t{why}\n" for name, (kind, why) in outcomes.items() if kind == "refused"
            )
        )
    expected = dict(line.split("\t") for line in REFUSALS.read_text().splitlines())
    surprises = {name: it for name, it in outcomes.items() if it[1] != expected.get(name, "")}
    for name, (kind, why) in surprises.items():
        print(name, kind, why)
    kinds = [kind for kind, _ in outcomes.values()]
    print(", ".join(f"{kinds.count(kind)} {kind}" for kind in ["passed", "refused", "failed"]))
    sys.exit(bool(surprises) or "passed" not in kinds)


if __name__ == "__main__":
    main()
