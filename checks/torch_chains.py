"""Random PyTorch modules of slices, pads, ranges, reshapes and branches, for `size_chains.py`."""

import operator
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

#: A function of the lengths of the inputs and of the current tensor.
Size = Callable[[list[int]], int]
Step = Callable[[Tensor, list[int]], Tensor]


def random_size(rng: random.Random, depth: int) -> Size:
    if depth == 0:
        number, place = rng.randint(-9, 12), rng.randrange(5)
        return (lambda _: number) if rng.random() < 0.45 else (lambda lengths: lengths[place])
    a = random_size(rng, depth - 1)
    if rng.random() < 0.45:
        scale = rng.choice([operator.floordiv, operator.floordiv, operator.mod, operator.mul])
        by = rng.choice([-2, 2, 2, 3, 4])
        return lambda lengths: scale(a(lengths), by)
    combine = rng.choice([operator.add, operator.sub, operator.sub, torch.sym_min, torch.sym_max])
    a, b = rng.sample([a, random_size(rng, rng.randrange(depth))], 2)
    return lambda lengths: combine(a(lengths), b(lengths))


def random_step(rng: random.Random) -> Step:
    """A step from three axes to three."""
    a, b = (random_size(rng, rng.choice([0, 1, 1, 2, 2])) for _ in range(2))
    axis, stride = rng.choice([0, 2]), rng.choice([1, 1, 2, 3])
    mode = rng.choice(["constant", "constant", "reflect", "replicate", "circular"])

    def cut(x: Tensor, start: int | None, end: int | None) -> Tensor:
        return x[start:end:stride] if axis == 0 else x[:, :, start:end:stride]

    def append(x: Tensor, vector: Tensor) -> Tensor:
        return torch.cat([x, vector.expand(*x.shape[:2], -1)], 2)

    steps: list[Step] = [
        lambda x, n: cut(x, a(n), b(n)),
        lambda x, n: cut(x, a(n), None),
        lambda x, n: cut(x, None, a(n)),
        lambda x, n: F.pad(x, (a(n), b(n)), mode),
        lambda x, n: F.pad(x, (0, a(n)), mode),
        lambda x, n: append(x, torch.arange(a(n), a(n) + 7 + b(n), stride).float()),
        lambda x, n: x.transpose(0, 2).reshape(n[4], -1, n[3]),
        lambda x, n: x + a(n),
        lambda x, n: x + 1 if a(n) < b(n) else x * 2,
        lambda x, n: x + 1 if a(n) % 2 == 0 else x * 2,
        lambda x, n: F.max_pool1d(x, 2, stride),
        lambda x, n: x.chunk(stride + 1, axis)[-1],
        lambda x, n: x.narrow(axis, a(n), 2).diff(dim=axis),
        lambda x, n: x.squeeze().cumsum(0).reshape(x.shape),
    ]
    return rng.choice(steps)


class TorchChain(torch.nn.Module):
    """A module of `x[n, 3, m]` and `z[m]`."""

    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        self.steps = [random_step(rng) for _ in range(rng.randint(1, 3))]

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        given = [x.shape[0], z.shape[0]]
        for step in self.steps:
            x = step(x, [*given, *x.shape])
        return x + 0
