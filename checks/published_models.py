"""Published models and architectures as files, each with inputs of several sizes.

The first three are downloaded. The others have random weights, and are exported here.
"""

import contextlib
import functools
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from torch import Tensor, nn

from architectures import FirstOutput
from common import TOLERANCE, Arrays, compare, describe, run_unchecked_onnx
from minilm import REPOSITORY as MINILM
from minilm import feeds as sentences

RANDOM = np.random.default_rng(0)


def largest_error(actual: Arrays, expected: Arrays, tolerance: float = TOLERANCE) -> float:
    return max(compare(name, actual[name], it, tolerance) for name, it in expected.items())


@dataclass
class Trial:
    """One run of one file."""

    title: str
    path: Path
    feeds: Arrays
    expected: Arrays
    #: Gives the error, or fails if it is too large.
    judge: Callable[[Arrays, Arrays], float] = largest_error
    #: Further ones for `rillgraph run`.
    options: list[str] = field(default_factory=list)
    #: For a run that is timed, the same model for ONNX Runtime. It takes the same inputs in order.
    peer: Path | None = field(default=None, kw_only=True)


def against_runtime(title: str, path: Path, feeds: Arrays, *, is_timed: bool = False) -> Trial:
    return Trial(
        title, path, feeds, run_unchecked_onnx(path, feeds), peer=path if is_timed else None
    )


def spectrogram(waveform: NDArray) -> NDArray:
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 512)[::128]
    return np.abs(np.fft.rfft(frames * np.hanning(512)))


def spectral_distance(actual: Arrays, expected: Arrays) -> float:
    """The mean difference in decibels. What is 60 dB below the loudest counts as silent."""
    assert actual["waveform"].shape == expected["waveform"].shape, "the lengths differ"
    ours, theirs = (spectrogram(it["waveform"]) for it in (actual, expected))
    floor = theirs.max() / 1000
    return float(np.abs(20 * np.log10((ours + floor) / (theirs + floor))).mean())


def spectral_error(spread: float, actual: Arrays, expected: Arrays) -> float:
    """`spread` is how far ONNX Runtime is from itself when the style changes by a millionth.

    One decibel more is allowed. The highest frequency of a real signal has the phase 0 or π, as
    here and in PyTorch, but ONNX Runtime mostly rounds π to -π.
    """
    distance = spectral_distance(actual, expected)
    assert distance < spread + 1, f"the spectrograms are {distance:.2f} dB apart, not {spread:.2f}"
    return distance


def waveform_error(actual: Arrays, expected: Arrays) -> float:
    """The vocoder ends in an exponential, which magnifies the rounding of all before it."""
    return largest_error(actual, expected, 10 * TOLERANCE)


def kokoro(folder: Path) -> list[Trial]:
    """Its vocoder takes the phases of a sine wave's spectrum, which jump with the last bit of the
    pitch. So the whole is compared by spectrogram, and the parts before and after those by value.
    """
    path = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    model = onnx.load(path)
    makers = {output: node for node in model.graph.node for output in node.output}
    source = next(it.input[0] for it in model.graph.node if "noise_convs.0/Conv" in it.name)
    pitch = next(it.input[0] for it in model.graph.node if "f0_upsamp/Resize" in it.name)

    def declared(name: str) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3)

    model.graph.output.extend([declared(pitch), declared(source)])
    onnx.save(model, folder / "inside.onnx")
    model.graph.output.pop()
    model.graph.node.remove(makers[source])
    model.graph.input.append(declared(source))
    decoder = folder / "decoder.onnx"
    onnx.save(model, decoder)

    trials = []
    for count in (1, 3, 12, 60):
        feeds: Arrays = {
            "input_ids": np.pad(RANDOM.integers(43, 69, max(count - 2, 0)), (1, int(count > 1)))[
                None
            ],
            "style": RANDOM.normal(0, 0.1, (1, 256)).astype(np.float32),
            "speed": np.ones(1, np.float32),
        }
        inside = run_unchecked_onnx(folder / "inside.onnx", feeds)
        given = feeds | {source: inside.pop(source)}
        nudged = ({**feeds, "style": feeds["style"] + np.float32(by)} for by in (-1e-6, 1e-6))
        spread = max(spectral_distance(run_unchecked_onnx(path, it), inside) for it in nudged)
        judge = functools.partial(spectral_error, spread)
        peer = path if count > 10 else None
        trials += [
            Trial(f"{count} tokens, spectrogram", path, feeds, inside, judge, peer=peer),
            Trial(f"{count} tokens, pitch and decoder", decoder, given, inside, waveform_error),
        ]
    return trials


def piper(_: Path) -> list[Trial]:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = Path(hf_hub_download("rhasspy/piper-voices", name))

    def trial(*lengths: int) -> Trial:
        feeds: Arrays = {
            "input": RANDOM.integers(14, 60, (len(lengths), max(lengths))),
            "input_lengths": np.array(lengths),
            # The first and the last scale its noise.
            "scales": np.array([0, 1, 0], np.float32),
        }
        return against_runtime(f"{lengths} phonemes", path, feeds, is_timed=sum(lengths) > 20)

    return [trial(1), trial(3), trial(9, 4), trial(25), trial(150)]


def encoder_trials(path: Path) -> list[Trial]:
    return [
        against_runtime(f"{size} tokens", path, sentences(*size), is_timed=size[1] > 10)
        for size in [(1, 1), (2, 3), (1, 16), (16, 96)]
    ]


