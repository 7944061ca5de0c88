"""Measures whole imported models with the `rillgraph` command, beside ONNX Runtime.

    python benches/cliffs/models.py target/release/rillgraph [halves] [loading] [attention]

- `halves`: MiniLM converted to fp16, against the same model in f32, on one thread.
- `loading`: the peak memory and the time to the first result, for files of a gigabyte.
- `attention`: the memory of causal attention as PyTorch exports it, at two lengths.

It needs Linux, GNU time, `onnxscript`, and the packages of the race.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from op_models import Array

ROUNDS = 5
# It prints the seconds from after its imports to its first result.
FIRST_RESULT_OF_ORT = """
import sys, time, numpy, onnxruntime
feeds = dict(numpy.load(sys.argv[2]))
started = time.perf_counter()
onnxruntime.InferenceSession(sys.argv[1]).run(None, feeds)
print(time.perf_counter() - started)
"""


@dataclass
class Run:
    seconds: float
    peak_bytes: int
    output: str


def measure(*command: str | Path) -> Run:
    """A process inherits its parent's peak memory, so GNU time stands between the two."""
    started = time.perf_counter()
    done = subprocess.run(
        ["/usr/bin/time", "--format", "%M", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stdout)
    output, _, kibibytes = done.stdout.rstrip().rpartition("\n")
    return Run(time.perf_counter() - started, 1024 * int(kibibytes), output)


def run(command: Path, model: Path, *flags: str) -> Run:
    feeds, results = model.with_name("in.npz"), model.with_name("out.npz")
    return measure(command, "run", model, "--feed", feeds, "--out", results, *flags)


def save_feeds(folder: Path, feeds: dict[str, Array]) -> None:
    np.savez(folder / "in.npz", allow_pickle=False, **feeds)


def difference(folder: Path, model: Path) -> float:
    """How far our latest first output is from ONNX Runtime's for this model."""
    session = ort.InferenceSession(model)
    expected = session.run(None, dict(np.load(folder / "in.npz")))[0]
    got = np.load(folder / "out.npz")[session.get_outputs()[0].name]
    return float(np.abs(got.astype(np.float32) - expected).max())


def halves(command: Path, folder: Path) -> None:
    wide, narrow = folder / "f32.onnx", folder / "f16.onnx"
    wide.write_bytes(
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes()
    )
    onnx.save(convert_float_to_float16(onnx.load(wide), keep_io_types=True), narrow)
    for shape in [(8, 64), (1, 16)]:
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        save_feeds(folder, {"input_ids": ids, **masks})
        best = {wide: float("inf"), narrow: float("inf")}
        for model in [wide, narrow] * ROUNDS:
            profile = run(command, model, "--threads", "1", "--profile").output
            best[model] = min(best[model], float(re.findall(r"([\d.]+) in all", profile)[0]))
        print(
            f"MiniLM {shape}: f32 {best[wide]:.1f} ms, "
            f"fp16 {best[narrow]:.1f} ms, ratio {best[narrow] / best[wide]:.2f}; "
            f"fp16 is within {difference(folder, wide):.1e} of ONNX Runtime's f32"
        )


def layers(count: int, width: int) -> onnx.ModelProto:
    """Square layers, every other one with its weights transposed."""
    rng = np.random.default_rng(0)
    draw = (
        rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        for _ in range(count)
    )
    weights = [numpy_helper.from_array(values, f"w{index}") for index, values in enumerate(draw)]
    nodes = [
        helper.make_node("Gemm", [f"x{index}", f"w{index}"], [f"x{index + 1}"], transB=index % 2)
        for index in range(count)
    ]
    x, y = (
        helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, ["n", width])
        for at in (0, count)
    )
    graph = helper.make_graph(nodes, "layers", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def loading(command: Path, folder: Path) -> None:
    model = folder / "large.onnx"
    for count, width, is_external in [(60, 2048, False), (60, 2048, True), (1, 16000, False)]:
        for old in folder.iterdir():
            old.unlink()
        onnx.save(
            layers(count, width), model, save_as_external_data=is_external, location="large.data"
        )
        file_bytes = sum(path.stat().st_size for path in folder.iterdir())
        save_feeds(folder, {"x0": np.ones((4, width), np.float32)})
        os.sync()
        peer = [sys.executable, "-c", FIRST_RESULT_OF_ORT, str(model), str(folder / "in.npz")]
        runs = [(run(command, model), measure(*peer)) for _ in range(ROUNDS)]
        print(
            f"{count} layers, {file_bytes / 1e9:.2f} GB{' of external data' * is_external}: "
            f"peak {max(own.peak_bytes for own, _ in runs) / file_bytes:.2f} times the file "
            f"(ONNX Runtime {min(other.peak_bytes for _, other in runs) / file_bytes:.2f}), "
            f"first result in {min(own.seconds for own, _ in runs):.2f} s "
            f"({min(float(other.output.split()[-1]) for _, other in runs):.2f}), "
            f"within {difference(folder, model):.1e}"
        )


class CausalLayer(torch.nn.Module):
    """Eight heads of queries on two of keys. `attend` takes those and the values."""

    def __init__(
        self, attend: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> None:
        super().__init__()
        self.attend = attend
        self.project = torch.nn.Linear(256, 12 * 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).unflatten(2, (12, 32)).transpose(1, 2).split([8, 2, 2], 1)
        k, v = (heads[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for heads in (k, v))
        return self.attend(q, k, v).transpose(1, 2).flatten(2)


def built_in(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def selected(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    is_later = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
    return (q @ k.transpose(2, 3) / 32**0.5).masked_fill(is_later, -torch.inf).softmax(-1) @ v


def added(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(q.shape[2])
    mask = torch.where(positions <= positions[:, None], 0.0, torch.finfo(q.dtype).min)
    return ((q * 32**-0.5) @ k.transpose(2, 3) + mask).softmax(-1) @ v


def attention(command: Path, folder: Path) -> None:
    model = folder / "attention.onnx"
    for attend in [built_in, selected, added]:
        sizes = {"x": {1: torch.export.Dim.DYNAMIC}}
        example = (torch.zeros(1, 9, 256),)
        torch.onnx.export(
            CausalLayer(attend).eval(), example, model, dynamic_shapes=sizes, verbose=False
        )
        figures = []
        for length in [8192, 4096]:
            save_feeds(
                folder,
                {"x": np.random.default_rng(0).standard_normal((1, length, 256), np.float32)},
            )
            own = run(command, model)
            figures.append(f"{length} tokens {own.peak_bytes / 1e6:.0f} MB, {own.seconds:.2f} s")
        figures.append(f"within {difference(folder, model):.1e}")
        print(f"attention, {attend.__name__}: {'; '.join(figures)}")


def main() -> None:
    parts = {part.__name__: part for part in (halves, loading, attention)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    args = parser.parse_args()
    ort.set_default_logger_severity(3)
    for name in args.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](args.command.resolve(), Path(folder))


if __name__ == "__main__":
    main()
