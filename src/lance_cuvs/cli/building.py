"""`build`, and its two halves `train` and `encode`."""

from pathlib import Path
from typing import Annotated

import lance_cuvs
from lance_cuvs.cli.describing import artifact_result, model_result
from lance_cuvs.cli.options import (
    Column,
    Dataset,
    Encoding,
    Output,
    Overwrite,
    Running,
    Stores,
    Training,
    given,
    option,
    read_matrix,
)
from lance_cuvs.cli.results import Result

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
    running: Running,
    store: Stores,
) -> Result:
    """Train, encode, and print the Python that finalizes the index.

    Repeating an interrupted command resumes it, without training again.
    """
    artifact = lance_cuvs.build_ivf_pq_artifact(
        dataset_uri,
        column,
        artifact_uri=output,
        overwrite=overwrite,
        queries=read_matrix("queries", queries),
        **given(training, encoding, running, store),
    )
    return artifact_result(artifact, store)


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
    model = lance_cuvs.train_ivf(
        dataset_uri,
        column,
        model_uri=output,
        overwrite=overwrite,
        queries=read_matrix("queries", queries),
        **given(training, running, store),
    )
    return model_result(model, output)


def encode(
    dataset_uri: Dataset,
    *,
    model: Annotated[str, option("FILE", "A model that `train` saved, or an artifact.", "--model")],
    output: Output,
    column: Column = None,
    overwrite: Overwrite = False,
    encoding: Encoding,
    running: Running,
    store: Stores,
) -> Result:
    """Encode a dataset with a saved model.

    Repeating an interrupted command resumes it.
    """
    training = lance_cuvs.IvfTrainingOutput.load(model, storage_options=store.artifact_options)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        dataset_uri,
        column,
        artifact_uri=output,
        training=training,
        overwrite=overwrite,
        **given(encoding, running, store),
    )
    return artifact_result(artifact, store)
