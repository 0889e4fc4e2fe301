"""What the public calls share: their arguments once checked, and the steps that they run."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.memory import Limits, Size
from lance_cuvs.backends.request import DeviceList, Request
from lance_cuvs.build.defaults import ROWS_PER_PARTITION, default_partitions
from lance_cuvs.build.encode.executor import Executor
from lance_cuvs.build.encode.local import LocalExecutor
from lance_cuvs.build.encode.shards import Resources
from lance_cuvs.build.train import TrainingJob, train
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.source.queries import parse_queries
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers import QUANTIZERS, parse_index_type
from lance_cuvs.model.quantizers.base import Quantizer
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.quantizers.search_codes import SearchQuantizer
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.numerics.metric import Metric, parse_metric
from lance_cuvs.runtime.arguments import MAX_PARTITIONS, one_of, whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError, QualityWarning, warn
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.training.choice import CHOSEN, Undecided
from lance_cuvs.training.search_codes.training import FEWEST_QUERIES

_KINDS: dict[str, type[Quantizer]] = {**QUANTIZERS, CHOSEN: Undecided}
_TRAINING_PARSERS = {
    "index_type": lambda name, value: parse_index_type(value),
    "metric_type": lambda name, value: parse_metric(value).value,
    "num_partitions": lambda name, value: whole_number(name, value, most=MAX_PARTITIONS),
    "codes": lambda name, value: value,  # which the check of the type has needed already
    "seed": lambda name, value: whole_number(name, value, least=0),
}


def parse_training(**options: object) -> dict[str, Any]:
    """Check those of training's arguments that were given, and spell them as a report does."""
    if "codes" in options:
        options["codes"] = one_of("codes", options["codes"], ProductQuantizer.code_choices)
    if "index_type" in options:
        QUANTIZERS[parse_index_type(options["index_type"])].check_options(options)
    return {
        name: _TRAINING_PARSERS.get(name, whole_number)(name, value)
        for name, value in options.items()
    }


def training_defaults(index_type: str) -> dict[str, Any]:
    """Every argument that applies to the type."""
    return {
        "index_type": index_type,
        "metric_type": Metric.L2.value,
        "num_partitions": None,
        **_KINDS[index_type].defaults,
        "sample_rate": 256,
        "max_iters": 50,
        "seed": 0,
    }


def parse_resources(
    backend: object,
    devices: DeviceList,
    memory_limit: Size,
    host_memory_limit: Size,
    batch_size: object = None,
) -> Resources:
    return Resources(
        Request.parse(backend, devices),
        Limits.parse(memory_limit, host_memory_limit),
        None if batch_size is None else whole_number("batch_size", batch_size),
    )


def parse_executor(name: object, shard_strategy: object, resources: Resources) -> Executor:
    strategy = one_of("shard_strategy", shard_strategy, ["auto", "single", "forced"])
    if one_of("executor", name, ["local", "ray"]) == "local":
        return LocalExecutor(resources, strategy)
    from lance_cuvs.build.ray.executor import RayExecutor

    return RayExecutor(resources, strategy)


def parse_model(training: object) -> Model:
    if not isinstance(training, IvfTrainingOutput):
        raise InvalidArgumentError(
            f"training is a {type(training).__name__}; pass what train_ivf, train_ivf_pq, "
            "IvfPqTrainingOutput.load or IvfPqTrainingOutput.from_arrays returned."
        )
    return training.to_model()


def artifact_options(storage_options: storage.Options, own: object) -> storage.Options:
    """An artifact's own storage options, or else the dataset's."""
    if own is None:
        return storage_options
    return storage.checked_options(own, "artifact_storage_options")


def given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def run_training(
    job: TrainingJob, options: dict[str, Any], resources: Resources, progress: Progress
) -> IvfTrainingOutput:
    """For what `training_job` returned."""
    model, report, warnings = train(job, resources.request, resources.limits, progress)
    warn(QualityWarning, *warnings)
    return IvfTrainingOutput.from_model(model, replace(report, options=options))


def with_queries(
    options: dict[str, Any], queries: Any, source: Source
) -> tuple[dict[str, Any], NDArray[np.float64] | None]:
    """The options with a digest of the queries, by which a model is told from another, and the
    queries for its job. `options` have the metric."""
    if queries is None:
        return options, None
    if options.get("codes") != "search":
        raise InvalidArgumentError(
            'queries are only for training search codes; pass codes="search", or leave them out.'
        )
    vectors = parse_queries(queries, source.column, Metric(options["metric_type"]))
    if len(vectors) < FEWEST_QUERIES:
        raise InvalidArgumentError(
            f"{len(vectors):,} queries are too few to train search codes on; pass at least "
            f"{FEWEST_QUERIES}, or leave them out to learn from the rows."
        )
    return options | {"queries": hashlib.sha256(vectors.data).hexdigest()[:16]}, vectors


def training_job(
    source: Source, options: dict[str, Any], *, filter_nan: bool
) -> tuple[TrainingJob, dict[str, Any]]:
    """Also returns `options`, which are parsed, with defaults, as a report has them."""
    options = training_defaults(options["index_type"]) | options
    kind = _KINDS[options["index_type"]]
    if kind is not Undecided:
        del options["index_type"]  # a model knows its own, so reports leave it out
    kind.check_options(options)
    if options.get("codes") == "search":
        kind = SearchQuantizer
    else:  # as in the reports of format 1
        options.pop("codes", None)
    metric = Metric(options["metric_type"])
    _check_multivector_metric(source, metric)
    shape = ModelShape(
        metric,
        options["num_partitions"] or default_partitions(source.num_vectors),
        kind.create(source.column.dimension, options),
        source.column.dtype,
    )
    job = TrainingJob(
        source, shape, options["sample_rate"], options["max_iters"], options["seed"], filter_nan,
        partition_rows=None if options["num_partitions"] else ROWS_PER_PARTITION,
    )  # fmt: skip
    return job, options


def for_column(model: Model, source: Source) -> Model:
    """The model as it will be stored for this column."""
    _check_multivector_metric(source, model.metric)
    column = source.column
    return model.for_vectors(f"column {column.path!r}", column.dimension, column.dtype)


def _check_multivector_metric(source: Source, metric: Metric) -> None:
    if source.column.multivector and metric != Metric.COSINE:
        raise InvalidArgumentError(
            f"Column {source.column.path!r} holds multivectors, which Lance indexes only by "
            f'cosine, not {metric}; train with metric_type="cosine".'
        )
