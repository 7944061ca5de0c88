"""Races streams against llama.cpp, on SmolLM2-135M-Instruct.

`python benches/text/generation_race.py TREEBANK FOLDER [PART...]`, where the folder TREEBANK has
the English Web Treebank's `en_ewt-ud-test.conllu.gz`, and FOLDER keeps the converted models.

| part | gives |
| --- | --- |
| speed | tokens a second in interleaved rounds, of which the best also go to `FOLDER/speed.json` |
| quality | the size of each file, and the mean KL divergence from f32 over 320 tokens |
| memory | the peak memory of the command and of llama.cpp, and the time to the first token |
| contexts | the time of a token at several lengths, and the share of the memory's bandwidth |
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import corpus
from generation_peer import PROMPT, STEPS

HERE = Path(__file__).parent
OURS = ["int8", "int4"]
THEIRS = ["q8_0", "q4_0", "bf16", "f16"]
SCORED = 320
#: The rates that go to `speed.json`, and their titles in a chart.
CHARTED = {
    "prompt_1": "reading a prompt",
    "decode_1": "decoding 1 sequence",
    "decode_16": "decoding 16 sequences",
}

Command = list[str | Path]


@dataclass
class Setting:
    folder: Path
    #: The command `rillgraph`, and the benchmark `decode`.
    command: Path
    bench: Path
    threads: int
    rounds: int
    tokenizer: Tokenizer
    ids: list[int]

    def file_of(self, name: str) -> Path:
        return self.folder / f"{name}.{'rill' if name in OURS else 'gguf'}"

    def job(self, job: str, name: str, *options: str) -> Command:
        """The command that does a job with one of our precisions, or with a type of llama.cpp."""
        threads = str(self.threads)
        if name in OURS:
            return [self.bench, job, self.file_of(name), self.folder / "ids.npz", threads, *options]
        peer: Command = [sys.executable, HERE / "generation_peer.py"]
        return [*peer, job, name, self.folder, "--threads", threads, *options]

    def use_ids(self, count: int | None = None) -> None:
        np.savez(self.folder / "ids.npz", ids=np.array(self.ids[:count]))


def report_of(command: Command) -> dict[str, float]:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    report: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return report


def speed(setting: Setting) -> None:
    reports: dict[str, list[dict[str, float]]] = {name: [] for name in OURS + THEIRS}
    for _ in range(setting.rounds):
        for name, own in reports.items():
            own.append(report_of(setting.job("race", name)))
    columns = ["prompt_1", "decode_1", "prompt_16", "decode_16"]
    print(f"| best (median) | {' | '.join(columns)} |")
    for name, own in reports.items():
        rates = [[report[column] for report in own] for column in columns]
        cells = [f"{max(it):,.0f} ({statistics.median(it):,.0f})" for it in rates]
        print(f"| {name} | {' | '.join(cells)} |")

    best = {
        title: {
            f"{'rillgraph' if name in OURS else 'llama.cpp'} {name}": max(it[column] for it in own)
            for name, own in reports.items()
        }
        for column, title in CHARTED.items()
    }
    (setting.folder / "speed.json").write_text(json.dumps(best))


def quality(setting: Setting) -> None:
    def log_probabilities(name: str) -> np.ndarray:
        report_of(setting.job("logits", name))
        logits = np.load(setting.folder / "logits.npz")["logits"].astype(np.float64)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    setting.use_ids(SCORED)
    exact = log_probabilities("f32")
    print("| | bytes | KL divergence |")
    for name in [*OURS, "q8_0", "q4_0"]:
        divergence = (np.exp(exact) * (exact - log_probabilities(name))).sum(1).mean()
        print(f"| {name} | {setting.file_of(name).stat().st_size:,} | {divergence:.4f} |")
    setting.use_ids()


def watch(command: Command) -> tuple[float, float]:
    """The seconds until a command prints its first byte, and its peak MiB."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout
    process.stdout.read(1)
    seconds = time.perf_counter() - started
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} has failed"
    return seconds, usage.ru_maxrss / 1024


