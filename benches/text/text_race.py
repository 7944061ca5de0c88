"""Races the `rillgraph` command against tuned peers, on real sentences and published models.

`python benches/text/text_race.py TREEBANK [CONTESTANT...]`, where the folder TREEBANK has the
English Web Treebank's `en_ewt-ud-dev.conllu.gz` and `en_ewt-ud-test.conllu.gz`. A contestant may
be a pattern, such as `embed/*`.

Our clock includes reading and tokenising. For `embed` it also includes compiling, prepacking,
pooling and writing, and for training it is that of a second epoch.
"""

import argparse
import fnmatch
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import corpus
from embed_peer import PEERS

HERE = Path(__file__).parent
#: The batch size, the number of steps and the options of each way to train.
TRAINING = {
    "classify": (32, 24, "--task classify --target genre --lr 1e-4"),
    "lora": (16, 8, "--task generate --lora 8 --lr 1e-3"),
}
#: What a chart calls each job.
TITLES = {"embed": "embedding", "classify": "fine-tuning a classifier", "lora": "training LoRA"}
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@dataclass
class Setting:
    command: Path
    threads: int
    #: Has a CSV file for each job, and takes all that the contestants write.
    folder: Path


@dataclass
class Record:
    seconds: list[float] = field(default_factory=list)
    peak_mib: int = 0
    #: For embeddings, the mean and the least cosine to those of the first contestant.
    cosines: str = ""


def run(command: list[str | Path], setting: Setting, record: Record) -> str:
    """Gives all that a command has printed, and notes its peak memory."""
    with tempfile.TemporaryFile("w+") as errors:
        line = [*command, "--threads", str(setting.threads)]
        process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, text=True)
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        errors.seek(0)
        printed = errors.read() + "\n" + output
    if status != 0:
        sys.exit(printed)
    record.peak_mib = usage.ru_maxrss // 1024
    return printed.strip()


def embed(model: str, precision: str, setting: Setting, record: Record) -> float:
    files: list[str | Path] = ["--data", setting.folder / "embed.csv"]
    files += ["--out", setting.folder / "vectors.npy"]
    options = f"--text text --max-length {corpus.MAX_LENGTH} --precision {precision}".split()
    printed = run([setting.command, "embed", model, *files, *options], setting, record)
    return float(re.findall(r"tokens in ([\d.]+) s", printed)[0])


def embed_peer(peer: str, setting: Setting, record: Record) -> float:
    files = [setting.folder / "embed.csv", setting.folder / "vectors.npy"]
    printed = run([sys.executable, HERE / "embed_peer.py", peer, *files], setting, record)
    return float(printed.splitlines()[-1])


def train(job: str, model: str, extra: str, setting: Setting, record: Record) -> float:
    size, _, options = TRAINING[job]
    files: list[str | Path] = ["--data", setting.folder / f"{job}.csv"]
    files += ["--out", setting.folder / ("adapters" if job == "lora" else "trained.rill")]
    options += f" {extra} --text text --max-length {corpus.MAX_LENGTH} --batch-size {size}"
    options += " --shuffle 1 --epochs 2"
    printed = run([setting.command, "train", model, *files, *options.split()], setting, record)
    return float(json.loads(printed.splitlines()[-1])["seconds"])


def pytorch(job: str, options: str, setting: Setting, record: Record) -> float:
    script: list[str | Path] = [sys.executable, HERE / "finetune_peer.py"]
    printed = run([*script, job, setting.folder / f"{job}.csv", *options.split()], setting, record)
    return float(printed.splitlines()[-1])


