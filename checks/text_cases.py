"""Small random text models with published tokenizers, and awkward texts to give them."""

import csv
import json
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from common import COMMAND, Refusal

POSITIONS = 66
TEXTS = [
    "A short text.",
    "",
    " ",
    "x",
    'She said, "no"; then\nleft\tquietly.  Twice. ',
    " Ünïcödé café naïve Straße ΟΔΥΣΣΕΥΣ İstanbul ﬁne ①",
    "Привет, мир! 你好，世界。こんにちは 안녕하세요 مرحبا بالعالم नमस्ते สวัสดี",  # noqa: RUF001
    "emoji 👩‍👩‍👧 🇩🇪, a zero\u200bwidth space, a no\u00a0break one and e\u0301",
    "Spelt out: [SEP] [PAD] <pad> </s> <mask> [MASK] <|endoftext|>",
    "=SUM(A1:A9) isn't 3.14159 or 1,000,000; I've http://example.com/a?b=c",
    "far " * 300 + "too long",
    "supercalifragilistic" * 8,
]

ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER |= {"intermediate_size": 48, "max_position_embeddings": POSITIONS}
DECODER = ENCODER | {"num_key_value_heads": 2}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "rope_theta": 500.0}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 32}


@dataclass
class Case:
    model_type: str
    tokenizer: str
    settings: dict[str, Any] = field(default_factory=dict)
    is_decoder: bool = False

    def save(self, folder: Path, auto_class: Any, **settings: Any) -> Path:
        """Saves a model with a head of this class, and with no parameter at its usual start."""
        # Qwen's way to split texts is put on a smaller vocabulary than its own.
        is_qwen = self.model_type.startswith("qwen")
        tokenizer_class = transformers.Qwen2Tokenizer if is_qwen else transformers.AutoTokenizer
        tokenizer = tokenizer_class.from_pretrained(self.tokenizer)
        tokenizer.model_max_length = POSITIONS - 2
        # sentence-transformers would put each text into it.
        tokenizer.chat_template = None
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        ids = {
            f"{it}_token_id": getattr(tokenizer, f"{it}_token_id") for it in ("pad", "bos", "eos")
        }
        config = transformers.AutoConfig.for_model(
            self.model_type, vocab_size=len(tokenizer), **ids | self.settings | settings
        )
        torch.manual_seed(0)
        model = auto_class.from_config(config)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.2)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder


CASES = {
    "bert": Case("bert", "google-bert/bert-base-uncased", ENCODER),
    "distilbert": Case(
        "distilbert",
        "google-bert/bert-base-cased",
        {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "activation": "relu"}
        | {"max_position_embeddings": POSITIONS},
    ),
    "roberta": Case("roberta", "FacebookAI/roberta-base", ENCODER | {"type_vocab_size": 1}),
    "xlm-roberta": Case("xlm-roberta", "FacebookAI/xlm-roberta-base", ENCODER),
    "mpnet": Case("mpnet", "sentence-transformers/all-mpnet-base-v2", ENCODER),
    "gpt2": Case(
        "gpt2",
        "openai-community/gpt2",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": POSITIONS},
        is_decoder=True,
    ),
    "llama": Case(
        "llama",
        SMOLLM,
        DECODER | {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
        is_decoder=True,
    ),
    "qwen2": Case(
        "qwen2",
        SMOLLM,
        DECODER | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        is_decoder=True,
    ),
    "qwen3": Case(
        "qwen3",
        SMOLLM,
        DECODER
        | {"head_dim": 16, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1000.0}},
        is_decoder=True,
    ),
}


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def write_csv(path: Path, **columns: Iterable[object]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def call(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True)
    if done.returncode != 0:
        raise Refusal(done.stderr.strip())
    return done


def embed(model: Path | str, data: Path, *options: str) -> NDArray:
    out = data.with_suffix(".npy")
    call("embed", model, "--data", data, "--text", "text", "--out", out, *options)
    return np.asarray(np.load(out))


def predict(model: Path | str, data: Path, *options: str) -> list[dict[str, Any]]:
    out = data.with_suffix(".jsonl")
    call("predict", model, "--data", data, "--out", out, *options)
    return [json.loads(line) for line in out.read_bytes().splitlines()]


def raw_predictions(model: Path | str, data: Path, *options: str) -> NDArray:
    rows = predict(model, data, "--raw", *options)
    return np.array([np.atleast_1d(row["prediction"]) for row in rows], np.float32)


def logits_alone(model: Any, tokenizer: Any, *columns: Sequence[str]) -> list[torch.Tensor]:
    """The logits of each text or pair, in a batch of its own."""
    # The lists keep an empty second text from being taken for none.
    batches = (
        tokenizer(*([text] for text in texts), truncation=True, return_tensors="pt")
        for texts in zip(*columns, strict=True)
    )
    return [model(**batch).logits[0] for batch in batches]
