"""The saved model: an Arrow IPC file of one row, described by JSON in its schema's metadata."""

from __future__ import annotations

import json
from dataclasses import asdict, replace

import pyarrow as pa

from lance_cuvs.graph.levels import GraphParams
from lance_cuvs.model import Model
from lance_cuvs.model.index_types import INDEX_TYPES
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs.numerics.arrays import to_lists
from lance_cuvs.numerics.matrices import to_matrix
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import InvalidModelError
from lance_cuvs.runtime.report import Report

FORMAT_VERSION = 5
"""The newest format that we read. A model is written in the lowest that holds it."""
MODEL_IN_ARTIFACT = "_lance_cuvs/model.arrow"
_METADATA_KEY = b"lance_cuvs.model"
_SIGNS_OF_DAMAGE = (
    pa.ArrowException, OSError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError,
)  # fmt: skip


def model_file(model: Model, report: Report) -> bytes:
    quantizer = model.quantizer
    listed = replace(report, partition_sizes=[]) if report.has_many_partitions else report
    description = {
        "format_version": model.format_version,
        **({"index_type": model.shape.index_type} if model.format_version > 1 else {}),
        **({"graph": asdict(model.graph)} if model.graph else {}),
        "metric_type": model.metric.value,
        "num_bits": quantizer.num_bits,
        "fingerprint": model.fingerprint(),
        "report": listed.to_dict(),
    }
    arrays = {"centroids": to_lists(model.centroids), "codebook": to_lists(model.codebook)}
    table = pa.table(
        {
            name: pa.LargeListArray.from_arrays([0, len(each)], each)
            for name, each in arrays.items()
        },
        metadata={_METADATA_KEY: json.dumps(description)},
    )
    if model.loss is not None:
        table = table.append_column("loss", pa.array([model.loss.to_bytes()]))
    if report.has_many_partitions:
        table = table.append_column("partition_sizes", pa.array([report.partition_sizes]))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def parse_model_file(stored: bytes, origin: str) -> tuple[Model, Report]:
    """Read and check what `model_file` wrote. `origin` names the file in errors."""
    try:
        return _parsed(stored, origin)
    except InvalidModelError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise InvalidModelError(
            f"{origin} is damaged, or is not a lance-cuvs model ({error}); restore it or train "
            "again."
        ) from error


def _parsed(stored: bytes, origin: str) -> tuple[Model, Report]:
    reader = pa.ipc.open_file(stored)
    description = json.loads(reader.schema.metadata[_METADATA_KEY])
    if description["format_version"] > FORMAT_VERSION:
        raise InvalidModelError(
            f"{origin} has model format {description['format_version']}, newer than this "
            f"release's {FORMAT_VERSION}; upgrade lance-cuvs."
        )
    row = reader.get_batch(0)
    row.validate(full=True)

    centroids = to_matrix("centroids", row["centroids"].values, takes_bytes=True)[0]
    lists = row["codebook"].values
    codebook = lists.flatten().to_numpy().reshape(len(lists), lists.type.list_size)
    kind = INDEX_TYPES[description.get("index_type", ProductQuantizer.index_type)]
    quantizer = kind.restored(centroids.shape[1], description["num_bits"], codebook)
    metric = Metric(description["metric_type"])
    model = Model(metric, centroids, quantizer, codebook.reshape(quantizer.codebook_shape))
    if "graph" in description:
        model = replace(model, graph=GraphParams(**description["graph"]))
    if "loss" in row.schema.names:
        model = with_loss(model, SearchLoss.from_bytes(row["loss"][0].as_py(), quantizer.dimension))
    if model.fingerprint() != description["fingerprint"]:
        raise ValueError("its values do not match their checksum")

    report = Report.from_dict(description["report"])
    if "partition_sizes" in row.schema.names:
        report = replace(report, partition_sizes=row["partition_sizes"].values.to_numpy().tolist())
    return model, report
