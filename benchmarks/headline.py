"""Take the headline figures, and keep them in headline.json.

`python -m benchmarks.publish` then makes the manual's tables and plots from that file.
"""

import argparse
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import lance_cuvs
from benchmarks import billion, neighbours, query_cost, store
from benchmarks.__main__ import CONTENDERS, apart, own_process
from benchmarks.ours import medians
from benchmarks.run import timed_run
from benchmarks.slow_store import slow_store
from benchmarks.workloads import WORKLOADS, Workload
from lance_cuvs.runtime.device import usable_cores

FIGURES = Path(__file__).with_name("headline.json")
_ROUNDS = 3
_OURS = ["jit-index", "prebuilt-index"]
_OTHER_PATHS = ["read-only", "jit-scanners", "jit", "jit-cold"]
_BUILDS = {
    "narrow": {"IVF_PQ": [*_OURS, "cuvs", "lance-gpu", *_OTHER_PATHS]},
    "wide": {
        "IVF_RQ": [*_OURS, "lance-cpu"],
        "IVF_PQ": [*_OURS, "cuvs", "lance-cpu", *_OTHER_PATHS],
    },
    "real": {
        **{name: [*_OURS, "lance-cpu"] for name in ("IVF_PQ", "IVF_RQ", "IVF_SQ", "IVF_FLAT")},
        "IVF_HNSW_SQ": _OURS,  # Lance's is timed when it is built for the cost of its queries
    },
}

Figures = Iterator[tuple[str, dict[str, Any]]]


def building(workload: Workload) -> Figures:
    with ExitStack() as stack:
        names = {name for names in _BUILDS[workload.name].values() for name in names}
        processes = {name: stack.enter_context(own_process()) for name in names}

        def run(name: str, typed: Workload, **options: bool) -> dict[str, float]:
            work = processes[name].submit(timed_run, CONTENDERS[name], typed, **options)
            return work.result()

        for index_type, contenders in _BUILDS[workload.name].items():
            typed = replace(workload, index_type=index_type)
            for name in contenders:
                # The first run gives the recall. Its time counts only for a slow contender.
                first = run(name, typed, finalize=True, latencies=False)
                rounds = 0 if CONTENDERS[name].slow else _ROUNDS if name in _OURS else 1
                timed = [run(name, typed) for _ in range(rounds)]
                yield f"{workload.name}/{index_type}/{name}", first | medians(timed or [first])


def query_costs(workload: Workload) -> Figures:
    with own_process() as process:
        for name in query_cost.INDEXES:
            yield f"cost/{name}", process.submit(query_cost.measure, workload, name, "jit").result()
    workload.drop_index()


def exact_search(workload: Workload) -> Figures:
    for name, rounds in {"jit": _ROUNDS, "prebuilt": _ROUNDS, "torch": 1}.items():
        arguments = workload.uri, workload.metric, name, [1000, 10_000, 100_000], rounds
        yield f"exact/{name}", apart(neighbours.measure, *arguments)


def from_a_store(workload: Workload) -> Figures:
    with slow_store(workload.folder.parent) as served:
        yield "store/pass", {"seconds": min(store.one_pass(workload, served) for _ in range(2))}
        for index_type, name in [("IVF_PQ", "jit"), ("IVF_RQ", "jit"), ("IVF_RQ", "lance")]:
            typed, rounds = replace(workload, index_type=index_type), _ROUNDS * (name == "jit")
            first, *runs = (store.timed(typed, served, name) for _ in range(1 + rounds))
            yield (
                f"store/{index_type}/{name}",
                medians(runs or [first]) | {"recall": typed.recall()},
            )


def many_rows(workload: Workload) -> Figures:
    for times in (1, 12, 125):
        figures = apart(billion.build, workload, times, "jit")
        yield f"rows/{times * workload.rows}", figures


PARTS: dict[str, tuple[str, list[Callable[[Workload], Figures]]]] = {
    "narrow": ("narrow", [building]),
    "wide": ("wide", [building]),
    "real": ("real", [building, query_costs, exact_search]),
    "store": ("half-wide", [from_a_store]),
    "billion": ("deep-part", [many_rows]),
}


def this_host() -> tuple[dict[str, Any], str]:
    """Describe the host, and give a mark that tells it from another of its kind."""
    machine = lance_cuvs.describe_machine()
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "date": date.today().isoformat(),
        "gpu": machine["devices"][0]["name"],
        "cpu": cpu and cpu[1],
        "cores": usable_cores(),
        "versions": machine["versions"],
    }, hashlib.sha256(machine["devices"][0]["id"].encode()).hexdigest()[:8]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.headline", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="has real.npy, and 50 GB of room")
    add("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    add(
        "--save",
        type=Path,
        default=FIGURES,
        help="its other parts are kept if they are of the same day, hardware and versions",
    )
    args = parser.parse_args()
    host, mark = apart(this_host)
    saved = json.loads(args.save.read_text()) if args.save.exists() else {}
    if saved.get("host") != host:
        saved = {"host": host, "machines": {}, "figures": {}}
    figures = saved["figures"]
    for part in args.parts:
        (name, steps), saved["machines"][part] = PARTS[part], mark
        workload = replace(WORKLOADS[name], folder=args.folder.resolve())
        apart(workload.ensure_written)
        for key, found in (each for step in steps for each in step(workload)):
            # Four digits are more than any run repeats.
            figures[key] = json.loads(
                json.dumps(found), parse_float=lambda x: float(f"{float(x):.4g}")
            )
            args.save.write_text(json.dumps(saved, indent=1) + "\n")
            print(key, json.dumps(figures[key]), flush=True)
        shutil.rmtree(workload.uri)
        Path(f"{workload.uri}.npz").unlink()


if __name__ == "__main__":
    main()
