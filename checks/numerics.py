"""Compares PyTorch's operators, on extreme values and in each dtype, with their import and exports.

`python numerics.py [PART OF A CASE]` takes the lines of `numerics.txt`. Unlike the other checks, it
holds each element to a relative tolerance, so it notices a wrong tail.
"""

import argparse
import math
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from common import Refusal, command, describe, load_source, run, run_onnx

#: Relative tolerances, by the dtype of the inputs or of the result, whichever is the coarser.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-12}
USUAL_TOLERANCE = 2e-5


def extremes(dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        finite = [0, 3 + 4j, -1j, -2, 1e30 - 1e30j, 1e-30j]
        return torch.tensor([*finite, complex(1, math.inf), complex(-math.inf, 1), math.nan])
    if dtype.is_floating_point:
        sizes = [0, 1e-20, 1e-8, 1e-3, 0.3, 0.5, 1, 1.4, 1.6, 2, 2.5, 4, 9, 20, 80, 1e3, 2**13, 1e8]
        sizes += [1e30, math.inf]
        return torch.tensor([*sizes, *(-float(size) for size in sizes), math.nan], dtype=dtype)
    limits = torch.iinfo(dtype)
    small = [-7, -3, -1, 0, 1, 2, 3, 7, limits.bits - 2, limits.bits - 1, limits.bits]
    ends = [limits.min, limits.min + 1, limits.max // 3, limits.max - 1, limits.max]
    return torch.tensor([it for it in small + ends if it >= limits.min], dtype=dtype)


def inputs(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The extreme values, and ordinary positive ones with many ties. NumPy has bf16 only as f32."""
    torch.manual_seed(0)
    ordinary = torch.randint(1, 9, (2, 4, 5, 7)) / (8 if dtype.is_floating_point else 1)
    if dtype.is_complex:
        ordinary = ordinary + 1j * ordinary.flip(-1)
    fed = torch.float32 if dtype == torch.bfloat16 else dtype
    return extremes(dtype).to(fed), (ordinary > 4 if dtype == torch.bool else ordinary.to(fed))


class Cases(nn.Module):
    """Gives a list of results for each of some expressions."""

    def __init__(self, lines: list[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.lines, self.dtype = lines, dtype

    def forward(self, x: Tensor, m: Tensor) -> list[list[Tensor]]:
        x, m = x.to(self.dtype), m.to(self.dtype)
        names = {
            "torch": torch,
            "F": nn.functional,
            "inf": math.inf,
            "x": x,
            "y": x[:, None],
            "m": m,
        }
        results = [eval(f"({line})", names) for line in self.lines]
        lists = [list(it) if isinstance(it, tuple | list) else [it] for it in results]
        return [
            [it.float() if it.dtype == torch.bfloat16 else it.clone() for it in own]
            for own in lists
        ]


def mismatch(actual: NDArray, expected: Tensor, dtype: torch.dtype) -> str | None:
    wanted = expected.numpy()
    if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
        return f"{actual.dtype}{actual.shape}, not {wanted.dtype}{wanted.shape}"
    if wanted.dtype.kind in "biu":
        is_right = actual == wanted
    else:
        relative = max(TOLERANCES.get(it, USUAL_TOLERANCE) for it in [dtype, expected.dtype])
        # A run flushes subnormal numbers to zero.
        least = float(np.finfo(wanted.dtype).tiny)
        is_right = np.isclose(actual, wanted, relative, least, equal_nan=True)
    wrong = np.argwhere(~np.atleast_1d(is_right))
    actual, wanted = np.atleast_1d(actual, wanted)
    shown = (f"{actual[*at]}, not {wanted[*at]}, at {at.tolist()}" for at in wrong[:3])
    return f"{len(wrong)} differ: {'; '.join(shown)}" if len(wrong) else None


def faults(lines: list[str], dtype: torch.dtype, routes: list[str], folder: Path) -> Iterator[str]:
    module, given, path = Cases(lines, dtype), inputs(dtype), folder / "cases.pt2"
    torch.export.save(torch.export.export(module, given), path)
    model = describe(path)
    feeds = {name: it.numpy() for name, it in zip(model.inputs, given, strict=True)}
    expected = [(line, it) for line, own in zip(lines, module(*given), strict=True) for it in own]
    for route in routes:
        if route == "import":
            results = run(path, feeds)
        elif route == "onnx":
            command("convert", path, folder / "cases.onnx")
            results = run_onnx(folder / "cases.onnx", feeds)
        else:
            command("convert", path, folder / "cases.py")
            outputs = load_source(folder / "cases.py")(*given)
            results = {name: it.numpy() for name, it in zip(model.outputs, outputs, strict=True)}
        for name, (line, value) in zip(model.outputs, expected, strict=True):
            if why := mismatch(results[name], value, dtype):
                yield f"{route} {dtype} {line}: {why}"


def groups(part: str) -> dict[tuple[str, str], list[str]]:
    """The lines for each dtype and list of routes, which are exported together."""
    found: dict[tuple[str, str], list[str]] = {}
    dtypes, routes = "", ""
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if line.startswith("@"):
            dtypes, routes = line[1:].split("|")
        elif line and line[0] != "#" and part in line:
            for dtype in dtypes.split():
                found.setdefault((dtype, routes), []).append(line)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="")
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    torch.set_num_threads(1)
    torch.backends.mkldnn.set_flags(False)
    failures, all_groups = 0, groups(parser.parse_args().part)
    for (dtype, routes), lines in all_groups.items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = list(faults(lines, getattr(torch, dtype), routes.split(), Path(folder)))
            except Refusal as refusal:
                found = [f"{dtype}: {refusal}"]
        for fault in found:
            print(fault, flush=True)
        failures += len(found)
    print(f"{sum(map(len, all_groups.values()))} cases, {failures} faults")
    sys.exit(failures > 0 or not all_groups)


if __name__ == "__main__":
    main()