def minilm_optimised(folder: Path) -> list[Trial]:
    from onnxruntime.transformers.optimizer import optimize_model

    given = hf_hub_download(MINILM, "onnx/model.onnx")
    optimize_model(given, "bert", 12, 384).save_model_to_file(str(folder / "model.onnx"))
    return encoder_trials(folder / "model.onnx")


def minilm_4bit(folder: Path) -> list[Trial]:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")))
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "model.onnx"))
    return encoder_trials(folder / "model.onnx")


def exported(
    module: FirstOutput, stem: Path, runs: list[tuple[Tensor, ...]], open_axes: list[int]
) -> list[Trial]:
    """Exports on the inputs of the last run, which is timed, and compares all with PyTorch."""
    shapes = torch.export.ShapesCollection()
    for example in runs[-1]:
        shapes[example] = dict.fromkeys(open_axes, torch.export.Dim.AUTO)
    path, peer = stem.with_suffix(".pt2"), stem.with_suffix(".onnx")
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        program = torch.export.export(module.eval(), runs[-1], dynamic_shapes=shapes)
        torch.export.save(program, path)
        results = [module(*inputs) for inputs in runs]
        if hasattr(module.model.config, "num_local_experts"):
            # Grouped experts have no ONNX form. Traced, each too computes only its own tokens.
            module.model.set_experts_implementation("eager")
            torch.onnx.export(module, runs[-1], peer, dynamo=False)
        else:
            torch.onnx.export(module, runs[-1], peer)
    model = describe(path)

    def named(names: Any, values: Tensor | tuple[Tensor, ...]) -> Arrays:
        tensors = [values] if isinstance(values, Tensor) else values
        return {name: it.numpy() for name, it in zip(names, tensors, strict=True)}

    return [
        Trial(
            f"{list(inputs[0].shape)}",
            path,
            named(model.inputs, inputs),
            named(model.outputs, result),
            peer=peer if inputs is runs[-1] else None,
        )
        for inputs, result in zip(runs, results, strict=True)
    ]


def tokens(*sizes: tuple[int, int]) -> list[tuple[Tensor, ...]]:
    return [(torch.randint(1000, size),) for size in sizes]


def mamba(folder: Path) -> list[Trial]:
    """Four layers of the width of Mamba-130M. The export unrolls the steps, and so fixes them."""
    import transformers

    config = transformers.MambaConfig(vocab_size=8000, num_hidden_layers=4, use_cache=False)
    module = FirstOutput(transformers.MambaForCausalLM(config), ("input_ids",))
    short = exported(module, folder / "short", tokens((1, 1), (3, 1)), [0])
    return short + exported(module, folder / "long", tokens((1, 32), (4, 32)), [0])


def mixtral(folder: Path) -> list[Trial]:
    """Four layers with Mixtral's eight experts, at an eighth of its width."""
    import transformers

    config = transformers.MixtralConfig(
        vocab_size=8000,
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    module = FirstOutput(transformers.MixtralForCausalLM(config), ("input_ids", "attention_mask"))
    runs = [(ids, torch.ones_like(ids)) for (ids,) in tokens((1, 1), (3, 5), (2, 64))]
    return exported(module, folder / "model", runs, [0, 1])


class Detections(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = self.detector([image])[0]
        return found["boxes"], found["scores"], found["labels"]


def detection_error(actual: Arrays, expected: Arrays) -> float:
    """Detections whose scores differ only by rounding may swap, also with one that is cut off."""
    error = compare("scores", actual["scores"], expected["scores"], 1e-6)
    is_clear = expected["scores"] > expected["scores"].min() + 1e-6
    for box, label in zip(expected["boxes"][is_clear], expected["labels"][is_clear], strict=True):
        namesakes = actual["boxes"][actual["labels"] == label]
        nearest = namesakes[np.abs(namesakes - box).max(1).argmin()]
        error = max(error, compare("a box", nearest, box, TOLERANCE))
    return error


def ssdlite(folder: Path) -> list[Trial]:
    import torchvision

    detector = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    # With fresh statistics, all scores would be equal.
    for norm in (part for part in detector.modules() if isinstance(part, nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        detector.head(list(detector.backbone(torch.rand(8, 3, 320, 320) * 2 - 1).values()))
    module, path = Detections(detector).eval(), folder / "model.onnx"
    torch.onnx.export(
        module,
        (torch.rand(3, 300, 400),),
        path,
        dynamo=False,
        input_names=["image"],
        output_names=["boxes", "scores", "labels"],
        dynamic_axes={"image": {1: "height", 2: "width"}},
    )

    def trial(*size: int) -> Trial:
        feeds: Arrays = {"image": RANDOM.random((3, *size), np.float32)}
        expected, peer = run_unchecked_onnx(path, feeds), path if size == (480, 640) else None
        return Trial(f"{size} pixels", path, feeds, expected, detection_error, peer=peer)

    return [trial(1, 1), trial(33, 20), trial(320, 320), trial(480, 640)]


#: Each writes any files that it makes to the given folder.
ALL: dict[str, Callable[[Path], list[Trial]]] = {
    build.__name__: build
    for build in [kokoro, piper, minilm_optimised, minilm_4bit, mamba, mixtral, ssdlite]
}
