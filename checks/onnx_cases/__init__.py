"""The cases of `onnx_operators.py`."""

from collections.abc import Iterator

from . import attention, fused, opsets, standard
from .case import Case


def all_cases() -> Iterator[Case]:
    for module in [attention, fused, opsets, standard]:
        yield from module.cases()