def memory(setting: Setting) -> None:
    starts = range(0, 16 * (PROMPT + STEPS), PROMPT + STEPS)
    prompts = [setting.tokenizer.decode(setting.ids[at : at + PROMPT]) for at in starts]
    data = corpus.write(setting.folder / "prompts.csv", [(prompt, "") for prompt in prompts])
    many: Command = ["--data", data, "--text", "text", "--out", setting.folder / "out.jsonl"]
    print("| | peak MiB, 1 sequence | 16 sequences | seconds to the first token, median |")
    for name in OURS:
        generate: Command = [setting.command, "generate", setting.file_of(name), "--ignore-eos"]
        generate += ["--max-tokens", str(STEPS), "--threads", str(setting.threads)]
        first = statistics.median(watch([*generate, "--prompt", "Hello"])[0] for _ in range(9))
        for cache in ("f32", "f16"):
            jobs: list[Command] = [["--prompt", prompts[0]], many]
            peaks = [watch([*generate, *it, "--kv-cache", cache])[1] for it in jobs]
            print(f"| {name}, {cache} cache | {peaks[0]:.0f} | {peaks[1]:.0f} | {first:.2f} |")
    for name in ("q8_0", "q4_0"):
        jobs = [setting.job("memory", name, "--sequences", count) for count in ("1", "16")]
        net = [f"{report_of(job)['peak_mib']:.0f}" for job in jobs]
        print(f"| {name}, with Python | {' | '.join(f'{watch(job)[1]:.0f}' for job in jobs)} | |")
        print(f"| {name}, less what Python had before | {' | '.join(net)} | |")


def contexts(setting: Setting) -> None:
    lengths = (128, 2048, 8000)
    print("| ms a token | 128 | 2,048 | 8,000 | GB/s read at 128 | of the memory's |")
    for name, *options in (["int8"], ["int8", "f16"], ["int4"], ["q8_0"]):
        report = report_of(setting.job("contexts", name, *options))
        cells = [f"{report[f'ms_at_{length}']:.1f}" for length in lengths]
        if name in OURS:
            read = setting.file_of(name).stat().st_size + report["cache_bytes_at_128"]
            rate = read / report["ms_at_128"] * 1e3
            cells += [f"{rate / 1e9:.1f}", f"{report['bandwidth'] / 1e9:.1f}"]
        print(f"| {' '.join([name, *options])} | {' | '.join(cells)} |")


def built(*arguments: str) -> Path:
    """Has cargo build an executable, and gives its path."""
    command = ["cargo", *arguments, "--message-format=json"]
    lines = subprocess.run(command, cwd=HERE, stdout=subprocess.PIPE, check=True).stdout
    paths = [json.loads(line).get("executable") for line in lines.splitlines()]
    return Path([path for path in paths if path][-1])


def main() -> None:
    # A child starts with its parent's peak memory, which `quality` raises. So that comes last.
    parts = {part.__name__: part for part in (speed, memory, contexts, quality)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("treebank", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--command", type=Path, help="`rillgraph`, if it is built already")
    parser.add_argument("--bench", type=Path, help="the benchmark `decode`, likewise")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    command = args.command or built("build", "--release", "-p", "rillgraph-cli")
    bench = args.bench or built("bench", "--no-run", "-p", "rillgraph", "--bench", "decode")
    tokenizer = Tokenizer.from_file(hf_hub_download(corpus.SMOLLM, "tokenizer.json"))
    text = " ".join(text for text, _ in corpus.sentences(args.treebank, "test")[:300])
    ids = tokenizer.encode(text).ids
    setting = Setting(args.folder, command, bench, args.threads, args.rounds, tokenizer, ids)

    args.folder.mkdir(parents=True, exist_ok=True)
    setting.use_ids()
    for name in OURS:
        convert = [command, "convert", f"hf:{corpus.SMOLLM}", setting.file_of(name)]
        subprocess.run([*convert, "--precision", name], check=True, capture_output=True)
    for name in THEIRS:
        report_of(setting.job("convert", name))
    for name, part in parts.items():
        if name in args.parts:
            part(setting)


if __name__ == "__main__":
    main()
