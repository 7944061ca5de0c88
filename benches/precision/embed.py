"""Embeds real sentences with all-MiniLM-L6-v2 in each precision, beside other engines.

`python benches/precision/embed.py TREEBANK.conllu.gz [CONTESTANT...]`

Tokenising, sorting by length, padding and pooling are off the clock, and a rate counts only real
tokens. Cosines are to the sentence vectors of ONNX Runtime in f32.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

RELEASE = Path(__file__).parents[2] / "target/release"
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
Batch = dict[str, NDArray]


@dataclass
class Job:
    batches: list[Batch]
    threads: int
    #: Has the command `rillgraph`, and `examples/race`.
    release: Path
    folder: Path


@dataclass
class Contestant:
    #: The hidden states of a batch.
    encode: Callable[[Batch], NDArray]
    #: The seconds of a pass over all batches, where timing `encode` would not give them.
    time_pass: Callable[[], float] | None = None


def onnx_file(name: str) -> str:
    return str(hf_hub_download(REPOSITORY, f"onnx/{name}.onnx"))


def sorted_batches(treebank: Path, size: int, every: int) -> list[Batch]:
    with gzip.open(treebank, "rt", encoding="utf-8") as lines:
        texts = [line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")]
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    ids = sorted((encoding.ids for encoding in tokenizer.encode_batch(texts[::every])), key=len)
    batches = []
    for rows in (ids[start : start + size] for start in range(0, len(ids), size)):
        padded = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
        mask = (padded != 0).astype(np.int64)
        batches.append({"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask})
    return batches


def rillgraph(job: Job, model: str, precision: str) -> Contestant:
    name = f"{Path(model).stem}-{precision}"
    narrow, case = job.folder / f"{name}.rill", job.folder / f"{name}.safetensors"
    command = job.release / "rillgraph"
    convert = [str(command), "convert", model, str(narrow), "--precision", precision]
    subprocess.run(convert, check=True, capture_output=True)
    numbered = enumerate(job.batches)
    tensors = {f"batch.{at}.{key}": it for at, batch in numbered for key, it in batch.items()}
    safetensors.numpy.save_file(tensors, case, {"model": model})

    def encode(batch: Batch) -> NDArray:
        given, results = job.folder / "given.npz", job.folder / "results.npz"
        np.savez(given, allow_pickle=False, **batch)
        subprocess.run([command, "run", narrow, "--feed", given, "--out", results], check=True)
        return np.asarray(np.load(results)["last_hidden_state"])

    def time_pass() -> float:
        options = ["--precision", precision, "--threads", str(job.threads), "--seconds", "0"]
        output = subprocess.check_output([job.release / "examples/race", "onnx-", case, *options])
        return float(json.loads(output)["ms_per_step"]) * len(job.batches) / 1e3

    return Contestant(encode, time_pass)


def onnxruntime(job: Job, model: str) -> Contestant:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = ort.InferenceSession(model, options)
    return Contestant(lambda batch: session.run(None, batch)[0])


def tuned_for_onnxruntime(job: Job, is_quantised: bool) -> str:
    """The model after its transformer optimiser, and its quantiser with scales by channel."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused, narrow = job.folder / "fused.onnx", job.folder / "fused-int8.onnx"
    if not fused.exists():
        model = optimize_model(onnx_file("model"), "bert", num_heads=12, hidden_size=384)
        model.save_model_to_file(str(fused))
    if not is_quantised:
        return str(fused)
    quantize_dynamic(
        fused,
        narrow,
        per_channel=True,
        # Without VNNI, weights of eight bits saturate its sums.
        reduce_range="vnni" not in Path("/proc/cpuinfo").read_text(),
        weight_type=QuantType.QInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    return str(narrow)


def openvino(job: Job, precision: str) -> Contestant:
    # It would report to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    settings = {"INFERENCE_NUM_THREADS": job.threads, "INFERENCE_PRECISION_HINT": precision}
    request = ov.Core().compile_model(onnx_file("model"), "CPU", settings).create_infer_request()
    return Contestant(lambda batch: request.infer(batch)[0])


def ctranslate2(job: Job) -> Contestant:
    import ctranslate2 as ct

    folder = str(job.folder / "ctranslate2")
    ct.converters.TransformersConverter("sentence-transformers/all-MiniLM-L6-v2").convert(folder)
    encoder = ct.Encoder(folder, compute_type="int8", intra_threads=job.threads)

    def encode(batch: Batch) -> NDArray:
        rows = [ids[ids != 0].tolist() for ids in batch["input_ids"]]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return Contestant(encode)


CONTESTANTS: dict[str, Callable[[Job], Contestant]] = {
    "f32": lambda job: rillgraph(job, onnx_file("model"), "f32"),
    "bf16": lambda job: rillgraph(job, onnx_file("model"), "bf16"),
    "int8": lambda job: rillgraph(job, onnx_file("model"), "int8"),
    "int4": lambda job: rillgraph(job, onnx_file("model"), "int4"),
    "published": lambda job: rillgraph(job, onnx_file("model_quantized"), "f32"),
    "onnxruntime-published": lambda job: onnxruntime(job, onnx_file("model_quantized")),
    "onnxruntime-f32": lambda job: onnxruntime(job, tuned_for_onnxruntime(job, False)),
    "onnxruntime-int8": lambda job: onnxruntime(job, tuned_for_onnxruntime(job, True)),
    "openvino-f32": lambda job: openvino(job, "f32"),
    "openvino-bf16": lambda job: openvino(job, "bf16"),
    "ctranslate2-int8": ctranslate2,
}


def sentence_vectors(contestant: Contestant, batches: list[Batch]) -> NDArray:
    sums = [(contestant.encode(it) * it["attention_mask"][..., None]).sum(1) for it in batches]
    vectors = np.concatenate(sums)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def seconds(contestant: Contestant, batches: list[Batch]) -> float:
    # The threads of the engine before may still be spinning.
    time.sleep(0.3)
    if contestant.time_pass:
        return contestant.time_pass()
    started = time.perf_counter()
    for batch in batches:
        contestant.encode(batch)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", type=Path)
    parser.add_argument("names", nargs="*", default=list(CONTESTANTS), metavar="CONTESTANT")
    parser.add_argument("--release", type=Path, default=RELEASE)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth sentence")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    batches = sorted_batches(args.treebank, args.batch_size, args.every)
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(batches, args.threads, args.release, Path(folder))
        exact = sentence_vectors(onnxruntime(job, onnx_file("model")), batches)
        contestants = [CONTESTANTS[name](job) for name in args.names]
        cosines = [(sentence_vectors(it, batches) * exact).sum(1) for it in contestants]
        rounds = [[seconds(it, batches) for it in contestants] for _ in range(args.rounds)]
    print("| contestant | tokens a second | mean cosine | least |")
    for name, own, times in zip(args.names, cosines, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {tokens / min(times):,.0f} | {own.mean():.5f} | {own.min():.4f} |")


if __name__ == "__main__":
    main()
