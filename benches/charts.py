"""Draws the charts of `docs/performance.md` from the files that the benchmarks write with `--json`.

    python benches/charts.py race RACE.json docs/charts/race.svg
    python benches/charts.py text TEXT.json GENERATION.json docs/charts/text.svg
    python benches/charts.py ops OPS.json docs/charts/ops.svg

It needs `matplotlib`.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

OURS = "rillgraph"
DARK, LIGHT, GREY, RED = "#1f4e86", "#7aa6d6", "#a8a8a8", "#c33"
#: The chart of the ops has this many columns.
COLUMNS = 3

plt.rcParams.update(
    {
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        # These keep the files small, and the same from run to run.
        "svg.fonttype": "none",
        "svg.hashsalt": OURS,
    }
)


def race(report: dict[str, Any]) -> Figure:
    """One bar for each workload and number of threads: the fastest peer's time over ours."""
    times: dict[int, dict[str, dict[str, float]]] = {}
    for result in report["results"]:
        if result["status"] == "ok":
            contestants = times.setdefault(result["threads"], {}).setdefault(result["workload"], {})
            contestants[result["name"]] = min(run["ms_per_step"] for run in result["runs"])

    figure, axes = plt.subplots(figsize=(7, 4.6))
    height = 0.8 / len(times)
    for series, (threads, workloads) in enumerate(times.items()):
        ratios = [
            min(ms for name, ms in contestants.items() if name != OURS) / contestants[OURS]
            for contestants in workloads.values()
        ]
        places = [row - 0.4 + (series + 0.5) * height for row in range(len(ratios))]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(places, ratios, height, color=(LIGHT, DARK)[series % 2], label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set_yticks(range(len(ratios)), list(workloads))
    axes.axvline(1, color=RED, linewidth=1)
    axes.set_xlabel("times as fast as the fastest peer (the line is a tie)")
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower right")
    return figure


def text(*reports: dict[str, dict[str, float]]) -> Figure:
    """One panel for each job, with a bar for each contestant's tokens a second."""
    jobs = {job: rates for report in reports for job, rates in report.items()}
    figure, panels = plt.subplots(math.ceil(len(jobs) / 2), 2, figsize=(10, 1.5 * len(jobs)))
    for axes, (job, rates) in zip(panels.flat, jobs.items(), strict=False):
        names = sorted(rates, key=lambda name: rates[name])
        colours = [DARK if name.startswith(OURS) else GREY for name in names]
        bars = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(f"{job}, in tokens a second", loc="left")
        axes.margins(x=0.15)
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)
    for unused in panels.flat[len(jobs) :]:
        unused.remove()
    return figure


def ops(time_ratios: dict[str, float]) -> Figure:
    """One bar for each op, from a tie to ONNX Runtime's time over ours, on a logarithmic scale."""
    speeds = sorted(((1 / ratio, name) for name, ratio in time_ratios.items()), reverse=True)
    rows = math.ceil(len(speeds) / COLUMNS)
    figure, panels = plt.subplots(1, COLUMNS, figsize=(11, 0.19 * rows + 0.7), sharex=True)
    for column, axes in enumerate(panels):
        own = speeds[column * rows : (column + 1) * rows]
        colours = [DARK if speed >= 1 else RED for speed, _ in own]
        axes.barh([name for _, name in own], [speed - 1 for speed, _ in own], left=1, color=colours)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set_xscale("log", base=4)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylim(rows - 0.5, -0.5)
    figure.supxlabel("times as fast as ONNX Runtime, on one thread")
    return figure


def main() -> None:
    charts: dict[str, Any] = {"race": race, "text": text, "ops": ops}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("chart", choices=charts)
    parser.add_argument("reports", type=Path, nargs="+")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    figure = charts[args.chart](*(json.loads(path.read_text()) for path in args.reports))
    figure.savefig(args.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
