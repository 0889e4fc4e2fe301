"""Draw the seconds to a searchable index, from files that `--save` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

LABELS = {
    "jit-index": "lance-cuvs, jit",
    "prebuilt-index": "lance-cuvs, prebuilt",
    "jit": "jit, through an artifact",
    "cuvs": "Plain cuVS",
    "lance-cpu": "Lance, CPU",
    "lance-gpu": "Lance, GPU",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("saved", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/performance.svg"))
    args = parser.parse_args()
    results = {key: run for path in args.saved for key, run in json.loads(path.read_text()).items()}

    figure = Figure(figsize=(8, 4), layout="constrained")
    for axes, workload in zip(figure.subplots(2, sharex=True), ("narrow", "wide"), strict=True):
        runs = {
            label: results[key]
            for name, label in LABELS.items()
            if (key := f"{workload}/{name}") in results
        }
        building = [run["seconds"] for run in runs.values()]
        finalizing = [run.get("finalize", 0) for run in runs.values()]
        axes.barh(list(runs), building, color="#2a6f97", label="Building")
        ends = axes.barh(
            list(runs), finalizing, left=building, color="#a9d6e5", label="Lance's finalizing"
        )
        totals = [f"{a + b:.1f} s" for a, b in zip(building, finalizing, strict=True)]
        axes.bar_label(ends, totals, padding=3)
        axes.set_title(workload, loc="left", fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Seconds from dataset to searchable index")
    axes.set_xlim(0, 1.1 * max(run["seconds"] + run.get("finalize", 0) for run in results.values()))
    axes.legend(frameon=False, loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
