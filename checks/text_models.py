"""Compares text models with `transformers` and sentence-transformers.

`python checks/text_models.py [CASE...]` takes small random models of each architecture.
`python checks/text_models.py --published DATA.csv [ORG/NAME...]` takes published ones, and the
column `text` of a file too.
"""

import argparse
import csv
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from common import TOLERANCE, compare, run
from text_cases import (
    CASES,
    SMOLLM,
    TEXTS,
    Case,
    call,
    embed,
    logits_alone,
    predict,
    quieten,
    raw_predictions,
    write_csv,
)

PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google-bert/bert-base-cased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dslim/bert-base-NER",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilgpt2",
    SMOLLM,
]


def ours(source: Path | str) -> Path | str:
    return source if isinstance(source, Path) else f"hf:{source}"


def with_tokens(source: Path | str, texts: list[str]) -> list[str]:
    """`transformers` cannot run a text without tokens, as an empty one is for a decoder."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    return [text for text in texts if tokenizer(text)["input_ids"]]


def check_embeddings(source: Path | str, folder: Path, texts: list[str] = TEXTS) -> float:
    """An embedding depends on each token, so this compares the tokenizers too."""
    texts = with_tokens(source, texts)
    model = SentenceTransformer(
        str(source), model_kwargs={"dtype": torch.float32}, processor_kwargs={"chat_template": None}
    )
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    if source == SMOLLM:
        # `transformers` drops this model's step that splits digits. We follow `tokenizer.json`.
        published = Tokenizer.from_pretrained(SMOLLM)
        model.tokenizer.backend_tokenizer.pre_tokenizer = published.pre_tokenizer
    expected = model.encode(texts, batch_size=1)
    actual = embed(ours(source), write_csv(folder / "texts.csv", text=texts))
    return compare("embeddings", actual, expected, TOLERANCE)


def check_token_count(source: str, folder: Path, texts: list[str]) -> None:
    """Counts tokens alone, which is quick enough for a whole corpus."""
    limit = 128
    data = write_csv(folder / "corpus.csv", text=texts)
    options = ["--max-length", str(limit), "--precision", "int8", "--out", f"{folder}/corpus.npy"]
    report = call("embed", ours(source), "--data", data, "--text", "text", *options).stderr
    encoded = AutoTokenizer.from_pretrained(source)(texts, truncation=True, max_length=limit)
    assert re.findall(r"of (\d+) tokens", report) == [str(sum(map(len, encoded["input_ids"])))]


def check_classes(source: Path | str, folder: Path, has_pairs: bool) -> float:
    model = AutoModelForSequenceClassification.from_pretrained(source)
    texts = with_tokens(source, TEXTS)
    columns = {"first": texts} | ({"second": texts[3:] + texts[:3]} if has_pairs else {})
    with torch.no_grad():
        expected = logits_alone(model, AutoTokenizer.from_pretrained(source), *columns.values())
    data = write_csv(folder / "texts.csv", **columns)
    actual = raw_predictions(ours(source), data, "--text", *columns)
    return compare("logits", actual, torch.stack(expected).numpy(), TOLERANCE)


def check_tags(source: Path | str, folder: Path) -> None:
    """Each word has the likeliest tag of its first token."""
    model = AutoModelForTokenClassification.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = ["Angela Merkel met Microsoft's unbelievable engineers in Paris .", "x"]
    rows = predict(ours(source), write_csv(folder / "words.csv", text=texts), "--text", "text")
    for text, row in zip(texts, rows, strict=True):
        batch = tokenizer(f" {text}", return_tensors="pt")
        # A word starts with the first token that ends after the word before it.
        token_ends = [end for _, end in batch.encodings[0].offsets]
        word_ends = [0, *(word.end() for word in re.finditer(r"\S+", f" {text}"))][:-1]
        firsts = [int(np.argmax(np.array(token_ends) > end)) for end in word_ends]
        best = model(**batch).logits[0, firsts].softmax(-1).max(-1)
        assert row["prediction"] == [model.config.id2label[int(it)] for it in best.indices]
        np.testing.assert_allclose(row["probability"], best.values.detach(), atol=TOLERANCE)


def check_run(source: Path | str, auto_class: Any, has_gradients: bool) -> float:
    """Feeds ragged ids, and compares the logits and the gradients of their sum."""
    model = auto_class.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = [TEXTS[0], TEXTS[3], TEXTS[4], TEXTS[10][:240]]
    ids = tokenizer(texts, truncation=True)["input_ids"]
    feeds = {"input_ids": np.concatenate(ids), "input_ids.lengths": np.array(list(map(len, ids)))}
    logits = torch.cat(
        [it.reshape(-1, it.shape[-1]) for it in logits_alone(model, tokenizer, texts)]
    )
    expected = {"logits": logits}
    if has_gradients:
        logits.sum().backward()
        expected |= {f"{name}@GRAD": it.grad for name, it in model.named_parameters()}
    options = ["--backward", "logits"] * has_gradients
    actual = run(Path(ours(source)), feeds, *options, *(f"--fetch={name}" for name in expected))
    return max(
        compare(name, actual[name], it.detach().numpy(), TOLERANCE) for name, it in expected.items()
    )


def check_case(case: Case, folder: Path) -> float:
    classifier = case.save(folder / "classifier", AutoModelForSequenceClassification, num_labels=3)
    tagger = case.save(folder / "tagger", AutoModelForTokenClassification, num_labels=5)
    errors = [
        check_embeddings(case.save(folder / "base", AutoModel), folder),
        check_classes(classifier, folder, has_pairs=False),
        check_classes(classifier, folder, has_pairs=True),
        check_run(classifier, AutoModelForSequenceClassification, has_gradients=True),
    ]
    check_tags(tagger, folder)
    if case.is_decoder:
        language = case.save(folder / "language", AutoModelForCausalLM)
        errors.append(check_run(language, AutoModelForCausalLM, has_gradients=True))
        errors.append(check_embeddings(language, folder))
    return max(errors)


def check_storage(folder: Path) -> float:
    """Halves, in shards."""
    base = CASES["bert"].save(folder / "base", AutoModel)
    errors = []
    for dtype in (torch.float16, torch.bfloat16):
        stored = folder / str(dtype).replace(".", "-")
        AutoModel.from_pretrained(base, dtype=dtype).save_pretrained(stored, max_shard_size="20KB")
        AutoTokenizer.from_pretrained(base).save_pretrained(stored)
        assert len(list(stored.glob("model-*.safetensors"))) > 2
        errors.append(check_embeddings(stored, folder))
    return max(errors)


def check_pooling(folder: Path) -> float:
    """The settings of sentence-transformers, as it saves them now and as it used to."""
    base = CASES["distilbert"].save(folder / "base", AutoModel)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    layers = [modules.Transformer(str(base), max_seq_length=12), modules.Pooling(32, modes[::-1])]
    prompts = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}
    saved = folder / "saved"
    SentenceTransformer(modules=[*layers, modules.Normalize()], **prompts).save(str(saved))
    errors = [check_embeddings(saved, folder)]

    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}
    (saved / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 32} | flags)
    )
    (saved / "sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    return max(*errors, check_embeddings(saved, folder))


def check_tokenizer_settings(folder: Path) -> float:
    """Settings that `transformers` puts over those of `tokenizer.json`, and a bare vocabulary."""
    errors = []
    for name, changes in (
        ("roberta", {"add_prefix_space": True}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("bert", {"do_lower_case": False}),
    ):
        base = CASES[name].save(folder / name, AutoModel)
        settings = base / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | changes))
        errors.append(check_embeddings(base, folder))
    vocabulary = AutoTokenizer.from_pretrained(base).get_vocab()
    (base / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)), "utf-8")
    (base / "tokenizer.json").unlink()
    return max(*errors, check_embeddings(base, folder))


def check_published(name: str, folder: Path, corpus: list[str]) -> float:
    (class_name,) = transformers.AutoConfig.from_pretrained(name).architectures
    check_token_count(name, folder, corpus)
    errors = [check_embeddings(name, folder, TEXTS + corpus[::100])]
    if class_name.endswith("ForSequenceClassification"):
        errors += [check_classes(name, folder, has_pairs) for has_pairs in (False, True)]
    elif class_name.endswith("ForTokenClassification"):
        check_tags(name, folder)
    elif class_name.endswith(("ForCausalLM", "LMHeadModel")):
        errors.append(check_run(name, AutoModelForCausalLM, has_gradients=False))
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--published", type=Path, metavar="DATA.csv")
    args = parser.parse_args()
    quieten()
    others = {"storage": check_storage, "pooling": check_pooling}
    others |= {"tokenizer": check_tokenizer_settings}
    for name in args.names or (PUBLISHED if args.published else [*CASES, *others]):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if args.published:
                with args.published.open(encoding="utf-8", newline="") as file:
                    error = check_published(
                        name, folder, [it["text"] for it in csv.DictReader(file)]
                    )
            else:
                error = others[name](folder) if name in others else check_case(CASES[name], folder)
        print(f"{name}: {error:.1e}", flush=True)


if __name__ == "__main__":
    main()
