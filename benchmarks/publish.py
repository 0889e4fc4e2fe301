"""Make the manual's tables and plots from headline.json.

A page marks each place for a table as `<!-- figures: NAME -->`, up to `<!-- end -->`.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.headline import FIGURES
from benchmarks.query_cost import LANCES, RECALLS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TABLES = {
    "narrow": "10M x 128, L2",
    "wide": "4M x 768, cosine",
    "real": "1M x 384 real embeddings",
}
_PARTS = {"store": "the object store", "billion": "the billion rows"}
_USES = {
    "IVF_PQ": "The smallest index",
    "IVF_RQ": "A small index with good recall, even without refining",
    "IVF_SQ": "Data that RQ does not suit",
    "IVF_FLAT": "Exact distances",
    "IVF_HNSW_PQ": "The smallest graph index",
    "IVF_HNSW_RQ": "Cheap queries in less memory",
    "IVF_HNSW_SQ": "**Cheap queries**",
    f"{LANCES}IVF_HNSW_SQ": "For comparison",
    "IVF_HNSW_FLAT": "Cheap queries at very high recall",
}

Run = dict[str, Any]


def rounded(value: float) -> str:
    """Two digits below 1, as in 0.82, and otherwise as in 4.3 and 57."""
    return f"{value:.{2 if value < 0.995 else 1 if value < 9.95 else 0}f}"


def seconds(run: Run) -> float:
    return run["seconds"] + run.get("finalize", 0)


def timing(run: Run | None, *, is_ours: bool = False) -> str:
    if run is None:
        return ""
    time = f"**{rounded(seconds(run))} s**" if is_ours else f"{rounded(seconds(run))} s"
    return f"{time}, {run['recall']:.3f}" if "recall" in run else time


def table(header: list[str], rows: Iterable[list[str]], *, words: int = 1) -> str:
    """The first so many columns hold `words`, and the others figures."""
    rule = "|" + "-|" * words + "-:|" * (len(header) - words)
    head, *body = (re.sub(" +", " ", f"| {' | '.join(row)} |") for row in [header, *rows])
    return "\n".join([head, rule, *body])


class Manual:
    """Each public method gives the text for the place of its name."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self._host, self._runs = saved["host"], saved["figures"]
        self._machines = saved["machines"]

    def _build(self, workload: str, index_type: str) -> list[Run | None]:
        """The runs of `jit`, `prebuilt`, plain cuVS and Lance. Graphs have only their time."""
        names = "jit-index", "prebuilt-index", "cuvs", "lance-gpu", "lance-cpu"
        *runs, on_gpu, on_cpu = (self._runs.get(f"{workload}/{index_type}/{n}") for n in names)
        if "HNSW" not in index_type:
            return [*runs, on_gpu or on_cpu]
        runs.append(self._runs[f"cost/{LANCES}{index_type}"])
        return [run and {"seconds": run["seconds"]} for run in runs]

    def host(self) -> str:
        host, versions = self._host, self._host["versions"]
        cuvs = next(version for name, version in versions.items() if name.startswith("cuvs"))
        first = next(iter(self._machines.values()))
        elsewhere = [
            _PARTS.get(part, f"`{part}`") for part, mark in self._machines.items() if mark != first
        ]
        apart = f"\nThe figures for {' and '.join(elsewhere)} are from another host of that kind."
        return (
            f"The host had one {host['gpu']} and {host['cores']} cores, with lance-cuvs "
            f"{versions['lance-cuvs-core']}, pylance {versions['pylance']},\nnumba-cuda "
            f"{versions['numba-cuda']} and cuVS {cuvs}.{apart if elsewhere else ''}"
        )

    def headline(self) -> str:
        rows = []
        for workload, index_type in [
            ("narrow", "IVF_PQ"), ("wide", "IVF_PQ"), ("wide", "IVF_RQ"), ("real", "IVF_RQ"),
            ("real", "IVF_HNSW_SQ"),
        ]:  # fmt: skip
            jit, _, cuvs, lance = self._build(workload, index_type)
            label = f"{index_type}, {_TABLES[workload]}"
            rows.append([label, timing(jit, is_ours=True), timing(cuvs), timing(lance)])
        ours, lances = (self._runs[f"store/IVF_RQ/{name}"] for name in ("jit", "lance"))
        billion = timing(self._runs[f"rows/{10**9}"], is_ours=True)
        rows += [
            [
                "IVF_RQ, 2M x 768, from a simulated S3",
                timing(ours, is_ours=True),
                "",
                timing(lances),
            ],
            ["IVF_PQ, a billion x 96 (8M vectors, repeated)", billion, "", ""],
        ]
        header = [f"One {self._host['gpu']}, {self._host['cores']} cores", "lance-cuvs"]
        ours, torch = (rounded(self._runs[f"exact/{name}"]["graph"]) for name in ("jit", "torch"))
        return table([*header, "Plain cuVS, finalized by Lance", "Lance's own build"], rows) + (
            f"\n\nThe exact 10 neighbours of each of the million embeddings take **{ours} s**; "
            f"torch takes {torch} s in inexact float16."
        )

    def building(self) -> str:
        builds = (key.split("/")[:2] for key in self._runs if key.endswith("/jit-index"))
        rows = []
        for workload, index_type in builds:
            jit, *others = self._build(workload, index_type)
            rows.append(
                [f"`{workload}`, {index_type}", timing(jit, is_ours=True), *map(timing, others)]
            )
        return table(["", "`jit`", "`prebuilt`", "Plain cuVS", "Lance"], rows)

    def stages(self) -> str:
        def row(label: str, name: str, *keys: str) -> list[str]:
            runs = (self._runs[f"{workload}/IVF_PQ/{name}"] for workload in ("narrow", "wide"))
            return [label, *(", ".join(rounded(run[key]) for key in keys) for run in runs)]

        stages = "sample", "train", "encode", "write"
        rows = [
            row("Sampling, training, encoding, writing", "jit-index", *stages),
            row("Only reading the column", "read-only", "seconds"),
            row("To an artifact, and `create_index` from it", "jit", "seconds", "finalize"),
            row("Reading through Lance's scanners", "jit-scanners", "seconds"),
            row("From a cold disk", "jit-cold", "seconds"),
        ]
        return table(["IVF_PQ with `jit`, in seconds", "`narrow`", "`wide`"], rows)

    def store(self) -> str:
        def row(label: str, key: str) -> list[str]:
            run = self._runs[f"store/{key}"]
            parts = ", ".join(rounded(run[each]) for each in ("read", "write") if each in run)
            recall = f"{run['recall']:.3f}" if "recall" in run else ""
            return [
                label,
                rounded(run["seconds"]),
                parts,
                f"{run.get('read_share', 1):.2f}",
                recall,
            ]

        header = ["", "Seconds", "Of those, reading and writing", "Bytes read, over the column's"]
        rows = [
            row("One pass over 64 plain connections", "pass"),
            row("IVF_PQ", "IVF_PQ/jit"),
            row("IVF_RQ", "IVF_RQ/jit"),
            row("Lance's IVF_RQ", "IVF_RQ/lance"),
        ]
        return table([*header, "Recall"], rows)

    def rows(self) -> str:
        keys = "sample", "train", "encode", "write", "seconds", "host_gib", "gpu_gib"
        rows = [
            [f"{int(name.removeprefix('rows/')):,}", *(rounded(run[key]) for key in keys)]
            for name, run in self._runs.items()
            if name.startswith("rows/")
        ]
        stages = ["Sample, s", "Train", "Encode", "Write", "In all"]
        return table(["Rows", *stages, "Host GiB", "GPU GiB"], rows)

    def exact(self) -> str:
        runs = [self._runs[f"exact/{name}"] for name in ("jit", "prebuilt", "torch")]
        labels = {key: f"`nearest_exact`, {int(key):,} queries" for key in runs[0] if key.isdigit()}
        rows = [
            [label, *(rounded(run[key]) if key in run else "" for run in runs)]
            for key, label in (labels | {"graph": "`knn_graph` of all the rows"}).items()
        ]
        wrong = f"Rows with wrong neighbours, of {runs[0]['checked']} checked in float64"
        rows.append([wrong, *(str(run["wrong"]) for run in runs)])
        return table(["Seconds", "`jit`", "`prebuilt`", "torch"], rows)

    def types(self) -> str:
        rows = []
        for name, use in _USES.items():
            run = self._runs[f"cost/{name}"]
            costs = ["never" if math.isnan(each) else rounded(each) for each in self._costs(name)]
            label = re.sub(r"(IVF_\w+)", r"`\1`", name)
            rows.append([label, use, f"{run['row_bytes']:,.0f}", *costs])
        header = ["Type", "Pick it for", "Bytes a row", *(f"At {each}" for each in RECALLS)]
        return table(header, rows, words=2)

    def _costs(self, name: str) -> list[float]:
        run = self._runs[f"cost/{name}"]
        return [(run[str(each)] or {}).get("milliseconds", math.nan) for each in RECALLS]

    def draw_building(self, figure: Figure) -> None:
        labels = ["lance-cuvs, jit", "lance-cuvs, prebuilt", "Plain cuVS", "Lance"]
        colours = ["#1b6ca8", "#1b6ca8", "#9aa5ad", "#9aa5ad"]
        for axes, workload in zip(figure.subplots(2, sharex=True), ("narrow", "wide"), strict=True):
            times = [seconds(run) for run in self._build(workload, "IVF_PQ")]
            bars = axes.barh(labels, times, color=colours)
            axes.bar_label(bars, [f"{rounded(each)} s" for each in times], padding=3)
            axes.set_title(f"IVF_PQ, {_TABLES[workload]}", loc="left", fontweight="bold")
            axes.invert_yaxis()
            axes.margins(x=0.1)
        axes.set_xlabel("Seconds from dataset to committed index")

    def draw_query_cost(self, figure: Figure) -> None:
        axes = figure.subplots()
        for name in _USES:
            style = "k:s" if name.startswith(LANCES) else "-o" if "HNSW" in name else "--^"
            axes.plot(self._costs(name), style, label=name)
        axes.set(xlabel="Recall@10", ylabel="CPU milliseconds a query", yscale="log")
        axes.set_xticks(range(len(RECALLS)), map(str, RECALLS))
        axes.set_yticks(ticks := [2, 5, 10, 20, 50, 100], map(str, ticks))
        axes.minorticks_off()
        figure.legend(frameon=False, loc="outside right center")


def filled(page: str, manual: Manual) -> str:
    return _PLACE.sub(lambda at: f"{at[1]}\n{getattr(manual, at[2])()}\n\n{at[3]}", page)


def data_mark() -> str:
    """What a plot records of the figures that it was drawn from."""
    return f"{FIGURES.name} {hashlib.sha256(FIGURES.read_bytes()).hexdigest()[:16]}"


def save_plot(draw: Callable[[Figure], None], path: Path) -> None:
    settings = {"axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(settings | {"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        draw(figure := Figure(figsize=(8, 4), layout="constrained"))
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Source": data_mark()})


def plots(manual: Manual) -> dict[str, Callable[[Figure], None]]:
    return {"performance.svg": manual.draw_building, "query-cost.svg": manual.draw_query_cost}


def main() -> None:
    manual = Manual(json.loads(FIGURES.read_text()))
    for page in PAGES:
        page.write_text(filled(page.read_text(), manual))
    for name, draw in plots(manual).items():
        save_plot(draw, ROOT / "docs" / name)


if __name__ == "__main__":
    main()
