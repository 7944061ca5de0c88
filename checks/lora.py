"""Repeats the `contrastive` example in PyTorch, from the same adapters, and compares the two."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn import functional
from transformers import BertModel

from common import ROOT, TOLERANCE, Arrays, compare, load, run_onnx

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
# The example's settings.
SCALE, TEMPERATURE, RATE = 16 / 8, 0.05, 0.03


class Adapted(nn.Module):
    def __init__(self, base: nn.Module, adapters: Arrays, name: str) -> None:
        super().__init__()
        self.base = base
        self.lora_a = nn.Parameter(torch.tensor(adapters[f"{name}.weight.lora_a"]))
        self.lora_b = nn.Parameter(torch.tensor(adapters[f"{name}.weight.lora_b"]))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + SCALE * x @ self.lora_a @ self.lora_b


def adapted_model(adapters: Arrays) -> nn.Module:
    model = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    model.requires_grad_(False)
    for name in {key.rpartition(".weight.")[0] for key in adapters}:
        model.set_submodule(name, Adapted(model.get_submodule(name), adapters, name))
    return model


def states_of(model: nn.Module, batch: Arrays, side: str) -> Tensor:
    inputs = {name: torch.tensor(batch[f"{side}.{name}"]) for name in INPUTS}
    return model(**inputs).last_hidden_state


def loss_of(model: nn.Module, batch: Arrays) -> Tensor:
    def embed(side: str) -> Tensor:
        mask = torch.tensor(batch[f"{side}.attention_mask"])[..., None]
        return functional.normalize((states_of(model, batch, side) * mask).sum(1) / mask.sum(1))

    logits = embed("query") @ embed("answer").T / TEMPERATURE
    return functional.cross_entropy(logits, torch.arange(len(logits)))


def check(folder: Path, losses: list[float]) -> None:
    batch = load(folder / "batch.safetensors")
    model = adapted_model(load(folder / "initial.safetensors"))
    trained = {name: it for name, it in model.named_parameters() if it.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), RATE)
    for ours in losses:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        print(f"loss {ours:.6f}, and {loss.item():.6f} in PyTorch")
        compare("the loss", np.array(ours), np.array(loss.item()), TOLERANCE)
    assert losses[-1] < losses[0] / 2, "the loss has hardly fallen"

    adapters = load(folder / "adapters.safetensors")
    errors = [
        compare(name, adapters[name.replace(".lora", ".weight.lora")], it.detach().numpy(), 1e-5)
        for name, it in trained.items()
    ]
    print(f"{len(errors)} trained matrices are within {max(errors):.0e}")
    feeds = {name: batch[f"answer.{name}"] for name in INPUTS}
    merged = run_onnx(folder / "merged.onnx", feeds)["last_hidden_state"]
    expected = states_of(model, batch, "answer").detach().numpy()
    print(f"the merged model is within {compare('states', merged, expected, TOLERANCE):.0e}")


def main() -> None:
    files = [
        hf_hub_download("Xenova/all-MiniLM-L6-v2", it) for it in ["onnx/model.onnx", "vocab.txt"]
    ]
    with tempfile.TemporaryDirectory() as folder:
        example = [str(ROOT / "target/release/examples/contrastive"), *files, folder]
        lines = subprocess.check_output(example, text=True).splitlines()
        check(Path(folder), [float(line.split()[-1]) for line in lines])


if __name__ == "__main__":
    main()
