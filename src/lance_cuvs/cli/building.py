"""`build`, and its two halves `train` and `encode`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

import lance_cuvs
from lance_cuvs.cli.options import (
    Column,
    Dataset,
    Encoding,
    Executor,
    Output,
    Overwrite,
    RayAddress,
    Running,
    Store,
    Training,
    option,
)
from lance_cuvs.cli.terminal import Result, interruption, notice
from lance_cuvs.errors import BackendUnavailableError

_STOPPED_TRAINING = "Interrupted while training, so nothing was written. Repeat the command."
_STOPPED_ENCODING = "Interrupted. Repeat the command to resume; finished work is kept."


def build(
    dataset_uri: Dataset,
    *,
    output: Output,
    column: Column = None,
    overwrite: Overwrite = False,
    training: Training,
    encoding: Encoding,
    ray_address: RayAddress = None,
    running: Running,
    store: Store,
) -> Result:
    """Train, encode, and print the Python that finalizes the index.

    Repeating an interrupted command resumes it, without training again.
    """
    from lance_cuvs.api import train_ivf_pq
    from lance_cuvs.cli import describing, destination, recipe
    from lance_cuvs.source import Source

    shared = {**running.given(), "storage_options": store.options}
    fragments = encoding.given().get("fragment_ids")
    source = Source.open(dataset_uri, column, storage_options=store.options, fragment_ids=fragments)
    root = destination.artifact_root(output, source, store.options)
    model = recipe.reusable_model(root, source, training, overwrite)
    with _cluster(encoding.executor, ray_address, running):
        if model is None:
            with interruption(_STOPPED_TRAINING):
                model = train_ivf_pq(dataset_uri, source.column.path, **training.given(), **shared)
        else:
            notice(f"Reusing the model in {root.shown}: {describing.model_line(model)}.")
        with interruption(_STOPPED_ENCODING):
            artifact = lance_cuvs.build_ivf_pq_artifact(
                dataset_uri,
                source.column.path,
                artifact_uri=output,
                training=model,
                overwrite=overwrite,
                **encoding.given(),
                **shared,
            )
    return describing.artifact_result(artifact, store.options)


def train(
    dataset_uri: Dataset,
    *,
    output: Annotated[str, option("FILE", "Where to save the model.", "--output", "-o")],
    column: Column = None,
    overwrite: Overwrite = False,
    training: Training,
    running: Running,
    store: Store,
) -> Result:
    """Train a model and save it, for `encode`."""
    from lance_cuvs.api import train_ivf_pq
    from lance_cuvs.cli import describing, destination
    from lance_cuvs.source import Source

    source = Source.open(dataset_uri, column, storage_options=store.options)
    destination.check_model_file(output, source, store.options, overwrite)
    shared = {**running.given(), "storage_options": store.options}
    with interruption(_STOPPED_TRAINING):
        model = train_ivf_pq(dataset_uri, source.column.path, **training.given(), **shared)
    model.save(output, storage_options=store.options)
    return describing.model_result(model, output)


def encode(
    dataset_uri: Dataset,
    *,
    model: Annotated[str, option("FILE", "A model that `train` saved.", "--model")],
    output: Output,
    column: Column = None,
    overwrite: Overwrite = False,
    encoding: Encoding,
    ray_address: RayAddress = None,
    running: Running,
    store: Store,
) -> Result:
    """Encode a dataset with a saved model.

    Repeating an interrupted command resumes it.
    """
    from lance_cuvs.cli import describing
    from lance_cuvs.source import Source

    training = lance_cuvs.IvfPqTrainingOutput.load(model, storage_options=store.options)
    source = Source.open(dataset_uri, column, storage_options=store.options)
    with _cluster(encoding.executor, ray_address, running), interruption(_STOPPED_ENCODING):
        artifact = lance_cuvs.build_ivf_pq_artifact(
            dataset_uri,
            source.column.path,
            artifact_uri=output,
            training=training,
            overwrite=overwrite,
            storage_options=store.options,
            **encoding.given(),
            **running.given(),
        )
    return describing.artifact_result(artifact, store.options)


@contextmanager
def _cluster(executor: Executor | None, address: str | None, running: Running) -> Iterator[None]:
    if executor is not Executor.RAY:
        if address is not None:
            raise typer.BadParameter("it needs --executor ray", param_hint="--ray-address")
        yield
        return
    if running.devices:
        raise typer.BadParameter("Ray chooses the GPUs; leave it out", param_hint="--devices")
    try:
        import ray

        # Without an address, Ray would start a cluster of its own on this machine.
        connection = ray.init(address or "auto", logging_level=logging.ERROR, log_to_driver=False)
    except ImportError as error:
        raise BackendUnavailableError(
            "no_ray",
            f"--executor ray needs Ray ({error}); run `pip install ray`, or install "
            "lance-cuvs-core with its extra, lance-cuvs-core[ray].",
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        raise BackendUnavailableError(
            "no_ray",
            f"Could not connect to Ray ({str(error).rstrip('.')}); start a cluster with `ray "
            "start --head`, or name one with --ray-address.",
        ) from error
    with connection:
        yield
