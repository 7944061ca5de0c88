"""Exports each public layer and loss of `torch.nn`, and compares outputs and gradients.

`python pt2_layers.py [--decomposed] [NAME...]`. Each is exported with an open batch size, and run
on a batch of three and of one. Without names, it also reports the layers that have no case here,
and the operators of Core ATen that `docs/pytorch.md` lists neither as supported nor as refused.
The detection layers of `torchvision` are among the cases.
"""

import argparse
import copy
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchvision import ops

from common import ROOT, TOLERANCE, Refusal, compare, describe, run

#: Makes one input for a batch of some size.
Input = Callable[[int], Tensor]


@dataclass
class Case:
    build: Callable[[], nn.Module]
    inputs: tuple[Input, ...]
    #: Whether its gradients depend on a `no_grad` region, which decomposing drops.
    needs_no_grad: bool = False


def floats(*sizes: int) -> Input:
    return lambda batch: torch.randn(batch, *sizes)


def shares(*sizes: int) -> Input:
    return lambda batch: torch.rand(batch, *sizes)


def labels(low: int, high: int, *sizes: int) -> Input:
    return lambda batch: torch.randint(low, high, (batch, *sizes))


def signs(*sizes: int) -> Input:
    return lambda batch: torch.randint(2, (batch, *sizes)) * 2 - 1


class Calling(nn.Module):
    """A layer whose arguments are more than the inputs."""

    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.layer, *inputs)


CASES: dict[str, Case] = {}


def add(
    names: str,
    inputs: list[Input],
    *arguments: Any,
    call: Callable[..., Any] | None = None,
    **options: Any,
) -> None:
    """Adds a case for each of the layers, which all take these arguments."""
    for name in names.split():

        def build(name: str = name) -> nn.Module:
            layer = (getattr(nn, name, None) or getattr(ops, name))(*arguments, **options)
            return Calling(layer, call) if call else layer

        variant = sum(known.split("/")[0] == name for known in CASES)
        CASES[f"{name}/{variant}" if variant else name] = Case(
            build, tuple(inputs), "max_norm" in options
        )


ROWS, STEPS, IMAGES = floats(6), floats(5, 6), floats(4, 6, 6)


def add_activations() -> None:
    add("CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU Mish", [ROWS])
    add("LogSigmoid PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign", [ROWS])
    add("Tanh Tanhshrink Identity Dropout AlphaDropout", [ROWS])
    add("Softmax Softmin LogSoftmax", [ROWS], 1)
    add("Softmax2d Flatten FeatureAlphaDropout", [IMAGES])
    add("Threshold", [ROWS], 0.1, 2.0)


def add_spatial_layers(axes: int) -> None:
    def of_rank(names: str) -> str:
        return " ".join(f"{name}{axes}d" for name in names.split())

    def unpool(layer: nn.Module, x: Tensor) -> Tensor:
        pool = getattr(nn.functional, f"max_pool{axes}d")
        return layer(*pool(x, 2, return_indices=True), output_size=x.shape[2:])

    x = [floats(4, *[6, 5, 7][:axes])]
    add(of_rank("Conv ConvTranspose"), x, 4, 6, 3, 2, 1, groups=2)
    add(of_rank("Conv"), x, 4, 2, 3, padding="same", padding_mode="circular")
    add(of_rank("MaxPool AvgPool"), x, 3, 2, 1, ceil_mode=True)
    add(of_rank("AdaptiveAvgPool AdaptiveMaxPool"), x, 4)
    add(of_rank("LPPool"), x, 2, 2)
    add(of_rank("MaxUnpool"), x, 2, call=unpool)
    add(of_rank("ReflectionPad ReplicationPad CircularPad ZeroPad"), x, 2)
    add(of_rank("ConstantPad"), x, 1, 0.5)
    add(of_rank("BatchNorm InstanceNorm"), x, 4, affine=True)
    add(of_rank("Dropout"), x)
    if axes > 1:
        samples = torch.rand(3, 4, axes)
        add(of_rank("FractionalMaxPool"), x, 2, 3, _random_samples=samples)


