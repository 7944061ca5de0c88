"""Compares the CTC loss and its gradient with PyTorch's. With `--time`, it also races the two."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from common import ROOT, Arrays, compare, load, save

THREADS = 2


@dataclass
class Case:
    sequences: int
    #: Lengths are uniform within these bounds.
    steps: tuple[int, int]
    labels: tuple[int, int]
    classes: int

    def batch(self) -> Arrays:
        random = np.random.default_rng(self.sequences)
        steps = random.integers(*self.steps, self.sequences, endpoint=True)
        lengths = random.integers(*self.labels, self.sequences, endpoint=True)
        return {
            "logits": 3 * random.standard_normal((steps.sum(), self.classes), np.float32),
            "steps": steps,
            "labels": random.integers(1, self.classes, lengths.sum()),
            "lengths": lengths,
        }


# The first has empty targets, and targets that need more steps than they have.
SMALL = [Case(200, (1, 8), (0, 6), 4), Case(3, (900, 1000), (200, 300), 30)]
TIMED = {
    "handwriting": Case(64, (80, 128), (5, 30), 80),
    "speech, letters": Case(32, (300, 500), (60, 120), 29),
    "speech, word pieces": Case(16, (150, 250), (20, 50), 1000),
    "one long utterance": Case(1, (2000, 2000), (400, 400), 29),
}


class Peer:
    """PyTorch's loss on a batch that has been padded beforehand."""

    def __init__(self, batch: Arrays, dtype: torch.dtype) -> None:
        self.steps, self.labels, self.lengths = (
            torch.tensor(batch[name]) for name in ["steps", "labels", "lengths"]
        )
        rows = torch.tensor(batch["logits"], dtype=dtype).split(self.steps.tolist())
        self.logits = torch.nn.utils.rnn.pad_sequence(list(rows)).requires_grad_()

    def loss(self, reduction: str, zero_infinity: bool) -> torch.Tensor:
        given = self.logits.log_softmax(2), self.labels, self.steps, self.lengths
        return functional.ctc_loss(*given, reduction=reduction, zero_infinity=zero_infinity)

    def step(self) -> float:
        self.logits.grad = None
        started = time.perf_counter()
        self.loss("mean", True).backward()
        return time.perf_counter() - started

    def gradient(self) -> NDArray:
        self.step()
        assert self.logits.grad is not None
        rows = [self.logits.grad[:steps, at] for at, steps in enumerate(self.steps)]
        return torch.cat(rows).float().numpy()


def run_ours(batch: Arrays, repeats: int) -> tuple[Arrays, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "batch"), Path(folder, "results")
        save(given, batch)
        command = [ROOT / "target/release/examples/ctc", given, results, str(repeats), str(THREADS)]
        seconds = json.loads(subprocess.check_output([str(part) for part in command]))
        return load(results), seconds


def check(case: Case) -> None:
    batch = case.batch()
    ours, _ = run_ours(batch, 0)
    peer = Peer(batch, torch.float64)
    each = peer.loss("none", False).detach().float().numpy()
    errors = [
        compare("each", ours["each"], each, 1e-6),
        compare("loss", ours["loss"], peer.loss("mean", True).detach().float().numpy(), 1e-6),
        compare("gradient", ours["gradient"], peer.gradient(), 1e-6),
    ]
    empty, impossible = (batch["lengths"] == 0).sum(), np.isinf(each).sum()
    print(f"{case}: {empty} empty, {impossible} impossible, within {max(errors):.0e}")


def race(name: str, case: Case) -> None:
    batch = case.batch()
    peer = Peer(batch, torch.float32)
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(5):
        ours += run_ours(batch, 10)[1]
        theirs += [peer.step() for _ in range(11)][1:]
    own, other = 1e3 * statistics.median(ours), 1e3 * statistics.median(theirs)
    print(f"| {name} | {own:.1f} | {other:.1f} | {other / own:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", action="store_true")
    is_timed = parser.parse_args().time
    torch.set_num_threads(THREADS)
    for case in SMALL + list(TIMED.values()) * is_timed:
        check(case)
    if is_timed:
        print("| batch | rillgraph, ms | PyTorch, ms | ratio |\n| --- | --: | --: | --: |")
        for name, case in TIMED.items():
            race(name, case)


if __name__ == "__main__":
    main()
