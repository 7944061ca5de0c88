"""A peer embeds sentences with all-MiniLM-L6-v2: `python embed_peer.py PEER DATA.csv OUT.npy`.

Tokenising, sorting by length, padding and pooling are off the clock, and so is a first run of each
fourth batch. It prints the seconds of one pass.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import corpus

Batch = dict[str, NDArray]
Encoder = Callable[[Batch], NDArray]


def onnx_file(name: str) -> str:
    return str(hf_hub_download(corpus.MINILM_ONNX, f"onnx/{name}.onnx"))


def sorted_batches(texts: list[str], size: int) -> tuple[list[Batch], list[int]]:
    """Padded batches, and which text each of their rows is."""
    tokenizer = Tokenizer.from_file(hf_hub_download(corpus.MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(corpus.MAX_LENGTH)
    ids = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
    batches = []
    for start in range(0, len(order), size):
        rows = [ids[index] for index in order[start : start + size]]
        padded = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
        mask = (padded != 0).astype(np.int64)
        batches.append({"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask})
    return batches, order


def tuned_for_onnxruntime(folder: Path, is_quantised: bool) -> str:
    """The model after its transformer optimiser, and its quantiser with scales by channel."""
    fused, narrow = folder / "fused.onnx", folder / "fused-int8.onnx"
    if not narrow.exists():
        import onnx
        from onnxruntime.quantization import QuantType, quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        model = optimize_model(onnx_file("model"), "bert", num_heads=12, hidden_size=384)
        model.save_model_to_file(str(fused))
        quantize_dynamic(
            fused,
            narrow,
            per_channel=True,
            # Without VNNI, weights of eight bits saturate its sums.
            reduce_range="vnni" not in Path("/proc/cpuinfo").read_text(),
            weight_type=QuantType.QInt8,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    return str(narrow if is_quantised else fused)


def onnxruntime(model: str, threads: int) -> Encoder:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model, options)
    return lambda batch: session.run(None, batch)[0]


def openvino(precision: str, threads: int) -> Encoder:
    # It would report to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = ov.Core().compile_model(onnx_file("model"), "CPU", settings).create_infer_request()
    return lambda batch: request.infer(batch)[0]


def ctranslate2(folder: Path, precision: str, threads: int) -> Encoder:
    import ctranslate2 as ct

    converted = folder / "ctranslate2"
    if not converted.exists():
        ct.converters.TransformersConverter(corpus.MINILM).convert(str(converted))
    encoder = ct.Encoder(str(converted), compute_type=precision, intra_threads=threads)

    def encode(batch: Batch) -> NDArray:
        rows = [ids[ids != 0].tolist() for ids in batch["input_ids"]]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return encode


#: Each gets a folder for its converted models, and the number of threads.
PEERS: dict[str, Callable[[Path, int], Encoder]] = {
    "onnxruntime-f32": lambda folder, n: onnxruntime(tuned_for_onnxruntime(folder, False), n),
    "onnxruntime-int8": lambda folder, n: onnxruntime(tuned_for_onnxruntime(folder, True), n),
    "onnxruntime-published": lambda _, n: onnxruntime(onnx_file("model_quantized"), n),
    "openvino-f32": lambda _, n: openvino("f32", n),
    "openvino-bf16": lambda _, n: openvino("bf16", n),
    "ctranslate2-f32": lambda folder, n: ctranslate2(folder, "float32", n),
    "ctranslate2-int8": lambda folder, n: ctranslate2(folder, "int8", n),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    batches, order = sorted_batches([text for text, _ in corpus.read(args.data)], args.batch_size)
    encode = PEERS[args.peer](args.out.parent, args.threads)
    for batch in batches[::-4]:
        encode(batch)
    started = time.perf_counter()
    states = [encode(batch) for batch in batches]
    print(time.perf_counter() - started)
    masks = [batch["attention_mask"][..., None] for batch in batches]
    sums = [(state * mask).sum(1) for state, mask in zip(states, masks, strict=True)]
    np.save(args.out, np.concatenate(sums)[np.argsort(order)])


if __name__ == "__main__":
    main()
