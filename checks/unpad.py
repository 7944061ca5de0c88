"""Compares models whose padding is removed with PyTorch and ONNX Runtime.

`python unpad.py [--routes ROUTE...] [--folder FOLDER] [MODEL...]`, where a model is one of
`unpad_models.py`, or `minilm` for the published files of Xenova/all-MiniLM-L6-v2. `--quick` takes
the few that CI runs. Exports that `--folder` already has are used again.
"""

import argparse
import logging
import re
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from common import COMMAND, TOLERANCE, Arrays, Refusal, compare, describe, run, run_onnx
from unpad_models import CASES, ROUTES, Case, build, export, inputs

MASK = "attention_mask"
UNPAD = ("--unpad", MASK)
BATCHES = {
    "right": ["xxxxxxxxx", "xxx......", "x........", "xxxxxx..."],
    "left": ["......xxx", "xxxxxxxxx", "........x"],
    "holes": ["x.xx..x.xx.", "...........", "..xx.x....x", "xxxxx......"],
    "full": ["xxx", "xxx"],
    "single": ["x"],
}
QUICK = [
    ("bert-classifier", "onnx"),
    ("bert-mean", "torchscript"),
    ("bert-conv", "pt2"),
    ("roberta", "torchscript"),
    ("mpnet", "pt2"),
    ("gpt2-eager", "torchscript"),
    ("llama", "pt2"),
]
EVERYTHING_RAGGED = re.compile(r"(\d+) of \1 matmuls with weights and (\d+) of \2 attentions")


def convert(model: Path, target: Path) -> str:
    """Writes a model without its padding, and gives the report."""
    arguments = [COMMAND, "convert", str(model), str(target), *UNPAD]
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stderr


def check_report(report: str, cause: str | None) -> None:
    if cause:
        assert cause in report, report
    else:
        assert EVERYTHING_RAGGED.match(report) and "still padded" not in report, report


def check_result(actual: NDArray, expected: NDArray, mask: NDArray) -> float:
    """A result with a time axis must be exactly zero at the padded positions."""
    if expected.ndim == 3:
        assert not actual[mask == 0].any(), "a padded position is not zero"
        expected = np.where(mask[..., None] != 0, expected, np.float32(0))
    return compare("the result", actual, expected, TOLERANCE)


def check_gradients(actual: Arrays, expected: Arrays) -> float:
    """Each is measured against the largest of all, as some are only rounding errors."""
    scale = max(float(np.abs(gradient).max()) for gradient in expected.values())
    errors = (
        compare(name, actual[name] / scale, it / scale, TOLERANCE) for name, it in expected.items()
    )
    return max(errors)


def check_case(case: Case, route: str, path: Path, scratch: Path) -> float:
    module = build(case)
    saved = scratch / "unpadded.rill"
    check_report(convert(path, saved), case.cause)
    description = describe(path)
    result, loss = description.outputs
    worst = 0.0
    for title, rows in BATCHES.items():
        given = inputs(case, rows)
        feeds = {name: it.numpy() for name, it in given.items()}
        module.zero_grad()
        expected, total = module(**given)
        total.backward()
        # The ONNX exporters rename and transpose some weights, and forget which row of an embedding
        # has no gradient. There the gradients are those of the padded import.
        slopes = {name: it.grad for name, it in module.named_parameters() if it.grad is not None}
        if route == "pt2":
            gradients = {f"{name}@GRAD": it.numpy() for name, it in slopes.items()}
        else:
            gradients = dict.fromkeys((f"{it}@GRAD" for it in weights_of(path)), np.zeros(0))
        options = ["--backward", loss, *(f"--fetch={it}" for it in [result, loss, *gradients])]
        try:
            ours = run(saved, feeds, *options)
        except Refusal:
            # `torch.export` may have assumed that no size is 1, and the padded import refuses too.
            if title != "single" or route != "pt2" or not refuses(path, feeds):
                raise
            continue
        if route != "pt2":
            padded = run(path, feeds, *options)
            gradients = {name: padded[name] for name in gradients}
            expected = torch.from_numpy(run_onnx(path, feeds)[result])
        errors = [check_result(ours[result], expected.detach().numpy(), feeds[MASK])]
        worst = max(worst, *errors, check_gradients(ours, gradients))
    # ONNX Runtime runs the unpadded model too.
    convert(path, scratch / "unpadded.onnx")
    feeds = {name: it.numpy() for name, it in inputs(case, BATCHES["holes"]).items()}
    theirs = run_onnx(scratch / "unpadded.onnx", feeds)[result]
    return max(worst, compare("the export", theirs, run(saved, feeds)[result], TOLERANCE))


