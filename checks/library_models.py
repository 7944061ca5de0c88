"""Any architecture of `timm`, `torchvision` or `transformers` by its name, with random weights.

Each goes through a `.pt2` file and through ONNX, with its batch and a text's length left open.
"""

import contextlib
import copy
import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from architectures import Architecture, randomised
from common import Arrays
from published_models import Trial
from torch_models import GRADIENT_TOLERANCE, WithLoss, gradients

#: A model of `transformers` gets those of these settings that its configuration has.
SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embedding_size"], 256),
    **dict.fromkeys(["intermediate_size", "d_ff", "d_inner", "ffn_dim", "hidden_dim"], 512),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "pooler_hidden_size"], 256),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "moe_intermediate_size"], 64),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"vocab_size": 1000, "rotary_dim": 32, "use_cache": False},
}


class FirstResult(nn.Module):
    """A model that takes its inputs by these names or else in order, and may give a mapping."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        named = dict(zip(self.names, inputs, strict=False))
        result = self.model(**named) if named else self.model(*inputs)
        return next(iter(result.values())) if isinstance(result, dict) else result


def padded_texts(batch: int) -> tuple[Tensor, Tensor]:
    """The texts of a larger batch are longer, and one alone has a single token."""
    length = 1 + 15 * (batch - 1)
    mask = torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    return torch.randint(3, 1000, (batch, length)) * mask, mask.long()


def of_transformers(model_type: str) -> Architecture:
    import transformers

    kind = transformers.CONFIG_MAPPING[model_type]
    defaults = kind().to_dict()
    config = kind(**{key: it for key, it in SETTINGS.items() if isinstance(defaults.get(key), int)})
    with torch.device("meta"):
        main = transformers.AutoModel.from_config(config).main_input_name
    names = [main, "attention_mask"] if main == "input_ids" else [main]
    names += ["decoder_input_ids"] * bool(main == "input_ids" and config.is_encoder_decoder)

    def inputs(batch: int) -> tuple[Tensor, ...]:
        if main == "input_values":
            return (torch.randn(batch, 400 + 4000 * (batch - 1)),)
        if main == "pixel_values":
            side = getattr(config, "image_size", 224)
            return (torch.randn(batch, 3, *([side, side] if isinstance(side, int) else side)),)
        ids, mask = padded_texts(batch)
        return (ids, mask, ids.flip(1))[: len(names)]

    return Architecture(
        lambda: FirstResult(transformers.AutoModel.from_config(config), names), inputs
    )


def of_vision(library: str, name: str) -> Architecture:
    import timm
    import torchvision

    def build() -> nn.Module:
        if library == "timm":
            return FirstResult(timm.create_model(name), [])
        has_backbone = name in torchvision.models.list_models(torchvision.models.segmentation)
        options = {"weights_backbone": None} if has_backbone else {}
        return FirstResult(torchvision.models.get_model(name, **options), [])

    known = timm.get_pretrained_cfg(name, allow_unregistered=True) if library == "timm" else None
    size = known.input_size if known else (3, 224, 224)
    return Architecture(build, lambda batch: (torch.randn(batch, *size),))


def gradient_error(actual: Arrays, expected: Arrays) -> float:
    """The largest, over the largest gradient of all, as some are only rounding errors."""
    scale = max(float(np.abs(it).max()) for it in expected.values())
    return max(float(np.abs(actual[name] - it).max()) for name, it in expected.items()) / scale


def judge_gradients(peer_error: float, actual: Arrays, expected: Arrays) -> float:
    """In a deep network, rounding moves some units across a kink, for PyTorch in f32 too."""
    error = gradient_error(actual, expected)
    assert error < GRADIENT_TOLERANCE + 3 * peer_error, f"{error} against PyTorch's {peer_error}"
    return error


def exact_gradients(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Arrays, float]:
    """The gradients in f64, and PyTorch's largest error in f32 as the inputs' last bits vary."""
    wide = tuple(it.double() if it.is_floating_point() else it for it in inputs)
    exact = gradients(copy.deepcopy(module).double(), wide)

    def error(factor: float) -> float:
        nudged = tuple(it * factor if it.is_floating_point() else it for it in inputs)
        return gradient_error(gradients(module, nudged), exact)

    return exact, max(error(factor) for factor in (1, 1 - 3e-7, 1 + 3e-7, 1 + 6e-7))


def accepts(program: torch.export.ExportedProgram, inputs: tuple[Tensor, ...]) -> bool:
    """Whether the sizes are among those that the exporter has allowed."""
    try:
        program.module()(*inputs)
    except (AssertionError, RuntimeError):
        return False
    return True


def trials(name: str, folder: Path) -> list[Trial]:
    """`name` is `timm:NAME`, `torchvision:NAME` or `transformers:MODEL_TYPE`."""
    library, own = name.split(":")
    architecture = of_transformers(own) if library == "transformers" else of_vision(library, own)
    module = WithLoss(randomised(architecture)).eval()
    example = architecture.inputs(2)
    axes = [0, 1] if example[0].ndim == 2 else [0]
    shapes = {"inputs": tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _ in example)}
    paths = [folder / "model.pt2", folder / "model.onnx"]
    with contextlib.redirect_stdout(io.StringIO()):
        program = torch.export.export(module, example, dynamic_shapes=shapes)
        torch.export.save(program, paths[0])
        torch.onnx.export(program, f=paths[1])
    graph = onnx.load(paths[1]).graph
    signature = program.graph_signature
    state = {key: it.numpy() for key, it in module.state_dict().items()}
    # The ONNX exporter folds and transposes some weights, whose gradients are then other ones.
    unchanged = {
        it.name
        for it in graph.initializer
        if np.array_equal(onnx.numpy_helper.to_array(it), state.get(it.name, []))
    }
    # It also forgets which row of an embedding is padding, and has no gradient.
    tables = (
        key for key, it in module.named_modules() if getattr(it, "padding_idx", None) is not None
    )
    unchanged -= {f"{key}.weight" for key in tables}
    routes = [
        (paths[0], signature.user_inputs, signature.user_outputs, set(state)),
        (paths[1], [it.name for it in graph.input], [it.name for it in graph.output], unchanged),
    ]
    sizes = [graph.input[0].type.tensor_type.shape.dim[axis] for axis in axes]
    is_open = all(size.dim_param for size in sizes)

    found = []
    for batch in (1, 2, 4) if is_open else (2,):
        inputs = architecture.inputs(batch)
        with torch.no_grad():
            results = module(*inputs)
        slopes, peer_error = exact_gradients(module, inputs) if batch == 2 else ({}, 0.0)
        judge = functools.partial(judge_gradients, peer_error)
        for path, given, made, comparable in routes:
            if batch == 1 and path == paths[0] and not accepts(program, inputs):
                continue
            title = f"{path.suffix[1:]}, {list(inputs[0].shape)}"
            feeds = {key: it.numpy() for key, it in zip(given, inputs, strict=True)}
            expected = {key: it.numpy() for key, it in zip(made, results, strict=True)}
            peer = paths[1] if batch == 4 or not is_open else None
            found.append(Trial(title, path, feeds, expected, peer=peer))
            if wanted := {f"{key}@GRAD": it for key, it in slopes.items() if key in comparable}:
                options = ["--backward", made[1], *(f"--fetch={key}" for key in wanted)]
                title += f", {len(wanted)} gradients"
                found.append(Trial(title, path, feeds, wanted, judge, options))
    return found
