"""Compares what `rillgraph generate` writes with `generate` of `transformers`, token by token.

By default it takes small random models of each decoder. With `--published` it takes
SmolLM2-135M-Instruct and GPT-2, which needs a few minutes.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from text_cases import CASES, SMOLLM, call, quieten, write_csv

PROMPTS = [
    "The capital of France is",
    'She said, "no"; then\nleft',
    "x",
    "你好，世界。こんにちは",  # noqa: RUF001
    "Here are three emoji: 😀",
]
#: It is read in several pieces, and only the published models have the positions for it.
LONG_PROMPT = " ".join(f"Line {number} has the square {number**2}." for number in range(40))
PAIRS = {"Who are you?": " I am a heron called Quill.", "Where do you live?": " In the reeds."}
#: It uses what published templates use, and little text, since the small models have few positions.
TEMPLATE = """\
{{ bos_token }}
{% set ns = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
        {% continue %}
    {% elif message['role'] not in ['user', 'assistant'] %}
        {{ raise_exception('unknown role') }}
    {% endif %}
    {% set ns.count = ns.count + loop.index0 %}
    {%- generation %}{{ message.content.strip().split(' ')[-1] | trim }}{% endgeneration -%}
{% endfor %}
{{ {'b': messages[0].content[:3], 'a': [ns.count, none]} | tojson }}
{{- {'b': 'é', 'a': []} | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}
{% if add_generation_prompt and tools is none %}{{ strftime_now('%Y') | length }}{% endif %}
"""
SYSTEM = "<é> Be brief."


@dataclass
class Subject:
    """A model as the command names it, and as `transformers` has loaded it."""

    source: str | Path
    model: Any
    tokenizer: Any
    folder: Path
    max_tokens: int

    def expected(self, prompt: str, chat: list[str] | None, settings: dict[str, Any]) -> list[int]:
        if chat is None:
            batch = self.tokenizer(prompt, return_tensors="pt")
        else:
            messages = [{"role": "system", "content": it} for it in chat]
            messages.append({"role": "user", "content": prompt})
            batch = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        ids = self.model.generate(
            **batch, max_new_tokens=self.max_tokens, do_sample=False, **settings
        )
        return list(ids[0, batch["input_ids"].shape[1] :].tolist())

    def written(self, prompts: Sequence[str], *options: str | Path) -> list[dict[str, Any]]:
        data, out = write_csv(self.folder / "prompts.csv", text=prompts), self.folder / "out.jsonl"
        files: list[str | Path] = ["--data", data, "--text", "text", "--out", out]
        call("generate", self.source, *files, "--max-tokens", str(self.max_tokens), *options)
        return [json.loads(line) for line in out.read_bytes().splitlines()]

    def compare(
        self,
        prompts: Sequence[str],
        *options: str | Path,
        chat: list[str] | None = None,
        **settings: Any,
    ) -> list[list[int]]:
        """`chat` has any system message, and `settings` are those of `generate` for `options`."""
        if chat is not None:
            options = (*options, "--chat", *(f"--system={it}" for it in chat))
        rows = self.written(prompts, "--batch-size", "3", *options)
        for prompt, row in zip(prompts, rows, strict=True):
            tokens = self.expected(prompt, chat, settings)
            assert row["tokens"] == tokens, (self.source, options, row, tokens)
            is_ended = tokens[-1] in settings.get("eos_token_id", [])
            text = self.tokenizer.decode(
                tokens[: -1 if is_ended else None], skip_special_tokens=True
            )
            assert row["completion"] == text, (self.source, options, row, text)
        return [row["tokens"] for row in rows]


def check_decoding(subject: Subject, prompts: Sequence[str]) -> list[list[int]]:
    subject.compare(prompts, "--repetition-penalty", "1.3", repetition_penalty=1.3)
    subject.compare(prompts[:3], "--beams", "3", num_beams=3)
    return subject.compare(prompts)


def check_end_tokens(subject: Subject, greedy: list[list[int]]) -> None:
    """Makes likely tokens end the text, so that hypotheses of several lengths compete."""
    ends = [subject.tokenizer.eos_token_id, *(tokens[index] for index, tokens in enumerate(greedy))]
    Path(subject.source, "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    subject.compare(PROMPTS, eos_token_id=ends)
    options = ["--beams", "4", "--repetition-penalty", "1.2"]
    subject.compare(PROMPTS, *options, num_beams=4, repetition_penalty=1.2, eos_token_id=ends)


def check_adapter(subject: Subject, *training: str) -> None:
    """Trains adapters with the command, and has PEFT generate with them."""
    data = write_csv(subject.folder / "pairs.csv", prompt=PAIRS, completion=PAIRS.values())
    tuned, narrow = subject.folder / "tuned", subject.folder / "narrow.rill"
    task = ["--task", "generate", "--lora", "8", "--text", "prompt", "completion"]
    call("train", subject.source, *task, "--data", data, "--out", tuned, *training)
    before = [row["tokens"] for row in subject.written(list(PAIRS))]
    subject.model = peft.PeftModel.from_pretrained(subject.model, tuned)
    after = subject.compare(list(PAIRS), "--adapter", tuned)
    assert after != before, "the adapters change nothing"
    subject.model = subject.model.unload()

    # In 16 bits the adapters stay apart from the weights, and the first tokens are still the same.
    call("convert", subject.source, narrow, "--precision", "bf16")
    apart = Subject(narrow, None, None, subject.folder, 2).written(list(PAIRS), "--adapter", tuned)
    assert [row["tokens"] for row in apart] == [tokens[:2] for tokens in after], (apart, after)


def load(source: str | Path, folder: Path, max_tokens: int) -> Subject:
    name = str(source).removeprefix("hf:")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Subject(source, model, AutoTokenizer.from_pretrained(name), folder, max_tokens)


def check_small(name: str, folder: Path) -> None:
    source = CASES[name].save(folder / name, AutoModelForCausalLM)
    (source / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    subject = load(source, folder, 10)
    greedy = check_decoding(subject, PROMPTS)
    if name in ("llama", "gpt2"):
        subject.compare(PROMPTS[:3], chat=[SYSTEM])
        check_adapter(subject, "--epochs", "5", "--lr", "0.05")
        check_end_tokens(subject, greedy)


def check_published(name: str, folder: Path) -> None:
    subject = load(f"hf:{name}", folder, 40)
    check_decoding(subject, [*PROMPTS, LONG_PROMPT])
    if subject.tokenizer.chat_template:
        questions = ["What is the capital of France?", "Write a haiku about rain."]
        subject.compare(questions, chat=[])
        subject.compare(questions, "--beams", "4", chat=[SYSTEM], num_beams=4)
    check_adapter(subject, "--epochs", "20", "--lr", "0.003")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", action="store_true", help="take the published models")
    is_published = parser.parse_args().published
    quieten()
    torch.set_num_threads(1)
    small = [name for name, case in CASES.items() if case.is_decoder]
    for name in [SMOLLM, "openai-community/gpt2"] if is_published else small:
        with tempfile.TemporaryDirectory() as folder:
            (check_published if is_published else check_small)(name, Path(folder))
        print(f"{name} generates the tokens of transformers")


if __name__ == "__main__":
    main()
