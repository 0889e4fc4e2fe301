"""Build Lance vector indexes on the GPU. The library writes their files, and the caller commits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lance_cuvs.runtime.errors import (
    ArtifactConflictError,
    BackendUnavailableError,
    DeviceError,
    ExistingIndexWarning,
    FallbackWarning,
    InvalidArgumentError,
    InvalidArtifactError,
    InvalidColumnError,
    InvalidDataError,
    InvalidInputError,
    InvalidModelError,
    InvalidSegmentError,
    LanceCuvsError,
    LanceCuvsWarning,
    MemoryLimitError,
    NoIndexError,
    QualityWarning,
    RecallError,
    StaleDatasetError,
    StaleSourceWarning,
    StorageError,
)
from lance_cuvs.runtime.platforms import require_platform

if TYPE_CHECKING:
    from lance_cuvs.api.artifact_output import IvfPqArtifactOutput
    from lance_cuvs.api.artifacts import build_ivf_pq_artifact, encode_vectors
    from lance_cuvs.api.catalogs import Catalog
    from lance_cuvs.api.evaluation import evaluate_index
    from lance_cuvs.api.indexes import (
        ColumnDescription,
        describe_columns,
        describe_index,
        read_model,
    )
    from lance_cuvs.api.machine import (
        cache_info,
        clear_cache,
        describe_machine,
        devices,
        warm_cache,
    )
    from lance_cuvs.api.maintenance import maintain_index
    from lance_cuvs.api.neighbours import knn_graph, nearest_exact
    from lance_cuvs.api.segments import build_segment, update_segment
    from lance_cuvs.api.training import train_ivf, train_ivf_pq
    from lance_cuvs.api.tuning import tune
    from lance_cuvs.index.health import IndexDescription
    from lance_cuvs.index.maintaining import MaintenanceResult
    from lance_cuvs.index.segment import Segment
    from lance_cuvs.model.trained import IvfPqTrainingOutput, IvfTrainingOutput
    from lance_cuvs.runtime.device import Device
    from lance_cuvs.runtime.report import Report

__all__ = [
    "ArtifactConflictError",
    "BackendUnavailableError",
    "Catalog",
    "ColumnDescription",
    "Device",
    "DeviceError",
    "ExistingIndexWarning",
    "FallbackWarning",
    "IndexDescription",
    "InvalidArgumentError",
    "InvalidArtifactError",
    "InvalidColumnError",
    "InvalidDataError",
    "InvalidInputError",
    "InvalidModelError",
    "InvalidSegmentError",
    "IvfPqArtifactOutput",
    "IvfPqTrainingOutput",
    "IvfTrainingOutput",
    "LanceCuvsError",
    "LanceCuvsWarning",
    "MaintenanceResult",
    "MemoryLimitError",
    "NoIndexError",
    "QualityWarning",
    "RecallError",
    "Report",
    "Segment",
    "StaleDatasetError",
    "StaleSourceWarning",
    "StorageError",
    "build_ivf_pq_artifact",
    "build_segment",
    "cache_info",
    "clear_cache",
    "describe_columns",
    "describe_index",
    "describe_machine",
    "devices",
    "encode_vectors",
    "evaluate_index",
    "knn_graph",
    "maintain_index",
    "nearest_exact",
    "read_model",
    "train_ivf",
    "train_ivf_pq",
    "tune",
    "update_segment",
    "warm_cache",
]

# Imported on first use: Lance and Arrow take most of a second, which `--help` should not.
_HOMES = {
    "Catalog": "api.catalogs",
    "ColumnDescription": "api.indexes",
    "Device": "runtime.device",
    "IndexDescription": "index.health",
    "IvfPqArtifactOutput": "api.artifact_output",
    "IvfPqTrainingOutput": "model.trained",
    "IvfTrainingOutput": "model.trained",
    "MaintenanceResult": "index.maintaining",
    "Report": "runtime.report",
    "Segment": "index.segment",
    "build_ivf_pq_artifact": "api.artifacts",
    "build_segment": "api.segments",
    "cache_info": "api.machine",
    "clear_cache": "api.machine",
    "describe_columns": "api.indexes",
    "describe_index": "api.indexes",
    "describe_machine": "api.machine",
    "devices": "api.machine",
    "encode_vectors": "api.artifacts",
    "evaluate_index": "api.evaluation",
    "knn_graph": "api.neighbours",
    "maintain_index": "api.maintenance",
    "nearest_exact": "api.neighbours",
    "read_model": "api.indexes",
    "train_ivf": "api.training",
    "train_ivf_pq": "api.training",
    "tune": "api.tuning",
    "update_segment": "api.segments",
    "warm_cache": "api.machine",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("lance-cuvs-core")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_platform()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
