"""The trained model as users hold it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa

from lance_cuvs.lance_io import storage
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.saved import MODEL_IN_ARTIFACT, model_file, parse_model_file
from lance_cuvs.numerics.arrays import Floats, to_lists
from lance_cuvs.numerics.matrices import to_matrix
from lance_cuvs.numerics.metric import parse_metric
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import InvalidModelError
from lance_cuvs.runtime.report import Report
from lance_cuvs.runtime.wording import counted


@dataclass(frozen=True, eq=False, repr=False)
class IvfTrainingOutput:
    """IVF centroids, and what an index type needs to code rows. Holds nothing on a GPU; pickles."""

    _model: Model
    report: Report

    @property
    def index_type(self) -> str:
        return self._model.shape.index_type

    @property
    def metric_type(self) -> str:
        """The metric: `"L2"`, `"Cosine"`, `"Dot"` or `"Hamming"`."""
        return self._model.metric.value

    @property
    def num_partitions(self) -> int:
        return len(self._model.centroids)

    @property
    def num_sub_vectors(self) -> int | None:
        """The sub-vectors of an `IVF_PQ` code; None for other types."""
        return self._model.quantizer.num_sub_vectors

    @property
    def num_bits(self) -> int | None:
        """The bits for each sub-vector or component; None for `IVF_FLAT`."""
        return self._model.quantizer.num_bits

    @property
    def m(self) -> int | None:
        """Half the most neighbours of a row in a graph; None for a type without graphs."""
        return self._model.graph.m if self._model.graph else None

    @property
    def ef_construction(self) -> int | None:
        return self._model.graph.ef_construction if self._model.graph else None

    @property
    def codes(self) -> str:
        """How codes are chosen: `"search"` if that was asked for and gained, else `"nearest"`."""
        return self._model.quantizer.codes

    @property
    def codes_asked(self) -> str:
        """The `codes` that training was asked for, and that a rebuild will ask for again."""
        return str(self.report.options.get("codes", self.codes))

    @property
    def search_gain(self) -> float | None:
        """The recall@10 that search codes gained on held-out queries; None for nearest codes."""
        return None if self._model.loss is None else self._model.loss.gain

    def ivf_centroids(self) -> pa.FixedSizeListArray:
        """Return the centroids: `num_partitions` lists, each as long as a vector."""
        return to_lists(self._model.centroids)

    def describe(self) -> str:
        """Return the type, the metric and the sizes, in one line of words."""
        partitions = counted(self.num_partitions, "partition")
        gain = f" for {self.search_gain:.3f} more recall" if self.search_gain else ""
        sizes = [partitions, f"{self._model.quantizer}{gain}", self._model.graph]
        return ", ".join(map(str, filter(None, [self.index_type, self.metric_type, *sizes])))

    def to_dict(self) -> dict[str, Any]:
        """Return the type, the metric, the sizes and the report, as values that JSON can hold."""
        return {
            "index_type": self.index_type,
            "metric_type": self.metric_type,
            "dimension": self._model.shape.dimension,
            "num_partitions": self.num_partitions,
            "num_sub_vectors": self.num_sub_vectors,
            "num_bits": self.num_bits,
            "m": self.m,
            "ef_construction": self.ef_construction,
            "codes": self.codes,
            "search_gain": self.search_gain,
            "report": self.report.to_dict(),
        }

    def __repr__(self) -> str:
        names = ["metric_type", "num_partitions", *self._model.quantizer.defaults]
        if self.codes == "search":
            names.append("codes")
        if self.m:
            names += ["m", "ef_construction"]
        if type(self) is IvfTrainingOutput or self.m:
            names.insert(0, "index_type")
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({shown})"

    @classmethod
    def from_model(cls, model: Model, report: Report) -> IvfTrainingOutput:
        """Wrap a model, which becomes read-only, in the class for its type."""
        model.centroids.flags.writeable = model.codebook.flags.writeable = False
        if not isinstance(model.quantizer, ProductQuantizer):
            return IvfTrainingOutput(model, report)
        return (cls if issubclass(cls, IvfPqTrainingOutput) else IvfPqTrainingOutput)(model, report)

    def to_model(self) -> Model:
        """Return the model as NumPy arrays, which must not be changed."""
        return self._model

    def save(
        self, path: str | os.PathLike[str], *, storage_options: dict[str, str] | None = None
    ) -> None:
        """Write the model to one file, atomically."""
        storage.write_file(path, self.to_bytes(), storage_options)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, storage_options: dict[str, str] | None = None
    ) -> IvfTrainingOutput:
        """Read a saved model of any index type, or the model of the artifact at `path`."""
        for uri in (path, storage.joined(path, MODEL_IN_ARTIFACT)):
            if (stored := storage.read_file(uri, storage_options)) is not None:
                return cls.from_bytes(stored, storage.shown(uri))
        raise InvalidModelError(
            f"There is no model file at {storage.shown(path)}; pass a path given to save(), or "
            "an artifact."
        )

    def to_bytes(self) -> bytes:
        """Return the content of the file that `save` writes."""
        return model_file(self._model, self.report)

    @classmethod
    def from_bytes(cls, stored: bytes, origin: str) -> IvfTrainingOutput:
        """Read the content of a saved file. `origin` names the file in errors."""
        return cls.from_model(*parse_model_file(stored, origin))


class IvfPqTrainingOutput(IvfTrainingOutput):
    """IVF centroids and a PQ codebook."""

    def pq_codebook(self) -> pa.FixedSizeListArray:
        """Return the codewords: `num_sub_vectors * 2**num_bits` lists, by sub-vector, then code."""
        return to_lists(self._model.codebook)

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
        if metric.on_bits:
            raise InvalidModelError(
                "IVF_PQ has no hamming distance; use IVF_FLAT, with ivf_centroids."
            )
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
        return cast(IvfPqTrainingOutput, cls.from_model(model, Report(backend="external")))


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
