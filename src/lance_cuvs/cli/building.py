"""`build`, and its two halves `train` and `encode`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import lance_cuvs
from lance_cuvs.cli.measuring import read_queries
from lance_cuvs.cli.options import (
    Column,
    Dataset,
    Encoding,
    Output,
    Overwrite,
    RayAddress,
    Running,
    Stores,
    Training,
    option,
)
from lance_cuvs.cli.ray_connection import connected
from lance_cuvs.cli.terminal import Result, interruption, notice

_STOPPED_TRAINING = "Interrupted while training, so nothing was written. Repeat the command."
_STOPPED_ENCODING = "Interrupted. Repeat the command to resume; finished work is kept."
_Queries = Annotated[
    Path | None, option("FILE.npy", "For --codes search: real queries, one a row.", "--queries")
]


def build(
    dataset_uri: Dataset,
    *,
    output: Output,
    column: Column = None,
    overwrite: Overwrite = False,
    training: Training,
    queries: _Queries = None,
    encoding: Encoding,
    ray_address: RayAddress = None,
    running: Running,
    store: Stores,
) -> Result:
    """Train, encode, and print the Python that finalizes the index.

    Repeating an interrupted command resumes it, without training again.
    """
    from lance_cuvs.api.training import train_ivf
    from lance_cuvs.artifact import reuse
    from lance_cuvs.build.planning import parse_training, training_defaults, with_queries
    from lance_cuvs.cli import describing
    from lance_cuvs.lance_io.source import Source
    from lance_cuvs.model.quantizers import DEFAULT_INDEX_TYPE

    shared = {**running.given(), "storage_options": store.options}
    fragments = encoding.given().get("fragment_ids")
    source = Source.open(dataset_uri, column, storage_options=store.options, fragment_ids=fragments)
    root = reuse.checked_root(output, source, store.artifact_options)
    given = parse_training(**training.given())
    defaults = partial(training_defaults, given.get("index_type", DEFAULT_INDEX_TYPE))
    asked = queries and read_queries(queries)
    if asked is not None:
        given["queries"] = with_queries(defaults() | given, asked, source)[0]["queries"]
    model = reuse.reusable_model(root, source, given, defaults, overwrite=overwrite)
    with connected(encoding.executor, ray_address, running):
        if model is None:
            with interruption(_STOPPED_TRAINING):
                model = train_ivf(
                    dataset_uri, source.column.path, queries=asked, **training.given(), **shared
                )
        else:
            notice(f"Reusing the model in {root.shown}: {describing.model_line(model)}.")
        with interruption(_STOPPED_ENCODING):
            artifact = lance_cuvs.build_ivf_pq_artifact(
                dataset_uri,
                source.column.path,
                artifact_uri=output,
                training=model,
                overwrite=overwrite,
                artifact_storage_options=store.artifact_options,
                **encoding.given(),
                **shared,
            )
    return describing.artifact_result(artifact, store)


def train(
    dataset_uri: Dataset,
    *,
    output: Annotated[str, option("FILE", "Where to save the model.", "--output", "-o")],
    column: Column = None,
    overwrite: Overwrite = False,
    training: Training,
    queries: _Queries = None,
    running: Running,
    store: Stores,
) -> Result:
    """Train a model and save it, for `encode`."""
    from lance_cuvs.api.training import train_ivf
    from lance_cuvs.cli import describing, destination
    from lance_cuvs.lance_io.source import Source

    source = Source.open(dataset_uri, column, storage_options=store.options)
    destination.check_model_file(output, source, store.artifact_options, overwrite)
    shared = {**running.given(), "storage_options": store.options}
    shared["queries"] = queries and read_queries(queries)
    with interruption(_STOPPED_TRAINING):
        model = train_ivf(dataset_uri, source.column.path, **training.given(), **shared)
    model.save(output, storage_options=store.artifact_options)
    return describing.model_result(model, output)


def encode(
    dataset_uri: Dataset,
    *,
    model: Annotated[str, option("FILE", "A model that `train` saved, or an artifact.", "--model")],
    output: Output,
    column: Column = None,
    overwrite: Overwrite = False,
    encoding: Encoding,
    ray_address: RayAddress = None,
    running: Running,
    store: Stores,
) -> Result:
    """Encode a dataset with a saved model.

    Repeating an interrupted command resumes it.
    """
    from lance_cuvs.cli import describing
    from lance_cuvs.lance_io.source import Source

    training = lance_cuvs.IvfTrainingOutput.load(model, storage_options=store.artifact_options)
    source = Source.open(dataset_uri, column, storage_options=store.options)
    with connected(encoding.executor, ray_address, running), interruption(_STOPPED_ENCODING):
        artifact = lance_cuvs.build_ivf_pq_artifact(
            dataset_uri,
            source.column.path,
            artifact_uri=output,
            training=training,
            overwrite=overwrite,
            **store.given(),
            **encoding.given(),
            **running.given(),
        )
    return describing.artifact_result(artifact, store)
