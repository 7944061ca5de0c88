"""Does what the example `latency` does, with ONNX Runtime.

`python onnx_latency.py MODEL FEEDS THREADS RUNS`, where the feeds are the model's inputs in order.
With no runs, it loads no model.
"""

import sys
import time

import numpy as np
import onnxruntime


def main() -> None:
    path, feeds_path, threads, runs = sys.argv[1:]
    if int(runs) == 0:
        print(0)
        return
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = int(threads), 4
    session = onnxruntime.InferenceSession(path, options)
    names = [it.name for it in session.get_inputs()]
    with np.load(feeds_path) as arrays:
        feeds = dict(zip(names, arrays.values(), strict=True))
    times = []
    for _ in range(int(runs)):
        started = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - started)
    print(min(times))


if __name__ == "__main__":
    main()
