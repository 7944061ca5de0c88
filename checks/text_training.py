"""Trains small text models, and has `transformers`, sentence-transformers and PEFT load them.

One step of plain SGD on one batch is repeated in PyTorch, which checks each task's loss.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import Tensor
from torch.nn import functional
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from common import TOLERANCE, compare, run
from text_cases import CASES, call, embed, logits_alone, quieten, raw_predictions, write_csv

FIRST = ["A cat sat down .", "Unbelievably loud thunder", "Go", "We sell fresh fish daily"]
SECOND = [" It purred.", " Rain came after it.", " Stop", " Cod, mostly."]
LABELS = ["pets", "weather", "other", "other"]
SCORES = [0.9, 0.5, 0.0, 0.25]
TAGS = ["O B O O O", "O O B", "O", "B O O B O"]
RATE = 0.1


def train(model: Path, out: Path, *options: str) -> float:
    """Takes a step for each epoch, and gives the first loss."""
    data = out.parent / "data.csv"
    write_csv(data, text=FIRST, second=SECOND, label=LABELS, score=SCORES, tags=TAGS)
    method = ["--optimizer", "sgd", "--lr", str(RATE)]
    lines = call("train", model, "--data", data, "--out", out, *method, *options).stdout
    return float(json.loads(lines.splitlines()[0])["loss"])


def load_whole(auto_class: Any, folder: Path) -> Any:
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def check_step(
    start: Path, auto_class: Any, loss_of: Callable[[Any], Tensor], *options: str
) -> None:
    out = start.parent / "stepped"
    shutil.rmtree(out, ignore_errors=True)
    first_loss = train(start, out, *options)
    model = auto_class.from_pretrained(start)
    loss = loss_of(model)
    loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    np.testing.assert_allclose(first_loss, loss.item(), TOLERANCE)
    stepped = dict(load_whole(auto_class, out).named_parameters())
    for name, expected in model.named_parameters():
        compare(name, stepped[name].detach().numpy(), expected.detach().numpy(), TOLERANCE)


def check_classify(folder: Path) -> None:
    auto_class = AutoModelForSequenceClassification
    names = dict(enumerate(dict.fromkeys(LABELS)))
    start = CASES["bert"].save(folder / "classes", auto_class, id2label=names)
    batch = AutoTokenizer.from_pretrained(start)(FIRST, SECOND, padding=True, return_tensors="pt")
    classes = torch.tensor([0, 1, 2, 2])
    pairs = ["--text", "text", "second"]
    check_step(start, auto_class, lambda model: model(**batch, labels=classes).loss, *pairs)

    start = CASES["bert"].save(folder / "score", auto_class, num_labels=1)
    options = [*pairs, "--target", "score", "--loss", "mse"]
    check_step(
        start, auto_class, lambda it: it(**batch, labels=torch.tensor(SCORES)).loss, *options
    )


def check_tag(folder: Path) -> None:
    auto_class = AutoModelForTokenClassification
    start = CASES["distilbert"].save(folder / "tagger", auto_class, id2label={0: "O", 1: "B"})
    words = [text.split() for text in FIRST]
    tokenizer = AutoTokenizer.from_pretrained(start)
    batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for row, tags in enumerate(TAGS):
        for word, tag in enumerate(tags.split()):
            labels[row, batch.word_to_tokens(row, word).start] = "OB".index(tag)
    options = ["--task", "tag", "--text", "text", "--target", "tags"]
    check_step(start, auto_class, lambda model: model(**batch, labels=labels).loss, *options)


def check_embed(folder: Path) -> None:
    start = CASES["mpnet"].save(folder / "encoder", AutoModel)
    tokenizer = AutoTokenizer.from_pretrained(start)

    def cosines(model: Any) -> Tensor:
        def vector(text: str) -> Tensor:
            return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)

        first, second = (torch.stack([vector(it) for it in side]) for side in (FIRST, SECOND))
        return functional.normalize(first) @ functional.normalize(second).T

    def ranking(model: Any) -> Tensor:
        return functional.cross_entropy(cosines(model) * 20, torch.arange(len(FIRST)))

    def scored(model: Any) -> Tensor:
        return functional.mse_loss(cosines(model).diagonal(), torch.tensor(SCORES))

    options = ["--task", "embed", "--text", "text", "second"]
    check_step(start, AutoModel, ranking, *options)
    check_step(start, AutoModel, scored, *options, "--target", "score")
    expected = SentenceTransformer(str(folder / "stepped")).encode(FIRST)
    compare("embeddings", embed(folder / "stepped", folder / "data.csv"), expected, TOLERANCE)


def check_embed_adapters(folder: Path) -> None:
    """A folder of adapters has the pooling of its base."""
    encoder = str(CASES["bert"].save(folder / "encoder", AutoModel))
    layers = [modules.Transformer(encoder), modules.Pooling(32, "cls")]
    SentenceTransformer(modules=layers).save(str(folder / "base"))
    options = ["--task", "embed", "--text", "text", "second", "--lora", "2", "--epochs", "3"]
    train(folder / "base", folder / "adapters", *options)
    expected = SentenceTransformer(str(folder / "adapters")).encode(FIRST)
    compare("embeddings", embed(folder / "adapters", folder / "data.csv"), expected, TOLERANCE)


def check_language(folder: Path) -> None:
    start = CASES["qwen3"].save(folder / "decoder", AutoModelForCausalLM)
    tokenizer = AutoTokenizer.from_pretrained(start)

    def loss(model: Any, prompts: list[str], completions: list[str]) -> Tensor:
        losses = []
        for prompt, completion in zip(prompts, completions, strict=True):
            given, learnt = tokenizer([prompt, completion])["input_ids"]
            ids = torch.tensor([*given, *learnt, tokenizer.eos_token_id])
            each = functional.cross_entropy(
                model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            losses.append(each[max(len(given) - 1, 0) :])
        return torch.cat(losses).mean()

    options = ["--task", "generate", "--text", "text"]
    check_step(start, AutoModelForCausalLM, lambda it: loss(it, [""] * 4, FIRST), *options)
    check_step(start, AutoModelForCausalLM, lambda it: loss(it, FIRST, SECOND), *options, "second")


def require_same_classes(ours: Path, theirs: Any, tokenizer_folder: Path) -> None:
    with torch.no_grad():
        expected = logits_alone(theirs, AutoTokenizer.from_pretrained(tokenizer_folder), FIRST)
    actual = raw_predictions(
        ours, write_csv(ours.parent / "texts.csv", text=FIRST), "--text", "text"
    )
    compare("logits", actual, torch.stack(expected).numpy(), TOLERANCE)


def check_new_heads(folder: Path) -> None:
    """A model without a head gets one, whole or with adapters, as a folder and as one file."""
    auto_class = AutoModelForSequenceClassification
    options = ["--task", "classify", "--text", "text", "--epochs", "3"]
    for name in ("bert", "distilbert", "roberta", "gpt2", "llama"):
        base = CASES[name].save(folder / name, AutoModel)
        whole, adapters = folder / f"{name}-whole", folder / f"{name}-adapters"
        train(base, whole, *options)
        model = load_whole(auto_class, whole)
        assert list(model.config.id2label.values()) == sorted(set(LABELS))
        require_same_classes(whole, model, whole)

        for out in (adapters, adapters.with_suffix(".rill")):
            train(base, out, *options, "--lora", "4")
        adapted = peft.PeftModel.from_pretrained(
            auto_class.from_pretrained(base, num_labels=3), adapters
        )
        for out in (adapters, adapters.with_suffix(".rill")):
            require_same_classes(out, adapted, adapters)


def check_language_adapters(folder: Path) -> None:
    """PEFT loads our adapters, and we load those that it has saved."""
    for name in ("gpt2", "llama"):
        base = CASES[name].save(folder / name, AutoModelForCausalLM)
        ours, theirs = folder / f"{name}-ours", folder / f"{name}-theirs"
        train(base, ours, "--task", "generate", "--text", "text", "--lora", "2", "--epochs", "3")
        settings = {"target_modules": "all-linear", "init_lora_weights": False, "use_rslora": True}
        # GPT-2's output layer is tied, until PEFT trains it by itself.
        config = peft.LoraConfig(
            modules_to_save=["lm_head"],
            task_type="CAUSAL_LM",
            fan_in_fan_out=name == "gpt2",
            **settings,
        )
        adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
        with torch.no_grad():
            adapted.lm_head.weight.mul_(1.5)
        adapted.save_pretrained(theirs)

        ids = torch.tensor([5, 300, 17, 4000])
        unadapted = AutoModelForCausalLM.from_pretrained(base)(ids[None]).logits[0]
        for adapters in (ours, theirs):
            logits = peft.AutoPeftModelForCausalLM.from_pretrained(adapters)(ids[None]).logits[0]
            assert (logits - unadapted).abs().max() > 100 * TOLERANCE
            feeds = {"input_ids": ids.numpy(), "input_ids.lengths": np.array([len(ids)])}
            compare("logits", run(adapters, feeds)["logits"], logits.detach().numpy(), TOLERANCE)


def check_onnx_folder(folder: Path) -> None:
    """A published folder with only an ONNX file embeds as its original does, and learns."""
    data = write_csv(folder / "texts.csv", text=FIRST)
    imported = embed("hf:Xenova/all-MiniLM-L6-v2", data)
    original = embed("hf:sentence-transformers/all-MiniLM-L6-v2", data)
    unit = imported / np.linalg.norm(imported, axis=1, keepdims=True)
    compare("embeddings", unit, original, TOLERANCE)
    options = ["--task", "classify", "--text", "text", "--epochs", "8"]
    train(Path("hf:Xenova/all-MiniLM-L6-v2"), folder / "trained.rill", *options)
    assert list(raw_predictions(folder / "trained.rill", data).argmax(1)) == [1, 2, 0, 0]


def check_onnx_decoder(folder: Path) -> None:
    """This classifier finds the end of a text by the token that it is padded with."""
    auto_class = AutoModelForSequenceClassification
    saved = CASES["gpt2"].save(folder / "decoder", auto_class, use_cache=False)
    model = auto_class.from_pretrained(saved)
    batch = AutoTokenizer.from_pretrained(saved)(FIRST, padding=True, return_tensors="pt")
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    shapes = {name: {0: "batch", 1: "time"} for name in inputs}
    path = saved / "model.onnx"
    torch.onnx.export(
        model,
        (),
        path,
        kwargs=inputs,
        output_names=["logits"],
        dynamic_shapes=shapes,
        verbose=False,
    )
    require_same_classes(path, model, saved)


CHECKS = [
    check_classify,
    check_tag,
    check_embed,
    check_embed_adapters,
    check_onnx_decoder,
    check_language,
    check_new_heads,
    check_language_adapters,
    check_onnx_folder,
]


def main() -> None:
    quieten()
    for check in CHECKS:
        name = check.__name__.removeprefix("check_")
        if name in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                check(Path(folder))
            print(f"{name}: ok", flush=True)


if __name__ == "__main__":
    main()
