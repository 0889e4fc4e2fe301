"""How Lance describes each index type: in a segment's `storage_metadata`, and in a manifest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.index_types import plain_type
from lance_cuvs.model.quantizers.base import Quantizer
from lance_cuvs.model.quantizers.flat import FlatQuantizer
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.quantizers.rq import RabitQuantizer
from lance_cuvs.model.quantizers.sq import ScalarQuantizer
from lance_cuvs.numerics.arrays import Floats

_RQ_VARIANT = {"rotation_type": "fast", "query_estimator": "raw_query"}
"""The IVF_RQ variant that we code. Without `query_estimator`, Lance silently misreads factors."""


class Details(NamedTuple):
    """A type's part of the manifest entry."""

    index_version: int
    field: int
    """The type's field number in Lance's `VectorIndexDetails`."""
    values: list[int]


def details_of(shape: ModelShape) -> Details:
    match quantizer := shape.quantizer:
        case ProductQuantizer():
            return Details(1, 4, [quantizer.num_bits, quantizer.num_sub_vectors])
        case ScalarQuantizer():
            return Details(1, 5, [8])
        case RabitQuantizer():
            return Details(3 if shape.graph else 2, 6, [quantizer.num_bits])
        case FlatQuantizer():
            return Details(1, 8, [])
    raise NotImplementedError(quantizer.index_type)


def storage_metadata(model: Model, *, interleaved: bool) -> tuple[dict[str, Any], list[Floats]]:
    """Return a model's `storage_metadata`, and the tensors for the global buffers from 2 on."""
    quantizer, dimension = model.quantizer, model.shape.dimension
    described: dict[str, Any]
    match quantizer:
        case ProductQuantizer():
            described = {
                "codebook_position": 2,
                "nbits": quantizer.num_bits,
                "num_sub_vectors": quantizer.num_sub_vectors,
                "dimension": dimension,
                "codebook_tensor": [],
                "transposed": interleaved,
            }
            # Lance gives the codebook this shape, but keeps its values in our order.
            return described, [model.codebook.reshape(-1, dimension)]
        case ScalarQuantizer():
            low, high = model.codebook[0].tolist()
            return {"dim": dimension, "num_bits": 8, "bounds": {"start": low, "end": high}}, []
        case RabitQuantizer():
            described = {
                "rotate_mat_position": None,
                "fast_rotation_signs": model.codebook.ravel().tolist(),
                "code_dim": dimension,
                "num_bits": quantizer.num_bits,
                "packed": interleaved,
            }
            return described | _RQ_VARIANT, []
        case FlatQuantizer():
            return {"dim": dimension}, []
    raise NotImplementedError(quantizer.index_type)


def is_interleaved(described: Mapping[str, Any]) -> bool:
    """Whether the stored codes are interleaved: "transposed" for PQ, "packed" for RQ."""
    return bool(described.get("transposed") or described.get("packed"))


def quantizer_of(
    index_type: str,
    dimension: int,
    described: Mapping[str, Any],
    tensor: Callable[[int | bytes], Floats],
) -> tuple[Quantizer, NDArray[Any]]:
    """Return the quantizer and the codebook that a segment's `storage_metadata` describes.

    `tensor` reads a tensor from a global buffer's number, or from a message.
    Raises `ValueError` for a type, or a variant of one, that we cannot code.
    """
    quantizer: Quantizer
    codebook: NDArray[Any]
    match plain_type(index_type):
        case "IVF_PQ":
            quantizer = ProductQuantizer(
                dimension, described["nbits"], described["num_sub_vectors"]
            )
            # Older releases of Lance keep the codebook in the JSON itself.
            codebook = tensor(described["codebook_position"] or bytes(described["codebook_tensor"]))
        case "IVF_SQ":
            low, high = described["bounds"]["start"], described["bounds"]["end"]
            if not low < high:
                raise ValueError("its bounds enclose nothing")
            quantizer = ScalarQuantizer(dimension, described["num_bits"])
            codebook = np.array([low, high], np.float64)
        case "IVF_RQ":
            if any(described.get(key) != value for key, value in _RQ_VARIANT.items()):
                raise ValueError("it has an older rotation or older factors")
            quantizer = RabitQuantizer(dimension, described["num_bits"])
            codebook = np.array(described["fast_rotation_signs"], np.uint8)
        case "IVF_FLAT":
            quantizer, codebook = FlatQuantizer(dimension), np.empty(0)
        case _:
            raise ValueError(f"it is {index_type}, which lance-cuvs does not build")
    return quantizer, codebook.reshape(quantizer.codebook_shape)