def add_other_layers() -> None:
    add("Linear RNNCell GRUCell LSTMCell", [ROWS], 6, 4)
    add("Bilinear", [ROWS, floats(3)], 6, 3, 4)
    add("RNN GRU LSTM", [STEPS], 6, 4, 2, batch_first=True, bidirectional=True)
    add("LSTM", [STEPS], 6, 4, 2, batch_first=True, bidirectional=True, proj_size=3)
    add("Embedding EmbeddingBag", [labels(0, 9, 5)], 9, 4, padding_idx=1)
    add("Embedding", [labels(0, 9, 5)], 9, 4, max_norm=1.5)
    add("EmbeddingBag", [labels(0, 9, 5)], 9, 4, mode="max")
    add("LayerNorm RMSNorm", [STEPS], 6)
    add("GroupNorm", [IMAGES], 2, 4)
    add("SyncBatchNorm", [IMAGES], 4)
    add("LocalResponseNorm", [IMAGES], 3, 0.5)
    add("PixelShuffle PixelUnshuffle ChannelShuffle Unfold", [IMAGES], 2)
    add("Fold", [floats(8, 6)], (3, 4), 2)
    add("Unflatten", [ROWS], 1, (2, 3))
    add("Upsample UpsamplingNearest2d UpsamplingBilinear2d", [IMAGES], scale_factor=2)
    add("CosineSimilarity PairwiseDistance", [ROWS, ROWS])
    add("MultiheadAttention", [STEPS] * 3, 6, 2, batch_first=True)
    add("TransformerEncoderLayer", [STEPS], 6, 2, 8, batch_first=True)
    add("TransformerDecoderLayer", [STEPS] * 2, 6, 2, 8, batch_first=True)
    add("TransformerEncoder", [STEPS], nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2)
    add("TransformerDecoder", [STEPS] * 2, nn.TransformerDecoderLayer(6, 2, 8, batch_first=True), 2)
    add("Transformer", [STEPS] * 2, 6, 2, 1, 1, 8, batch_first=True)


def add_losses() -> None:
    def ctc(layer: nn.Module, x: Tensor, *others: Tensor) -> Tensor:
        return layer(x.log_softmax(2).transpose(0, 1), *others)

    def all_classes(layer: nn.AdaptiveLogSoftmaxWithLoss, x: Tensor) -> Tensor:
        return layer.log_prob(x)

    weight = torch.rand(6)
    for reduction in ["mean", "none"]:

        def loss(names: str, *inputs: Input, how: str = reduction, **options: Any) -> None:
            add(names, list(inputs), reduction=how, **options)

        loss("L1Loss MSELoss HuberLoss SmoothL1Loss", ROWS, ROWS)
        loss("KLDivLoss PoissonNLLLoss MultiLabelSoftMarginLoss", ROWS, shares(6))
        loss("BCELoss", shares(6), shares(6), weight=weight)
        loss("BCEWithLogitsLoss", ROWS, shares(6), pos_weight=weight)
        loss("GaussianNLLLoss", ROWS, ROWS, shares(6), full=True)
        loss("NLLLoss CrossEntropyLoss MultiMarginLoss", ROWS, labels(0, 6), weight=weight)
        loss("NLLLoss", IMAGES, labels(0, 4, 6, 6), ignore_index=2)
        loss("CrossEntropyLoss", IMAGES, labels(0, 4, 6, 6), ignore_index=2, label_smoothing=0.1)
        loss("CrossEntropyLoss", ROWS, shares(6), weight=weight, label_smoothing=0.1)
        loss("MultiLabelMarginLoss", ROWS, labels(-1, 6, 6))
        loss("SoftMarginLoss HingeEmbeddingLoss", ROWS, signs(6))
        loss("MarginRankingLoss", ROWS, ROWS, signs(6), margin=0.3)
        loss("CosineEmbeddingLoss", ROWS, ROWS, signs())
        loss("TripletMarginLoss TripletMarginWithDistanceLoss", ROWS, ROWS, ROWS, swap=True)
        loss("CTCLoss", floats(8, 5), labels(1, 5, 3), labels(6, 9), labels(0, 4), call=ctc)
    add("AdaptiveLogSoftmaxWithLoss", [floats(16)], 16, 9, [3, 6], call=all_classes)
    if hasattr(nn, "LinearCrossEntropyLoss"):
        add("LinearCrossEntropyLoss", [ROWS, labels(0, 4)], 6, 4)


def add_detection_layers() -> None:
    def boxes(corners: Tensor) -> Tensor:
        return torch.cat([corners[:, :2], corners[:, :2] + corners[:, 2:]], 1) * 5

    def pool(layer: nn.Module, x: Tensor, corners: Tensor) -> Tensor:
        images = torch.arange(x.shape[0]).flip(0)
        return layer(x, torch.cat([images[:, None], boxes(corners)], 1))

    def suppress(_: nn.Module, corners: Tensor, scores: Tensor) -> Tensor:
        every = boxes(corners.flatten(0, 1))
        return every[ops.nms(every, scores.flatten(), 0.3)]

    regions = [IMAGES, shares(4)]
    add("RoIAlign", regions, (2, 3), 1.0, -1, call=pool)
    add("RoIAlign", regions, 2, 0.5, 2, aligned=True, call=pool)
    add("RoIPool", regions, 2, 1.0, call=pool)
    add("DeformConv2d", [IMAGES, floats(18, 6, 6), shares(9, 6, 6)], 4, 2, 3, padding=1)
    add("DeformConv2d", [IMAGES, floats(24, 3, 4)], 4, 6, (2, 3), (2, 1), groups=2, bias=False)
    CASES["nms"] = Case(lambda: Calling(nn.Identity(), suppress), (shares(9, 4), shares(9)))


