"""Exports the programs of the Rust tests, and compares what other runtimes give with our results.

`python exports.py FOLDER [PART OF A NAME]`, after tests with `RILLGRAPH_EXPORTS=FOLDER`.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from common import Arrays, Refusal, command, compare, load, load_source, run, run_onnx

#: By the size of an element.
TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-4}
#: The modules of tests whose programs must all run.
REQUIRED = ("exports", "random", "source")
PYTORCH_LACKS = r"not implemented for|ZeroDivisionError|to have non-zero size|data points \(0\)"


class Unrunnable(Exception):
    """The model is valid, but the other runtime cannot be asked for these results."""


def compare_all(actual: Arrays, expected: Arrays) -> None:
    for name, value in expected.items():
        compare(name, actual[name], value, TOLERANCES.get(value.itemsize, 0))


def in_onnx_runtime(case: Path) -> None:
    command("convert", case, case.with_suffix(".onnx"))
    feeds, expected = load(case.with_suffix(".feeds")), load(case.with_suffix(".results"))
    if any(it.dtype.kind == "V" for it in [*feeds.values(), *expected.values()]):
        raise Unrunnable("bf16 has no NumPy form")
    if any(np.isnan(it).any() for it in feeds.values()):
        raise Unrunnable("ONNX leaves open how NaN is ordered")
    try:
        actual = run_onnx(case.with_suffix(".onnx"), feeds)
    except Exception as error:
        if re.search("Integer (division|modulo) by zero", str(error)):
            raise Unrunnable("dividing an integer by zero is an error there") from None
        raise
    compare_all(actual, expected)


def in_pytorch(case: Path) -> None:
    source = case.with_suffix(".py")
    command("convert", case, source)
    module, feeds = load_source(source), load(case.with_suffix(".feeds"))
    module.load_state_dict(module.state_dict())
    names, expected = module.forward.__globals__, load(case.with_suffix(".results"))
    dtypes = {it.dtype for it in [*feeds.values(), *expected.values()]}
    if any(it.kind == "V" or (it.kind == "u" and it.itemsize > 1) for it in dtypes):
        raise Unrunnable("few ops take bf16 from NumPy, or wide unsigned integers")
    try:
        results = module(*(torch.tensor(feeds[name]) for name in names["INPUTS"]))
    except (RuntimeError, IndexError) as error:
        if lacking := re.search(PYTORCH_LACKS, str(error)):
            raise Unrunnable(lacking[0]) from None
        raise
    outputs = dict(zip(names["OUTPUTS"], results, strict=True))
    compare_all({name: it.detach().numpy() for name, it in outputs.items()}, expected)

    state = module.state_dict(keep_vars=True)
    trained = {f"{name}@GRAD": it for name, it in state.items() if it.requires_grad}
    if (
        case.name.startswith(("exports", "source"))
        and "loss" in outputs
        and outputs["loss"].requires_grad
    ):
        found = torch.autograd.grad(outputs["loss"], list(trained.values()), materialize_grads=True)
        ours = run(case, feeds, "--backward=loss", *(f"--fetch={name}" for name in trained))
        compare_all({name: it.numpy() for name, it in zip(trained, found, strict=True)}, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", nargs="?", default="")
    arguments, has_failed = parser.parse_args(), False
    np.seterr(all="ignore")
    # Unlike PyTorch's own, oneDNN's GELU of infinity is NaN.
    torch.backends.mkldnn.set_flags(False)
    cases = sorted(case for case in arguments.folder.glob("*.rill") if arguments.part in case.name)
    for check in [in_onnx_runtime, in_pytorch]:
        outcomes: Counter[str] = Counter()
        for case in cases:
            try:
                check(case)
                outcomes["passed"] += 1
            except Exception as error:
                is_excused = isinstance(error, Refusal | Unrunnable) and not case.name.startswith(
                    REQUIRED
                )
                outcomes[str(error).splitlines()[0] if is_excused else "failed"] += 1
                if not is_excused:
                    print(check.__name__, case.stem, " ".join(str(error).split())[:400])
        print(
            check.__name__,
            *(f"{count:6} {what}" for what, count in outcomes.most_common()),
            sep="\n",
        )
        has_failed |= "failed" in outcomes or "passed" not in outcomes
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
