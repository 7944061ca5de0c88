"""Times workloads of the race in a narrow precision against f32, interleaved.

`python benches/precision/workloads.py CASES`, where CASES is a folder that `cases.py` wrote.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

CONTESTANT = Path(__file__).parents[2] / "target/release/examples/race"
RUNS = [
    "lstm-forward:int8",
    "onnx-minilm:int8",
    "onnx-minilm-1:int8",
    "onnx-resnet:int8",
    "transformer:bf16",
    "mlp:bf16",
    "onnx-minilm:bf16",
    "onnx-minilm:int4",
]


def milliseconds(args: argparse.Namespace, workload: str, precision: str, threads: int) -> float:
    case = args.cases / f"{workload}.safetensors"
    options = ["--precision", precision, "--threads", str(threads), "--seconds", args.seconds]
    output = subprocess.check_output([args.contestant, workload, case, *options], text=True)
    return float(json.loads(output.splitlines()[-1])["ms_per_step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("runs", nargs="*", default=RUNS, metavar="WORKLOAD:PRECISION")
    parser.add_argument("--contestant", default=CONTESTANT)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", default="0.4")
    args = parser.parse_args()
    print("| workload | precision | threads | f32, ms | narrow, ms | speed-up |")
    for workload, precision in (run.split(":") for run in args.runs):
        for threads in args.threads:
            rounds = [
                [milliseconds(args, workload, name, threads) for name in ("f32", precision)]
                for _ in range(args.rounds)
            ]
            wide, narrow = (statistics.median(times) for times in zip(*rounds, strict=True))
            cells = f"{wide:.2f} | {narrow:.2f} | {wide / narrow:.2f}"
            print(f"| `{workload}` | {precision} | {threads} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
