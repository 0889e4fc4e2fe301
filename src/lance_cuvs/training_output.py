"""The trained model as users hold it, and its file format."""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from lance_cuvs import storage
from lance_cuvs.arguments import Metric, parse_metric, whole_number
from lance_cuvs.arrays import to_lists, to_matrix
from lance_cuvs.errors import InvalidModelError, LanceCuvsError, QualityWarning
from lance_cuvs.model import Floats, Model
from lance_cuvs.quantizers.pq import ProductQuantizer
from lance_cuvs.report import Report

FORMAT_VERSION = 1
_METADATA_KEY = b"lance_cuvs.model"


@dataclass(frozen=True, eq=False, repr=False)
class IvfPqTrainingOutput:
    """IVF centroids and a PQ codebook. Holds Arrow data only, and pickles."""

    _metric: Metric
    _num_bits: int
    _centroids: pa.FixedSizeListArray
    _codebook: pa.FixedSizeListArray
    report: Report = field(default_factory=lambda: Report(backend="external"))

    @property
    def num_partitions(self) -> int:
        return len(self._centroids)

    @property
    def num_sub_vectors(self) -> int:
        return len(self._codebook) >> self._num_bits

    @property
    def num_bits(self) -> int:
        return self._num_bits

    @property
    def metric_type(self) -> str:
        """`"L2"`, `"Cosine"` or `"Dot"`."""
        return self._metric.value

    def ivf_centroids(self) -> pa.FixedSizeListArray:
        """`num_partitions` lists, each as long as a vector."""
        return self._centroids

    def pq_codebook(self) -> pa.FixedSizeListArray:
        """`num_sub_vectors * 2**num_bits` lists, by sub-vector and then by code."""
        return self._codebook

    def __repr__(self) -> str:
        return (
            f"IvfPqTrainingOutput(metric_type={self.metric_type!r}, "
            f"num_partitions={self.num_partitions}, num_sub_vectors={self.num_sub_vectors}, "
            f"num_bits={self.num_bits})"
        )

    @classmethod
    def from_arrays(
        cls, centroids: Any, codebook: Any, *, metric_type: str, num_bits: int
    ) -> IvfPqTrainingOutput:
        """Adopt a copy of a model trained elsewhere, given as NumPy or Arrow.

        `centroids` is `k x dim`. `codebook` is `m x 2**num_bits x dsub`, or the same values in
        the same order as `(m * 2**num_bits) x dsub`.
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
        if fine.shape == (num_codes, dimension):
            # Lance types every codebook this way, so m=1 may well not be what is meant.
            warnings.warn(
                f"A codebook of shape {fine.shape} is taken to have one sub-vector. If it came "
                f"from Lance's PqModel, reshape its values to (m, {num_codes}, {dimension} / m).",
                QualityWarning,
                stacklevel=2,
            )
        quantizer = ProductQuantizer(dimension, num_bits, dimension // fine.shape[-1])
        model = Model(metric, coarse, quantizer, fine.reshape(quantizer.codebook_shape))
        return cls.from_model(model.stored_as(np.result_type(coarse, fine)), Report("external"))

    @classmethod
    def from_model(cls, model: Model, report: Report) -> IvfPqTrainingOutput:
        centroids, codebook = to_lists(model.centroids), to_lists(model.codebook)
        return cls(model.metric, model.shape.sub_spaces.bits, centroids, codebook, report)

    def to_model(self) -> Model:
        """A read-only NumPy view of the same memory."""
        centroids, codebook = (
            to_matrix("model", each)[0] for each in (self._centroids, self._codebook)
        )
        quantizer = ProductQuantizer.restored(centroids.shape[1], self._num_bits, codebook)
        return Model(self._metric, centroids, quantizer, codebook.reshape(quantizer.codebook_shape))

    def save(
        self, path: str | os.PathLike[str], *, storage_options: dict[str, str] | None = None
    ) -> None:
        """Write one file, atomically."""
        storage.write_file(path, self.to_bytes(), storage_options)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, storage_options: dict[str, str] | None = None
    ) -> IvfPqTrainingOutput:
        stored = storage.read_file(path, storage_options)
        if stored is None:
            raise InvalidModelError(
                f"There is no model file at {storage.shown(path)}; pass a path given to save()."
            )
        return cls.from_bytes(stored, storage.shown(path))

    def to_bytes(self) -> bytes:
        """An Arrow IPC file of one row, described by JSON in its schema's metadata."""
        model = self.to_model()
        description = {
            "format_version": FORMAT_VERSION,
            "metric_type": self.metric_type,
            "num_bits": self.num_bits,
            "fingerprint": model.fingerprint(),
            "report": self.report.to_dict(),
        }
        table = pa.table(
            {
                name: pa.LargeListArray.from_arrays([0, len(lists)], lists)
                for name, lists in (("centroids", self._centroids), ("codebook", self._codebook))
            },
            metadata={_METADATA_KEY: json.dumps(description)},
        )
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    @classmethod
    def from_bytes(cls, stored: bytes, origin: str) -> IvfPqTrainingOutput:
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
            loaded = cls(
                Metric(description["metric_type"]),
                description["num_bits"],
                row["centroids"].values,
                row["codebook"].values,
                Report.from_dict(description["report"]),
            )
            if loaded.to_model().fingerprint() != description["fingerprint"]:
                raise ValueError("its values do not match their checksum")
        except LanceCuvsError:
            raise
        except (pa.ArrowException, OSError, LookupError, TypeError, ValueError) as error:
            raise InvalidModelError(
                f"{origin} is damaged, or is not a lance-cuvs model ({error}); restore it or "
                "train again."
            ) from error
        return loaded


def _copied(name: str, array: Any) -> Floats:
    values, nulls = to_matrix(name, array)
    if nulls is not None:
        raise InvalidModelError(f"Null rows in the {name}; a model must be complete.")
    return values.copy()
