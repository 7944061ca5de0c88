"""llama.cpp runs SmolLM2-135M-Instruct: `python generation_peer.py JOB TYPE FOLDER`.

FOLDER has `ids.npz`, and takes the GGUF files. The last line of the output is JSON.

- `convert` writes the file of a type.
- `race` has 1 and 16 sequences each read a prompt and then take single steps, and gives the tokens
  a second. Choosing tokens is off the clock, and the better of flash and plain attention counts.
- `contexts` gives the milliseconds of a single step after prompts of several lengths.
- `memory` runs one sequence as in the race, and gives the MiB by which that raised the peak.
- `logits` saves the logits of all the ids as `logits.npz`.
"""

import argparse
import ctypes
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import llama_cpp as lc
import numpy as np

from corpus import SMOLLM

FILE_TYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7, "q4_0": 2, "q4_k_m": 15}
PROMPT, STEPS = 128, 64

#: A token, its position, its sequence, and whether its logits are wanted.
Row = tuple[int, int, int, bool]


def write_f32(path: Path) -> None:
    # These are slow to import, and would count in the memory of the other jobs.
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config = json.loads(Path(hf_hub_download(SMOLLM, "config.json")).read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_vocab_size(config["vocab_size"])
    out.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(SMOLLM, "model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbours where the original rotates the two halves of a head.
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        own_name = names.get_name(name, try_suffixes=(".weight",))
        assert own_name, name
        out.add_tensor(own_name, weight.float().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def convert(folder: Path, file_type: str) -> Path:
    wide, path = folder / "f32.gguf", folder / f"{file_type}.gguf"
    if not wide.exists():
        write_f32(wide)
    if not path.exists():
        options = lc.llama_model_quantize_default_params()
        options.ftype = FILE_TYPES[file_type]
        lc.llama_model_quantize(bytes(wide), bytes(path), ctypes.byref(options))
    return path


def new_context(model: Any, count: int, length: int, threads: int, flash: bool) -> Any:
    options = lc.llama_context_default_params()
    options.n_ctx, options.n_seq_max, options.flash_attn_type = length * count, count, int(flash)
    options.n_threads = options.n_threads_batch = threads
    return lc.llama_init_from_model(model, options)


def feed(context: Any, rows: list[Row]) -> float:
    """Gives the seconds that llama.cpp takes for the rows."""
    batch = lc.llama_batch_init(len(rows), 0, 1)
    batch.n_tokens = len(rows)
    for at, row in enumerate(rows):
        batch.token[at], batch.pos[at], batch.seq_id[at][0], batch.logits[at] = row
        batch.n_seq_id[at] = 1
    started = time.perf_counter()
    if lc.llama_decode(context, batch):
        raise RuntimeError("llama_decode failed")
    lc.llama_get_logits(context)
    seconds = time.perf_counter() - started
    lc.llama_batch_free(batch)
    return seconds


def rates(model: Any, ids: list[int], count: int, threads: int, flash: bool) -> dict[str, float]:
    context = new_context(model, count, 256, threads, flash)
    texts = list(enumerate(np.resize(ids, (count, PROMPT + STEPS)).tolist()))
    prompts = [(own[at], at, seq, at == PROMPT - 1) for seq, own in texts for at in range(PROMPT)]
    reading = feed(context, prompts)
    steps = range(PROMPT, PROMPT + STEPS)
    writing = sum(feed(context, [(own[at], at, seq, True) for seq, own in texts]) for at in steps)
    lc.llama_free(context)
    return {f"prompt_{count}": count * PROMPT / reading, f"decode_{count}": count * STEPS / writing}


def race(model: Any, ids: list[int], threads: int) -> dict[str, float]:
    report: dict[str, float] = {}
    for count in (1, 1, 16):
        for flash in (False, True):
            for name, rate in rates(model, ids, count, threads, flash).items():
                report[name] = max(report.get(name, 0), round(rate))
    return report


def contexts(model: Any, ids: list[int], threads: int) -> dict[str, float]:
    report: dict[str, float] = {}
    for flash in (False, True):
        context, done = new_context(model, 1, 8192, threads, flash), 0
        for length in (128, 2048, 8000):
            for start in range(done, length, 512):
                own = range(start, min(length, start + 512))
                feed(context, [(ids[at % len(ids)], at, 0, at == own[-1]) for at in own])
            done, seconds = length, []
            for _ in range(STEPS):
                seconds.append(feed(context, [(ids[0], length, 0, True)]))
                lc.llama_memory_seq_rm(lc.llama_get_memory(context), 0, length, -1)
            name = f"ms_at_{length}"
            report[name] = min(report.get(name, np.inf), statistics.median(seconds) * 1e3)
        lc.llama_free(context)
    return report


def save_logits(model: Any, ids: list[int], threads: int, path: Path) -> None:
    context = new_context(model, 1, 512, threads, flash=False)
    feed(context, [(token, at, 0, True) for at, token in enumerate(ids)])
    shape = (len(ids), lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model)))
    np.savez(path, logits=np.ctypeslib.as_array(lc.llama_get_logits(context), shape))


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["convert", "race", "contexts", "memory", "logits"])
    parser.add_argument("type", choices=FILE_TYPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--sequences", type=int, default=1, help="for the job `memory`")
    args = parser.parse_args()
    ids = np.load(args.folder / "ids.npz")["ids"].tolist()
    # Python's own memory does not count against llama.cpp.
    before = memory_mib("VmRSS")
    lc.llama_backend_init()
    path = convert(args.folder, args.type)
    model = lc.llama_model_load_from_file(bytes(path), lc.llama_model_default_params())
    report: dict[str, float] = {}
    if args.job == "race":
        report = race(model, ids, args.threads)
    elif args.job == "contexts":
        report = contexts(model, ids, args.threads)
    elif args.job == "memory":
        rates(model, ids, args.sequences, args.threads, flash=True)
        report["peak_mib"] = memory_mib("VmHWM") - before
    elif args.job == "logits":
        save_logits(model, ids, args.threads, args.folder / "logits.npz")
    print(json.dumps(report))


if __name__ == "__main__":
    main()
