"""Times single ONNX ops with the `rillgraph` command and with ONNX Runtime, on one thread.

    python benches/cliffs/cliffs.py target/release/rillgraph [PART OF A NAME ...]

Ours is the total of `run --profile`, which is of a second run. ONNX Runtime's is the faster of its
second and third. Each is the best of some interleaved rounds. A row is marked CLIFF if we take over
twice as long, and DIFFERS if the results do.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from op_models import CASES, Array, Case

CLIFF = 2.0


def ours(command: Path, folder: Path) -> tuple[float, dict[str, Array]]:
    """Milliseconds, and the results."""
    flags = ["--feed", "in.npz", "--out", "out.npz", "--threads", "1", "--profile"]
    done = subprocess.run(
        [command.resolve(), "run", "m.onnx", *flags], cwd=folder, capture_output=True, text=True
    )
    total = re.search(r"([\d.]+) in all", done.stderr)
    if done.returncode or not total:
        raise RuntimeError(done.stderr)
    with np.load(folder / "out.npz") as results:
        return float(total[1]), dict(results)


def theirs(folder: Path, feeds: dict[str, Array]) -> tuple[float, dict[str, Array]]:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(folder / "m.onnx", options, providers=["CPUExecutionProvider"])
    results = {
        output.name: value
        for output, value in zip(session.get_outputs(), session.run(None, feeds), strict=True)
    }
    times = []
    for _ in range(2):
        started = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - started)
    return min(times) * 1e3, results


def is_same(got: Array, expected: Array) -> bool:
    if got.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(got, expected)
    tolerance = 2e-2 if expected.dtype == np.float16 else 1e-3
    return np.allclose(got, expected, rtol=tolerance, atol=tolerance)


def compare(command: Path, case: Case, rounds: int) -> tuple[float, float, bool]:
    """Our time, ONNX Runtime's, and whether the results agree."""
    proto, feeds = case
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "m.onnx").write_bytes(proto.SerializeToString())
        np.savez(folder / "in.npz", allow_pickle=False, **feeds)
        runs = [(ours(command, folder), theirs(folder, feeds)) for _ in range(rounds)]
    (_, got), (_, expected) = runs[0]
    agrees = all(is_same(got[name], value) for name, value in expected.items())
    return min(own for (own, _), _ in runs), min(peer for _, (peer, _) in runs), agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", type=Path)
    parser.add_argument("parts", nargs="*", help="only the cases whose names have one of these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the ratios here")
    args = parser.parse_intermixed_args()

    print(f"{'case':32} {'ours, ms':>9} {'ORT, ms':>9} {'ratio':>7}")
    ratios: dict[str, float] = {}
    all_agree = True
    for name, make in CASES.items():
        if args.parts and not any(part.lower() in name.lower() for part in args.parts):
            continue
        own, peer, agrees = compare(args.command, make(), args.rounds)
        marks = " ".join(["CLIFF"] * (own > CLIFF * peer) + ["DIFFERS"] * (not agrees))
        print(f"{name:32} {own:9.2f} {peer:9.2f} {own / peer:7.2f}  {marks}".rstrip(), flush=True)
        all_agree &= agrees
        ratios[name] = own / peer
    if ratios:
        worst = max(ratios, key=lambda name: ratios[name])
        mean = statistics.geometric_mean(ratios.values())
        print(f"geometric mean of {len(ratios)}: {mean:.2f}; worst: {worst}, {ratios[worst]:.2f}")
    if args.json:
        args.json.write_text(json.dumps(ratios))
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
