"""What the checks share: calling the `rillgraph` command on arrays, and comparing results."""

import importlib.util
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

Arrays = dict[str, NDArray]

ROOT = Path(__file__).parent.parent
COMMAND = os.environ.get("RILLGRAPH", str(ROOT / "target/release/rillgraph"))
#: For floats of 32 bits, as `compare` measures it.
TOLERANCE = 1e-4
# The `safetensors` package has no bf16 for NumPy, and `.npz` has none at all.
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    **{
        f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits // 8}")
        for kind in "IU"
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
}


class Refusal(Exception):
    """The command has ended with an error message. Any other failure is a crash."""


def command(*arguments: str | Path) -> str:
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=600)
    if done.returncode == 1:
        raise Refusal(done.stderr.strip())
    if done.returncode != 0:
        raise RuntimeError(f"status {done.returncode}: {done.stderr}")
    return done.stdout


def save(path: Path, arrays: Arrays) -> None:
    header, data = {}, bytearray()
    for name, array in arrays.items():
        dtype = next(key for key, known in DTYPES.items() if known == array.dtype)
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def load(path: Path) -> Arrays:
    contents = path.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:start])
    header.pop("__metadata__", None)

    def array(dtype: str, shape: list[int], data_offsets: list[int]) -> NDArray:
        data = contents[start + data_offsets[0] : start + data_offsets[1]]
        return np.frombuffer(data, DTYPES[dtype]).reshape(shape)

    return {name: array(**entry) for name, entry in header.items()}


def run(model: Path, feeds: Arrays, *options: str) -> Arrays:
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "feeds"), Path(folder, "results.safetensors")
        save(given, feeds)
        command("run", model, "--feed", given, "--out", results, *options)
        return load(results)


@dataclass
class Description:
    #: With their types.
    inputs: dict[str, str]
    parameters: list[str]
    outputs: list[str]


def describe(model: Path) -> Description:
    graph = json.loads(command("show", model, "--format", "json"))
    params = graph["params"]
    return Description(
        {it["name"]: it["type"] for it in params if it["kind"] == "input"},
        [it["name"] for it in params if it["kind"] == "parameter"],
        graph["outputs"],
    )


def run_onnx(model: Path, feeds: Arrays) -> Arrays:
    """Has ONNX check a model, and ONNX Runtime run it on those feeds that it takes."""
    onnx.checker.check_model(model, full_check=True)
    return run_unchecked_onnx(model, feeds)


def run_unchecked_onnx(model: Path, feeds: Arrays) -> Arrays:
    """Has ONNX Runtime run a model, which may have its own ops, on the feeds that it takes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options)
    results = session.run(None, {it.name: feeds[it.name] for it in session.get_inputs()})
    return {it.name: result for it, result in zip(session.get_outputs(), results, strict=True)}


def load_source(path: Path) -> Any:
    """The module of generated PyTorch source, with its weights."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.load()


def compare(name: str, actual: NDArray, expected: NDArray, tolerance: float) -> float:
    """Gives the greatest error, over one more than the greatest finite element."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        )
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, name)
        return 0.0
    is_finite = np.isfinite(expected)
    scale = 1 + float(np.abs(expected[is_finite]).max(initial=0))
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=name)
    return float(np.abs(actual[is_finite] - expected[is_finite]).max(initial=0)) / scale