def weights_of(model: Path) -> list[str]:
    """The parameters that are not scalars, which are constants of the exporter."""
    sizes = {it.name: int(np.prod(it.dims)) for it in onnx.load(model).graph.initializer}
    return [name for name in describe(model).parameters if sizes[name] > 1]


def refuses(model: Path, feeds: Arrays) -> bool:
    try:
        run(model, feeds)
    except Refusal:
        return True
    return False


def check_minilm(scratch: Path) -> float:
    from huggingface_hub import hf_hub_download

    names = ["onnx/model.onnx", "onnx/model_quantized.onnx"]
    model, quantised = (Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in names)
    result = "last_hidden_state"
    check_report(convert(model, scratch / "unpadded.rill"), None)
    # Its scales come from the whole batch, padding included, so removing that would change them.
    check_report(convert(quantised, scratch / "quantised.rill"), "max in DynamicQuantizeLinear")
    worst = 0.0
    for rows in BATCHES.values():
        mask = np.array([[int(it == "x") for it in row] for row in rows])
        ids = np.random.default_rng(0).integers(1000, 30_000, mask.shape) * mask
        feeds = {"input_ids": ids, MASK: mask, "token_type_ids": np.zeros_like(ids)}
        ours = run(scratch / "unpadded.rill", feeds)[result]
        worst = max(worst, check_result(ours, run_onnx(model, feeds)[result], mask))
        ours = run(scratch / "quantised.rill", feeds)[result]
        worst = max(worst, check_result(ours, run(quantised, feeds)[result], mask))
    return max(worst, check_minilm_gradients(model, scratch))


def check_minilm_gradients(model: Path, scratch: Path) -> float:
    """Those of a loss on the first token's state, against the padded import's."""
    extended = onnx.load(model)
    zero = onnx.helper.make_node("Constant", [], ["zero"], value_int=0)
    first = onnx.helper.make_node("Gather", ["last_hidden_state", "zero"], ["first"], axis=1)
    extended.graph.node.extend([zero, first, onnx.helper.make_node("Tanh", ["first"], ["loss"])])
    extended.graph.output.append(onnx.helper.make_empty_tensor_value_info("loss"))
    path = scratch / "classifier.onnx"
    onnx.save(extended, path)
    mask = np.array([[int(it == "x") for it in row] for row in BATCHES["right"] + BATCHES["left"]])
    ids = np.random.default_rng(0).integers(1000, 30_000, mask.shape) * mask
    feeds = {"input_ids": ids, MASK: mask, "token_type_ids": np.zeros_like(ids)}
    options = ["--backward=loss", *(f"--fetch={name}@GRAD" for name in weights_of(path))]
    return check_gradients(run(path, feeds, *options, *UNPAD), run(path, feeds, *options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*CASES, "minilm"])
    parser.add_argument("--routes", nargs="+", choices=list(ROUTES), default=list(ROUTES))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    models = [name for name in arguments.models if name != "minilm"]
    chosen = [(name, route) for name in models for route in arguments.routes]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name, route in QUICK if arguments.quick else chosen:
            path = (arguments.folder or scratch) / (name + ROUTES[route])
            if not path.exists():
                export(CASES[name], route, path)
            print(
                f"{name}, {route}: {check_case(CASES[name], route, path, scratch):.0e}", flush=True
            )
        if "minilm" in arguments.models and not arguments.quick:
            print(f"minilm: {check_minilm(scratch):.0e}")


if __name__ == "__main__":
    main()
