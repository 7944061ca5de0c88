"""Compares published models with ONNX Runtime or PyTorch, at input sizes from the smallest up.

`python published.py [--race] [MODEL...]`, where a model is one of `published_models.py`, or is
`timm:NAME`, `torchvision:NAME` or `transformers:MODEL_TYPE`.

`--race` also times some of the runs beside ONNX Runtime on two threads, and needs the example
`latency` and GNU time. Each side has the fastest run of interleaved processes, and the least of
their peaks of memory. That of ONNX Runtime is less that of a Python that has only imported it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import library_models
from common import ROOT, Refusal, run
from published_models import ALL, Trial

OURS = [os.environ.get("LATENCY", str(ROOT / "target/release/examples/latency"))]
THEIRS = [sys.executable, str(Path(__file__).with_name("onnx_latency.py"))]
THREADS = 2
ROUNDS = 3
#: About how long each process runs the model.
SECONDS = 2.0


def measure(program: list[str], model: Path, feeds: Path, runs: int) -> tuple[float, float]:
    """The seconds of the fastest run, and the process's peak of memory in MiB."""
    arguments = [*program, str(model), str(feeds), str(THREADS), str(runs)]
    done = subprocess.run(
        ["time", "--format=%M", *arguments], capture_output=True, text=True, check=True
    )
    return float(done.stdout), int(done.stderr.split()[-1]) / 1024


def race(trial: Trial, peer: Path, folder: Path) -> str:
    feeds = folder / "feeds.npz"
    np.savez(feeds, allow_pickle=False, **trial.feeds)
    _, idle = measure(THEIRS, peer, feeds, 0)
    runs = max(3, round(SECONDS / measure(THEIRS, peer, feeds, 2)[0]))
    rounds = [
        [measure(OURS, trial.path, feeds, runs), measure(THEIRS, peer, feeds, runs)]
        for _ in range(ROUNDS)
    ]
    (our_time, our_peak), (their_time, their_peak) = np.min(rounds, axis=0) - [[0, 0], [0, idle]]
    return (
        f"{our_time * 1e3:.1f} ms against {their_time * 1e3:.1f} ({our_time / their_time:.2f}), "
        f"{our_peak:.0f} MiB against {their_peak:.0f} ({our_peak / their_peak:.2f})"
    )


def check(name: str, trials: list[Trial], races: bool, folder: Path) -> bool:
    has_passed = True
    for trial in trials:
        try:
            results = run(trial.path, trial.feeds, *trial.options)
            report = f"error {trial.judge(results, trial.expected):.2g}"
        except (AssertionError, Refusal, RuntimeError) as failure:
            print(f"{name}, {trial.title} FAILED: {str(failure)[:1000]}", flush=True)
            has_passed = False
            continue
        if races and trial.peer:
            report += f", {race(trial, trial.peer, folder)}"
        print(f"{name}, {trial.title}: {report}", flush=True)
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ALL), metavar="MODEL")
    parser.add_argument("--race", action="store_true", help="also compare time and memory")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    has_passed = True
    for name in arguments.names:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            trials = ALL[name](folder) if name in ALL else library_models.trials(name, folder)
            has_passed &= check(name, trials, arguments.race, folder)
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
