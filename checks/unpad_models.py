"""Small models of `transformers` with random weights, for the check of removing padding."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

WIDTH, VOCABULARY = 32, 50
#: `torch.export`, and the two exporters behind `torch.onnx.export`, with their extensions.
ROUTES = {"pt2": ".pt2", "onnx": ".onnx", "torchscript": "-torchscript.onnx"}
#: A model gets those of these settings that its configuration has.
SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], WIDTH),
    **dict.fromkeys(["intermediate_size", "d_ff", "hidden_dim", "ffn_dim"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 4),
    **{"head_dim": 8, "d_kv": 8, "num_key_value_heads": 2, "rotary_dim": 4},
    **{"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
    **{"vocab_size": VOCABULARY, "use_cache": False},
}


def every_token(model: "Model", hidden: Tensor, mask: Tensor) -> Tensor:
    return model.head(hidden)


def first_token(model: "Model", hidden: Tensor, mask: Tensor) -> Tensor:
    return model.head(hidden[:, 0]).tanh()


def last_token(model: "Model", hidden: Tensor, mask: Tensor) -> Tensor:
    return model.head(hidden[:, -1])


def mean_of_tokens(model: "Model", hidden: Tensor, mask: Tensor) -> Tensor:
    weights = mask.unsqueeze(-1).expand(hidden.size()).float()
    mean = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
    return nn.functional.normalize(mean, dim=1)


def convolved(model: "Model", hidden: Tensor, mask: Tensor) -> Tensor:
    return model.head(model.conv(hidden.transpose(1, 2)).transpose(1, 2).relu())


@dataclass
class Case:
    model_type: str
    #: Makes the result from the last hidden states and the mask.
    top: Callable[["Model", Tensor, Tensor], Tensor] = every_token
    settings: dict[str, Any] = field(default_factory=dict)
    attention: str | None = None
    has_positions: bool = False
    #: Words that the report has if something stays padded. Otherwise nothing may.
    cause: str | None = None


CASES = {
    "bert": Case("bert"),
    "bert-eager": Case("bert", attention="eager"),
    "bert-classifier": Case("bert", first_token),
    "bert-mean": Case("bert", mean_of_tokens),
    "bert-conv": Case("bert", convolved, cause="mixes padded positions with real ones"),
    "roberta": Case("roberta"),
    "distilbert": Case("distilbert"),
    "mpnet": Case("mpnet"),
    # PyTorch cannot export T5's fused attention to ONNX.
    "t5": Case("t5", attention="eager"),
    "deberta": Case(
        "deberta-v2",
        settings={
            "relative_attention": True,
            "pos_att_type": ["c2p", "p2c"],
            "position_buckets": 8,
        },
        # The scores of each token against all relative positions.
        cause="still padded: 4 matmuls, since",
    ),
    "modernbert": Case("modernbert", settings={"local_attention": 4}),
    "gpt2": Case("gpt2"),
    "gpt2-eager": Case("gpt2", attention="eager"),
    "llama": Case("llama"),
    "llama-last": Case("llama", last_token, attention="eager"),
    "qwen-positions": Case("qwen3", has_positions=True),
    "bloom": Case("bloom"),
    "opt": Case("opt", settings={"word_embed_proj_dim": WIDTH}),
}


class Model(nn.Module):
    """Gives a result, and a loss to which padded positions add nothing."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        kind = transformers.CONFIG_MAPPING[case.model_type]
        defaults = kind().to_dict()
        config = kind(
            **{key: it for key, it in SETTINGS.items() if key in defaults}, **case.settings
        )
        auto = (
            transformers.AutoModelForTextEncoding
            if config.is_encoder_decoder
            else transformers.AutoModel
        )
        self.body = auto.from_config(config, attn_implementation=case.attention)
        self.head = nn.Linear(WIDTH, 5)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.top = case.top

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        positions = {} if position_ids is None else {"position_ids": position_ids}
        hidden = self.body(input_ids=input_ids, attention_mask=attention_mask, **positions)[0]
        result = self.top(self, hidden, attention_mask)
        terms = (result + 0.5).sin()
        return result, (terms * attention_mask[..., None] if result.ndim == 3 else terms).sum()


def build(case: Case) -> Model:
    """The weights are large enough for attention to be far from uniform."""
    torch.manual_seed(0)
    model = Model(case).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.2) if parameter.ndim > 1 else parameter.add_(
                0.2 * torch.randn_like(parameter)
            )
    return model


def inputs(case: Case, rows: list[str]) -> dict[str, Tensor]:
    """Each row has an `x` for a token and a `.` for padding."""
    mask = torch.tensor([[int(it == "x") for it in row] for row in rows])
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    feeds = {"input_ids": ids.where(mask == 1, SETTINGS["pad_token_id"]), "attention_mask": mask}
    return feeds | (
        {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if case.has_positions else {}
    )


def export(case: Case, route: str, path: Path) -> None:
    """Writes a model with its batch and its length left open, by one of `ROUTES`."""
    example = inputs(case, ["xxxxxxx", "xxxx...", "xx....."])
    with contextlib.redirect_stdout(io.StringIO()):
        if route == "torchscript":
            axes = {name: {0: "batch", 1: "time"} for name in example}
            arguments = tuple(example.values())
            names = list(example)
            torch.onnx.export(
                build(case), arguments, path, dynamo=False, input_names=names, dynamic_axes=axes
            )
            return
        shapes = {name: dict.fromkeys([0, 1], torch.export.Dim.AUTO) for name in example}
        program = torch.export.export(build(case), (), example, dynamic_shapes=shapes)
        if route == "pt2":
            torch.export.save(program, path)
        else:
            torch.onnx.export(program, f=path, external_data=False)
