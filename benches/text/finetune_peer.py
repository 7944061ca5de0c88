"""PyTorch fine-tunes a published model: `python finetune_peer.py classify|lora DATA.csv`.

- `classify`: all of all-MiniLM-L6-v2, and a linear head on its mean state, learn the genres.
- `lora`: adapters of rank 8 on the queries and values of SmolLM2-135M learn the next token.

The rows are batched in their order. Each batch is sorted and cut into `--groups` parts of like
length, whose gradients add up, to spare padding. Tokenising and padding are off the clock, and so
are two steps to warm up. It prints the seconds of one pass.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import corpus

#: The model, the size of a batch and the learning rate.
JOBS = {"classify": (corpus.MINILM, 32, 1e-4), "lora": (corpus.SMOLLM, 16, 1e-3)}

Example = tuple[list[int], int]
#: Padded ids, their mask, and classes.
Part = tuple[Tensor, Tensor, Tensor]
#: The logits of a part, and their targets.
Predict = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def parts(rows: list[Example], groups: int) -> list[Part]:
    """Cuts a batch where that leaves the least padding."""
    rows = sorted(rows, key=lambda row: len(row[0]))
    # For each number of rows, the least padded size of those, and the cuts that give it.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [0])}
    for _ in range(groups):
        best = {0: best[0]} | {
            end: min(
                (size + (end - start) * len(rows[end - 1][0]), [*cuts, end])
                for start, (size, cuts) in best.items()
                if start < end
            )
            for end in range(1, len(rows) + 1)
        }
    made = []
    for start, end in itertools.pairwise(best[len(rows)][1]):
        width, own = len(rows[end - 1][0]), rows[start:end]
        ids = torch.tensor([row + [0] * (width - len(row)) for row, _ in own])
        mask = torch.arange(width) < torch.tensor([[len(row)] for row, _ in own])
        made.append((ids, mask, torch.tensor([label for _, label in own])))
    return made


def classifier(classes: int) -> tuple[Predict, list[Tensor]]:
    model = AutoModel.from_pretrained(corpus.MINILM, add_pooling_layer=False).eval()
    head = torch.nn.Linear(model.config.hidden_size, classes)

    def predict(ids: Tensor, mask: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        states = model(ids, attention_mask=mask).last_hidden_state
        return head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)), labels

    return predict, [*model.parameters(), *head.parameters()]


def adapted_language_model(dtype: torch.dtype) -> tuple[Predict, list[Tensor]]:
    from peft import LoraConfig, get_peft_model

    whole = AutoModelForCausalLM.from_pretrained(corpus.SMOLLM, dtype=dtype)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    get_peft_model(whole, config).eval()

    def predict(ids: Tensor, mask: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        states = whole.model(ids, use_cache=False).last_hidden_state
        return whole.lm_head(states[:, :-1][mask[:, 1:]]), ids[:, 1:][mask[:, 1:]]

    return predict, [weight for weight in whole.parameters() if weight.requires_grad]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bf16", action="store_true", help="autocast, with frozen weights in bf16")
    parser.add_argument("--groups", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)
    name, size, rate = JOBS[args.job]
    tokenizer, rows = AutoTokenizer.from_pretrained(name), corpus.read(args.data)
    genres = sorted({genre for _, genre in rows})
    ids = tokenizer([text for text, _ in rows], truncation=True, max_length=corpus.MAX_LENGTH)
    examples = list(zip(ids["input_ids"], [genres.index(genre) for _, genre in rows], strict=True))
    steps = [parts(examples[at : at + size], args.groups) for at in range(0, len(rows), size)]
    if args.job == "classify":
        predict, weights = classifier(len(genres))
    else:
        predict, weights = adapted_language_model(torch.bfloat16 if args.bf16 else torch.float32)
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0, fused=True)

    def train(step: list[Part]) -> None:
        is_per_text = args.job == "classify"
        count = sum(len(mask) if is_per_text else int(mask[:, 1:].sum()) for _, mask, _ in step)
        for part in step:
            with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
                logits, targets = predict(*part)
            (functional.cross_entropy(logits.float(), targets, reduction="sum") / count).backward()
        optimizer.step()
        optimizer.zero_grad()

    for step in steps[:2]:
        train(step)
    started = time.perf_counter()
    for step in steps:
        train(step)
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main()
