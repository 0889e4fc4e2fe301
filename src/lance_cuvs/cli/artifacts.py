"""`inspect`, `verify` and `evaluate`: describing, checking and scoring an artifact."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import lance_cuvs
from lance_cuvs.cli.describing import artifact_result
from lance_cuvs.cli.measuring import K, Queries, share
from lance_cuvs.cli.options import (
    Artifact,
    Backend,
    Group,
    MovedDataset,
    Progress,
    Stores,
    numbers,
    option,
    read_matrix,
)
from lance_cuvs.cli.plot import Plot
from lance_cuvs.cli.results import Result
from lance_cuvs.runtime.wording import counted


def inspect(artifact_uri: Artifact, store: Stores) -> Result:
    """Describe an artifact, and print the Python that finalizes it."""
    artifact = lance_cuvs.IvfPqArtifactOutput.load(artifact_uri, **store.given())
    return artifact_result(artifact, store)


def verify(artifact_uri: Artifact, *, dataset_uri: MovedDataset = None, store: Stores) -> Result:
    """Check that an artifact is intact and matches its dataset."""
    artifact = lance_cuvs.IvfPqArtifactOutput.load(artifact_uri, **store.given())
    artifact.verify(dataset_uri=dataset_uri)
    rows, version = artifact.report.rows_indexed, artifact.dataset_version
    return Result(
        {"verified": True, "rows": rows, "dataset_version": version},
        [f"Intact: {counted(rows, 'row')}, which match version {version} of the dataset."],
    )


@dataclass
class Search(Group):
    k: K = None
    nprobes: Annotated[
        list[str] | None,
        option("LIST", "The settings to score. [default: 1,2,4,8,16,32,64,128]", callback=numbers),
    ] = None
    refine_factor: Annotated[
        int | None, option("N", "Rank k times this many candidates by exact distance.")
    ] = None
    num_queries: Annotated[int | None, option("N", "How many to draw. [default: 1000]")] = None
    seed: Annotated[int | None, option("N", "For drawing queries. [default: 0]")] = None
    backend: Backend = None
    dataset_uri: MovedDataset = None
    progress: Progress = True


def evaluate(
    artifact_uri: Artifact,
    *,
    queries: Queries = None,
    target_recall: Annotated[
        float | None, option("SHARE", "The recall to reach. [default: 0.9]", parser=share)
    ] = None,
    plot: Annotated[
        Path | None,
        option("FILE", "Draw recall and partition sizes, as .png, .svg or .pdf.", "--plot"),
    ] = None,
    search: Search,
    store: Stores,
) -> Result:
    """Predict recall for each nprobes, before finalizing."""
    target = target_recall or 0.9
    drawing = plot and Plot(plot.expanduser())
    artifact = lance_cuvs.IvfPqArtifactOutput.load(artifact_uri, **store.given())
    curve = artifact.evaluate(read_matrix("queries", queries), **search.given()).to_pylist()
    enough = min((row["nprobes"] for row in curve if row["recall"] >= target), default=None)
    lines = [
        "nprobes  recall  scanned",
        *(f"{row['nprobes']:7}  {row['recall']:6.3f}  {row['scanned']:7.1%}" for row in curve),
        "",
        _verdict(curve, target, enough, search.refine_factor, artifact.training.index_type),
    ]
    if drawing:
        drawing.draw(curve, target, enough, artifact.report.partition_sizes)
        lines.append(f"The plot is in {plot}")
    return Result({"curve": curve, "target_recall": target, "nprobes": enough}, lines)


def _verdict(
    curve: list[dict[str, Any]],
    target: float,
    enough: int | None,
    refine_factor: int | None,
    index_type: str,
) -> str:
    if enough is not None:
        refined = f", with refine_factor={refine_factor}" if refine_factor else ""
        return f"The smallest of these to reach recall {target:g} is nprobes={enough}{refined}."
    remedies = [f"--refine-factor {4 * refine_factor if refine_factor else 10}"]
    if max(row["scanned"] for row in curve) < 0.999:
        remedies.insert(0, "higher --nprobes")
    sizes = {"IVF_PQ": "--num-sub-vectors or --num-bits", "IVF_RQ": "--num-bits"}.get(
        index_type.replace("_HNSW", "")
    )
    longer = f"a higher {sizes}, or " if sizes else ""
    return (
        f"None of these reaches recall {target:g}. Try {' or '.join(remedies)}, or build with "
        f"{longer}another --index-type."
    )
