"""Time us and the peers in alternating rounds, each in a process of its own."""

import argparse
import json
import multiprocessing
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import ours, peers
from benchmarks.run import Contender, timed_run
from benchmarks.workloads import WORKLOADS, Workload

_CUVS = ("cupy", "cuvs.neighbors.ivf_pq")
CONTENDERS = {
    "read-only": Contender(ours.read_only, on_gpu=False),
    "jit": Contender(partial(ours.build, backend="jit")),
    "prebuilt": Contender(partial(ours.build, backend="prebuilt")),
    "cpu": Contender(partial(ours.build, backend="cpu"), on_gpu=False),
    "jit-index": Contender(partial(ours.index, backend="jit")),
    "jit-default": Contender(partial(ours.index, backend="jit", is_named=False)),
    "jit-search": Contender(partial(ours.index, backend="jit", codes="search")),
    "prebuilt-index": Contender(partial(ours.index, backend="prebuilt")),
    "cpu-index": Contender(partial(ours.index, backend="cpu"), on_gpu=False),
    "cpu-search": Contender(partial(ours.index, backend="cpu", codes="search"), on_gpu=False),
    "jit-scanners": Contender(partial(ours.index, backend="jit", pages=False)),
    "jit-cold": Contender(partial(ours.index, backend="jit"), slow=True, cold=True),
    "cuvs": Contender(peers.plain_cuvs, slow=True, imports=_CUVS),
    "cuvs-scanners": Contender(partial(peers.plain_cuvs, scanners=True), slow=True, imports=_CUVS),
    "cagra": Contender(peers.cagra, slow=True, imports=("cupy", "cuvs.neighbors.cagra")),
    "lance-cpu": Contender(peers.lance_build, on_gpu=False, slow=True),
    "lance-gpu": Contender(
        partial(peers.lance_build, accelerator="cuda"), slow=True, imports=("torch",)
    ),
    "exact-jit": Contender(partial(ours.search, backend="jit")),
    "exact-prebuilt": Contender(partial(ours.search, backend="prebuilt")),
    "exact-cpu": Contender(partial(ours.search, backend="cpu"), on_gpu=False, slow=True),
}
Figures = dict[str, float]


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    """Call in a new process, which leaves no memory or CUDA context behind."""
    with own_process() as process:
        return process.submit(work, *arguments).result()


def measure(workload: Workload, args: argparse.Namespace) -> dict[str, Figures]:
    apart(workload.ensure_written)
    runs: dict[str, list[Figures]] = defaultdict(list)
    extras: dict[str, Figures] = defaultdict(dict)
    with ExitStack() as stack:
        processes = {name: stack.enter_context(own_process()) for name in args.contenders}

        def run(name: str, **options: Any) -> Figures:
            figures = (
                processes[name].submit(timed_run, CONTENDERS[name], workload, **options).result()
            )
            print(
                workload.name,
                workload.index_type,
                name,
                ours.shown([figures]),
                file=sys.stderr,
                flush=True,
            )
            return figures

        quick = [name for name in args.contenders if not CONTENDERS[name].slow]
        for name in quick:
            extras[name]["first_call"] = run(name)["seconds"]
        for number in range(max(args.rounds, args.slow_rounds)):
            for name in args.contenders:
                if number < (args.rounds if name in quick else args.slow_rounds):
                    finalize = number < args.finalize_rounds
                    runs[name].append(
                        run(name, finalize=finalize, refine_factor=args.refine_factor)
                    )
        for name in quick:  # apart from the timed runs, which polling would slow
            figures = run(name, memory=True)
            extras[name] |= {key: value for key, value in figures.items() if key.endswith("gib")}
    return {name: _summary(runs[name]) | extras[name] for name in args.contenders}


def _summary(runs: list[Figures]) -> Figures:
    seconds = [run["seconds"] for run in runs]
    return {
        **ours.medians(runs),
        "fastest": min(seconds),
        "slowest": max(seconds),
        "runs": len(runs),
    }


def regressions(
    results: dict[str, Figures], baseline: dict[str, Figures], threshold: float
) -> list[str]:
    found = []
    for name in results.keys() & baseline.keys():
        now, then = results[name], baseline[name]
        if now["seconds"] > then["seconds"] * (1 + threshold):
            found.append(f"{name} took {now['seconds']:.3g} s, against {then['seconds']:.3g} s")
        if now.get("recall", 1) < then.get("recall", 0) - 0.005:
            found.append(f"{name} has recall {now['recall']:.3f}, against {then['recall']:.3f}")
    return sorted(found)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["small"])
    add(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=["read-only", "cpu-index", "lance-cpu"],
    )
    add(
        "--index-types",
        nargs="+",
        default=["IVF_PQ"],
        help="such as IVF_SQ, or IVF_RQ:3 for 3 bits",
    )
    add("--refine-factor", type=int, help="measure searches with this as well")
    add("--rounds", type=int, default=5)
    add("--slow-rounds", type=int, default=1, help="for the peers, and from a cold disk")
    add("--finalize-rounds", type=int, default=1, help="how many rounds also measure recall")
    add("--folder", type=Path, help="keeps the datasets between runs (default: a temporary one)")
    add("--save", type=Path, help="write the figures here, as a baseline")
    add("--compare", type=Path, help="fail if slower, or of lower recall, than this baseline")
    add("--threshold", type=float, default=0.15, help="the slowdown that --compare allows")
    args = parser.parse_args()

    results: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for name, code in product(args.workloads, args.index_types):
            index_type, _, bits = code.upper().partition(":")
            workload = replace(
                WORKLOADS[name],
                folder=folder,
                index_type=index_type,
                num_bits=int(bits or 0) or None,
            )
            for contender, figures in measure(workload, args).items():
                key = f"{name}/{contender}" + f"/{code}" * (code != "IVF_PQ")
                results[key] = figures
                print(f"{key}: {ours.shown([figures])}", flush=True)
    baseline = json.loads(args.compare.read_text()) if args.compare else {}
    if args.save:
        args.save.write_text(json.dumps(results, indent=1))
    if args.compare and not results.keys() & baseline.keys():
        sys.exit(f"{args.compare} has none of these workloads and contenders.")
    sys.exit("\n".join(regressions(results, baseline, args.threshold)) or None)


if __name__ == "__main__":
    main()