def contestants() -> dict[str, Callable[[Setting, Record], float]]:
    minilm, onnx, smollm = (f"hf:{it}" for it in (corpus.MINILM, corpus.MINILM_ONNX, corpus.SMOLLM))
    unpad = "--unpad attention_mask"
    # Without bf16 instructions, PyTorch's autocast is many times slower than its f32.
    modes = ["f32", "bf16"] if HAS_BF16 else ["f32"]
    groupings = [("classify", it) for it in (2, 3, 4, 6)] + [("lora", it) for it in (2, 3, 4)]
    return {
        **{f"embed/{peer}": partial(embed_peer, peer) for peer in PEERS},
        **{f"embed/{it}": partial(embed, minilm, it) for it in ("f32", "bf16", "int8", "int4")},
        "embed/onnx": partial(embed, onnx, "f32"),
        **{
            f"{job}/pytorch-{mode}-{groups}": partial(
                pytorch, job, f"--groups {groups} {'--bf16' * (mode == 'bf16')}"
            )
            for job, groups in groupings
            for mode in modes
        },
        **{
            f"classify/{it}": partial(train, "classify", minilm, f"--precision {it}")
            for it in modes
        },
        "classify/sparse": partial(train, "classify", minilm, "--sparse-embeddings"),
        "classify/onnx": partial(train, "classify", onnx, unpad),
        **{
            f"lora/{it}": partial(train, "lora", smollm, f"--precision {it}")
            for it in [*modes, "int8"]
        },
    }


def write_data(treebank: Path, folder: Path) -> dict[str, int]:
    """Writes the CSV file of each job, and gives its number of tokens."""
    shuffled = corpus.sentences(treebank, "dev")
    random.Random(0).shuffle(shuffled)
    rows = {job: shuffled[: size * steps] for job, (size, steps, _) in TRAINING.items()}
    tokens = {}
    for job, own in (rows | {"embed": corpus.sentences(treebank, "test")}).items():
        corpus.write(folder / f"{job}.csv", own)
        model = corpus.SMOLLM if job == "lora" else corpus.MINILM
        tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(corpus.MAX_LENGTH)
        tokens[job] = sum(len(tokenizer.encode(text).ids) for text, _ in own)
    return tokens


def cosines(folder: Path) -> str:
    vectors, reference = np.load(folder / "vectors.npy"), folder / "reference.npy"
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    if not reference.exists():
        np.save(reference, vectors)
    each = (vectors * np.load(reference)).sum(1)
    return f"{each.mean():.5f}, {each.min():.4f}"


def best_rates(records: dict[str, Record], tokens: dict[str, int]) -> dict[str, dict[str, float]]:
    """The tokens a second of each engine at each job. PyTorch has its best number of groups."""
    rates: dict[str, dict[str, float]] = {}
    for name, record in records.items():
        job, _, variant = name.partition("/")
        is_peer = variant in PEERS or variant.startswith("pytorch")
        engine = " ".join(variant.split("-")[:2]) if is_peer else f"rillgraph {variant}"
        own = rates.setdefault(TITLES[job], {})
        own[engine] = max(own.get(engine, 0), tokens[job] / min(record.seconds))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="CONTESTANT")
    parser.add_argument(
        "--command", type=Path, default=HERE.parents[1] / "target/release/rillgraph"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the best rates here")
    args = parser.parse_args()
    known = contestants()
    chosen = [name for name in known if any(fnmatch.fnmatch(name, it) for it in args.patterns)]
    records = {name: Record() for name in chosen}
    with tempfile.TemporaryDirectory() as folder:
        setting = Setting(args.command, args.threads, Path(folder))
        tokens = write_data(args.treebank, setting.folder)
        for _ in range(args.rounds):
            for name, record in records.items():
                record.seconds.append(known[name](setting, record))
                record.cosines = cosines(setting.folder) if name.startswith("embed/") else ""
    print("| contestant | tokens a second, best | median | peak MiB | mean and least cosine |")
    for name, record in records.items():
        count = tokens[name.partition("/")[0]]
        rates = (
            f"{count / min(record.seconds):,.0f} | {count / statistics.median(record.seconds):,.0f}"
        )
        print(f"| {name} | {rates} | {record.peak_mib:,} | {record.cosines} |")
    if args.json:
        args.json.write_text(json.dumps(best_rates(records, tokens)))


if __name__ == "__main__":
    main()