add_activations()
for spatial_axes in (1, 2, 3):
    add_spatial_layers(spatial_axes)
add_other_layers()
add_losses()
add_detection_layers()

#: Containers, base classes, legacy layers, and lazy ones, which become others when first called.
NO_LAYERS = re.compile(
    "Module.*|Parameter.*|Sequential|Container|DataParallel|.*Base|NLLLoss2d|CrossMapLRN2d|Lazy.*"
)


class Probe(nn.Module):
    """A layer with a loss. Each float input has a gain, whose gradient shows that of the input."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.layer = case.build()
        self.gains = nn.ParameterList(torch.rand(it(1).shape[1:]) / 2 + 0.5 for it in case.inputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(inputs, self.gains, strict=True)
        outputs = tree_leaves(
            self.layer(*(x * g if x.is_floating_point() else x for x, g in pairs))
        )
        return torch.stack([(it + 1).sin().sum() for it in outputs]).sum(), *outputs


def check(case: Case, is_decomposed: bool, path: Path) -> str:
    torch.manual_seed(0)
    module = Probe(case).eval()
    example = tuple(make(3) for make in case.inputs)
    shapes = {"inputs": tuple({0: torch.export.Dim.AUTO} for _ in example)}
    try:
        program = torch.export.export(copy.deepcopy(module), example, dynamic_shapes=shapes)
        torch.export.save(program.run_decompositions() if is_decomposed else program, path)
    except Exception as why:
        return f"PyTorch cannot export it: {str(why).strip().splitlines()[0][:100]}"
    model = describe(path)
    is_fixed = any(re.search(r"\[\d", ty) for ty in model.inputs.values())
    is_fixed |= "Fractional" in type(module.layer).__name__
    for batch in [3] if is_fixed else [3, 1]:
        inputs = [make(batch) for make in case.inputs]
        fresh = copy.deepcopy(module)
        outputs = fresh(*inputs)
        outputs[0].backward()
        expected = dict(zip(model.outputs, outputs, strict=True))
        named = fresh.named_parameters()
        expected |= {f"{name}@GRAD": it.grad for name, it in named if it.grad is not None}
        feeds = {name: it.numpy() for name, it in zip(model.inputs, inputs, strict=True)}
        fetches = (f"--fetch={name}" for name in expected)
        actual = run(path, feeds, "--backward", model.outputs[0], *fetches)
        for name, value in expected.items():
            compare(f"{name} for {batch}", actual[name], value.detach().numpy(), TOLERANCE)
    return ""


def layers_without_cases() -> list[str]:
    classes = {name: it for name, it in vars(nn).items() if isinstance(it, type)}
    layers = [name for name, it in classes.items() if issubclass(it, nn.Module)]
    return [name for name in layers if name not in CASES and not NO_LAYERS.fullmatch(name)]


def undocumented_core_operators() -> list[str]:
    page = (ROOT / "docs/pytorch.md").read_text().split("## Operators")[1]
    documented = set(re.findall(r"\w+", page))
    missing = set()
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        if namespace == "aten" and name not in documented:
            overloads = getattr(torch.ops.aten, name, None)
            operator = getattr(overloads, schema.overload_name or "default", None)
            if torch.Tag.core in getattr(operator, "tags", []):
                missing.add(name)
    return sorted(missing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decomposed", action="store_true")
    parser.add_argument("names", nargs="*", metavar="NAME")
    arguments, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    chosen = [it for it in CASES if not arguments.names or it.split("/")[0] in arguments.names]
    if arguments.decomposed:
        chosen = [it for it in chosen if not CASES[it].needs_no_grad]
    skipped = 0
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            try:
                if note := check(CASES[name], arguments.decomposed, Path(folder, "case.pt2")):
                    print(f"{name}: {note}", flush=True)
                    skipped += 1
            except (AssertionError, Refusal, RuntimeError) as failure:
                print(f"{name} FAILED: {' '.join(str(failure).split())[:400]}", flush=True)
                failures += 1
    print(f"{len(chosen) - failures - skipped} passed, {failures} failed, {skipped} not exported")
    gaps = [] if arguments.names else layers_without_cases() + undocumented_core_operators()
    if gaps:
        print("not covered:", *gaps)
    sys.exit(failures > 0 or bool(gaps))


if __name__ == "__main__":
    main()
