"""The trained model as users hold it, and its file format."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lance_cuvs.lance_io import storage
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers import QUANTIZERS
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs.numerics.arrays import Floats, to_lists
from lance_cuvs.numerics.matrices import to_matrix
from lance_cuvs.numerics.metric import Metric, parse_metric
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import InvalidModelError
from lance_cuvs.runtime.report import Report

FORMAT_VERSION = 3
"""The newest that we read. A model is written in the lowest that holds it."""
MODEL_IN_ARTIFACT = "_lance_cuvs/model.arrow"
_METADATA_KEY = b"lance_cuvs.model"


@dataclass(frozen=True, eq=False, repr=False)
class IvfTrainingOutput:
    """IVF centroids, and what an index type needs to code rows. Holds nothing on a GPU; pickles."""

    _metric: Metric
    _num_bits: int | None
    _centroids: pa.FixedSizeListArray
    _codebook: pa.FixedSizeListArray
    report: Report = field(default_factory=lambda: Report(backend="external"))
    _index_type: str = ProductQuantizer.index_type
    _loss: SearchLoss | None = None

    @property
    def index_type(self) -> str:
        return self._index_type

    @property
    def num_partitions(self) -> int:
        return len(self._centroids)

    @property
    def num_sub_vectors(self) -> int | None:
        """None unless the type is `IVF_PQ`."""
        return self.to_model().quantizer.num_sub_vectors

    @property
    def num_bits(self) -> int | None:
        """None for `IVF_FLAT`."""
        return self._num_bits

    @property
    def codes(self) -> str:
        """`"search"`, or `"nearest"` if that was not asked for or gained nothing."""
        return "nearest" if self._loss is None else "search"

    @property
    def codes_asked(self) -> str:
        """What a rebuild will ask for again."""
        return str(self.report.options.get("codes", self.codes))

    @property
    def search_gain(self) -> float | None:
        """The recall@10 that search codes gained on held-out queries. None for the nearest."""
        return None if self._loss is None else self._loss.gain

    @property
    def metric_type(self) -> str:
        """`"L2"`, `"Cosine"` or `"Dot"`."""
        return self._metric.value

    def ivf_centroids(self) -> pa.FixedSizeListArray:
        """`num_partitions` lists, each as long as a vector."""
        return self._centroids

    def __repr__(self) -> str:
        names = ["metric_type", "num_partitions", *QUANTIZERS[self.index_type].defaults]
        if self._loss is not None:
            names.append("codes")
        if type(self) is IvfTrainingOutput:
            names.insert(0, "index_type")
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({shown})"

    @classmethod
    def from_model(cls, model: Model, report: Report) -> IvfTrainingOutput:
        quantizer, arrays = model.quantizer, (to_lists(model.centroids), to_lists(model.codebook))
        made = _class_for(quantizer.index_type, cls)
        return made(
            model.metric, quantizer.num_bits, *arrays, report, quantizer.index_type, model.loss
        )

    def to_model(self) -> Model:
        """A read-only NumPy view of the same memory."""
        centroids, lists = to_matrix("centroids", self._centroids)[0], self._codebook
        codebook = lists.flatten().to_numpy().reshape(len(lists), lists.type.list_size)
        kind = QUANTIZERS[self._index_type]
        quantizer = kind.restored(centroids.shape[1], self._num_bits, codebook)
        codebook = codebook.reshape(quantizer.codebook_shape)
        return with_loss(Model(self._metric, centroids, quantizer, codebook), self._loss)

    def save(
        self, path: str | os.PathLike[str], *, storage_options: dict[str, str] | None = None
    ) -> None:
        """Write one file, atomically."""
        storage.write_file(path, self.to_bytes(), storage_options)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, storage_options: dict[str, str] | None = None
    ) -> IvfTrainingOutput:
        """A saved model of any index type, or the model of the artifact at `path`."""
        for uri in (path, storage.joined(path, MODEL_IN_ARTIFACT)):
            if (stored := storage.read_file(uri, storage_options)) is not None:
                return cls.from_bytes(stored, storage.shown(uri))
        raise InvalidModelError(
            f"There is no model file at {storage.shown(path)}; pass a path given to save(), or "
            "an artifact."
        )

    def to_bytes(self) -> bytes:
        """An Arrow IPC file of one row, described by JSON in its schema's metadata."""
        model = self.to_model()
        version, report = model.quantizer.format_version, self.report
        listed = replace(report, partition_sizes=[]) if report.has_many_partitions else report
        description = {
            "format_version": version,
            **({"index_type": self.index_type} if version > 1 else {}),
            "metric_type": self.metric_type,
            "num_bits": self.num_bits,
            "fingerprint": model.fingerprint(),
            "report": listed.to_dict(),
        }
        table = pa.table(
            {
                name: pa.LargeListArray.from_arrays([0, len(lists)], lists)
                for name, lists in (("centroids", self._centroids), ("codebook", self._codebook))
            },
            metadata={_METADATA_KEY: json.dumps(description)},
        )
        if self._loss is not None:
            table = table.append_column("loss", pa.array([self._loss.to_bytes()]))
        if report.has_many_partitions:
            table = table.append_column("partition_sizes", pa.array([report.partition_sizes]))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    @classmethod
    def from_bytes(cls, stored: bytes, origin: str) -> IvfTrainingOutput:
        """The inverse of `to_bytes`. `origin` names the file in errors."""
        try:
            reader = pa.ipc.open_file(stored)
            description = json.loads(reader.schema.metadata[_METADATA_KEY])
            if description["format_version"] > FORMAT_VERSION:
                raise InvalidModelError(
                    f"{origin} has model format {description['format_version']}, newer than "
                    f"this release's {FORMAT_VERSION}; upgrade lance-cuvs."
                )
            row = reader.get_batch(0)
            row.validate(full=True)
            index_type = description.get("index_type", ProductQuantizer.index_type)
            loss = None
            if "loss" in row.schema.names:
                dimension = row["centroids"].type.value_type.list_size
                loss = SearchLoss.from_bytes(row["loss"][0].as_py(), dimension)
            report = Report.from_dict(description["report"])
            if "partition_sizes" in row.schema.names:
                sizes = row["partition_sizes"].values.to_numpy().tolist()
                report = replace(report, partition_sizes=sizes)
            loaded = _class_for(index_type, cls)(
                Metric(description["metric_type"]),
                description["num_bits"],
                row["centroids"].values,
                row["codebook"].values,
                report,
                index_type,
                loss,
            )
            if loaded.to_model().fingerprint() != description["fingerprint"]:
                raise ValueError("its values do not match their checksum")
        except InvalidModelError:
            raise
        except (
            pa.ArrowException,
            OSError,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise InvalidModelError(
                f"{origin} is damaged, or is not a lance-cuvs model ({error}); restore it or "
                "train again."
            ) from error
        return loaded


class IvfPqTrainingOutput(IvfTrainingOutput):
    """IVF centroids and a PQ codebook."""

    def pq_codebook(self) -> pa.FixedSizeListArray:
        """`num_sub_vectors * 2**num_bits` lists, by sub-vector and then by code."""
        return self._codebook

    @classmethod
    def from_arrays(
        cls,
        centroids: Any,
        codebook: Any,
        *,
        metric_type: str,
        num_bits: int,
        num_sub_vectors: int | None = None,
    ) -> IvfPqTrainingOutput:
        """Adopt a copy of a model trained elsewhere, given as NumPy or Arrow.

        `centroids` is `k x dim`. `codebook` is `m x 2**num_bits x dsub`, or the same values in
        the same order as `(m * 2**num_bits) x dsub`. Lance's `PqModel` has them in that order too,
        but as `2**num_bits x dim` whatever `m` is, so that shape needs `num_sub_vectors`.
        """
        ProductQuantizer.check_options({"num_bits": num_bits})
        metric, num_bits = parse_metric(metric_type), whole_number("num_bits", num_bits)
        num_codes = 1 << num_bits
        coarse, fine = _copied("centroids", centroids), _copied("codebook", codebook)
        if coarse.ndim != 2 or not coarse.size:
            raise InvalidModelError(
                f"centroids has shape {coarse.shape}; it must be (num_partitions, dimension)."
            )
        dimension = coarse.shape[1]
        if (
            fine.ndim not in (2, 3)
            or fine.size != num_codes * dimension
            or dimension % fine.shape[-1]
            or (fine.ndim == 3 and fine.shape[1] != num_codes)
        ):
            raise InvalidModelError(
                f"codebook has shape {fine.shape}; for num_bits={num_bits} and dimension "
                f"{dimension} it must be (m, {num_codes}, {dimension} / m)."
            )
        count = dimension // fine.shape[-1]
        is_ambiguous = fine.shape == (num_codes, dimension) and dimension > 1
        if num_sub_vectors is not None:
            num_sub_vectors = whole_number("num_sub_vectors", num_sub_vectors)
            if num_sub_vectors != count and not is_ambiguous:
                raise InvalidModelError(
                    f"codebook has shape {fine.shape}, which is {count} sub-vectors and not "
                    f"num_sub_vectors={num_sub_vectors}; leave that out, or pass another codebook."
                )
        elif is_ambiguous:
            raise InvalidModelError(
                f"A codebook of shape {fine.shape} is ambiguous, as Lance's PqModel has that shape "
                "for any number of sub-vectors; pass num_sub_vectors."
            )
        quantizer = ProductQuantizer(dimension, num_bits, num_sub_vectors or count)
        model = Model(metric, coarse, quantizer, fine.reshape(quantizer.codebook_shape))
        model = model.stored_as(np.result_type(coarse, fine))
        return cls(metric, num_bits, to_lists(model.centroids), to_lists(model.codebook))


def _class_for(index_type: str, asked: type[IvfTrainingOutput]) -> type[IvfTrainingOutput]:
    if index_type != ProductQuantizer.index_type:
        return IvfTrainingOutput
    return asked if issubclass(asked, IvfPqTrainingOutput) else IvfPqTrainingOutput


def _copied(name: str, array: Any) -> Floats:
    values, nulls = to_matrix(name, array)
    if nulls is not None:
        raise InvalidModelError(f"Null rows in the {name}; a model must be complete.")
    kind = getattr(array, "type", None)
    if isinstance(kind, pa.FixedShapeTensorType) and len(kind.shape) > 1:
        # Its values are in the order of `shape`, whose axes a permutation then reorders.
        axes = kind.permutation or range(len(kind.shape))
        values = values.reshape(-1, *kind.shape).transpose(0, *(axis + 1 for axis in axes))
    return values.copy()
