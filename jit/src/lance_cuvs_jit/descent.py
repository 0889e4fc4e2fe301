"""A search loss and its codebook on the GPU, and the launch of the descent."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.search_codes.descent import Codewords
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.tiling import (
    BAND,
    BAND_STEP,
    CODES_AT_ONCE,
    DESCENT_ROWS,
    DESCENT_STAGE_BYTES,
    blocks_of,
    padded,
)


def scratch_values(shape: ModelShape, rows: int) -> int:
    return padded(rows, DESCENT_ROWS) * _scratch_components(shape)


def _scratch_components(shape: ModelShape) -> int:
    """Count a row's scratch values: its errors, and the pulls on a band."""
    return padded(shape.dimension, BAND_STEP) + BAND


def _bands(shape: ModelShape) -> list[slice]:
    span = BAND // shape.sub_spaces.width * shape.sub_spaces.width
    return [slice(start, start + span) for start in range(0, shape.dimension, span)]


def _sizes(shape: ModelShape) -> dict[str, int]:
    (count, size, width), dimension = shape.sub_spaces.shape, shape.dimension
    return {
        "covariance": dimension**2,
        # The kernel reads one step ahead.
        "bands": (len(_bands(shape)) * padded(dimension, BAND_STEP) + BAND_STEP) * BAND,
        "table": count * size * (width + 2),
    }


class DescentTables:
    """A search loss and its codebook, laid out for the `descend` kernel.

    `covariance` is eight times the loss's. `bands` has its columns as `(bands, components, BAND)`,
    with zeros for a band's own components. `table` is `(sub-vectors, runs of codewords, 2 + width,
    CODES_AT_ONCE)`: their variances, their weighted squares, and their components.
    """

    # The scale, and the root of the weight, of the loss last given to `use`.
    _scale: float
    _root: float

    def __init__(self, kernels: Kernels, workspace: Workspace, shape: ModelShape) -> None:
        self._kernels, self._workspace, self._shape = kernels, workspace, shape
        empty = partial(DeviceArray.empty, workspace)
        self._arrays = {name: empty(size, np.float32) for name, size in _sizes(shape).items()}
        sizes = {"centre": shape.dimension, "intercept": shape.dimension, "slopes": 3, "targets": 3}
        carved = empty(2 * shape.dimension + 16, np.float64).carve(
            *((size, np.float64) for size in sizes.values())
        )
        self._arrays |= dict(zip(sizes, carved, strict=True))
        self._covariance: NDArray[np.float32] | None = None

    @staticmethod
    def memory(shape: ModelShape) -> int:
        return 4 * sum(_sizes(shape).values()) + 16 * (shape.dimension + 8)

    def use(self, model: Model, loss: SearchLoss) -> None:
        words, (count, _, width) = Codewords.of(model, loss), self._shape.sub_spaces.shape
        self._scale, self._root = float(loss.scale), float(loss.weight) ** 0.5
        lines = [words.variances[..., None], self._root * words.squares[..., None], words.values]
        table = np.concatenate(lines, axis=2).reshape(count, -1, CODES_AT_ONCE, width + 2)
        values = {
            "table": table.swapaxes(2, 3), "centre": words.centre, "intercept": loss.intercept,
            "slopes": loss.slopes, "targets": loss.targets,
        }  # fmt: skip
        if loss.covariance is not self._covariance:
            self._covariance, covariance = loss.covariance, 8 * loss.covariance
            values |= {"covariance": covariance, "bands": self._banded(covariance)}
        for name, each in values.items():
            array = self._arrays[name]
            self._workspace.upload(array.pointer, np.asarray(each, array.dtype))

    def _banded(self, covariance: NDArray[np.float32]) -> NDArray[np.float32]:
        bands, dimension = _bands(self._shape), len(covariance)
        banded = np.zeros((len(bands), padded(dimension, BAND_STEP), BAND), np.float32)
        for matrix, band in zip(banded, bands, strict=True):
            columns = covariance[:, band]
            matrix[:dimension, : columns.shape[1]] = columns
            matrix[band] = 0
        return banded

    def encode(self, lane: Workspace, **rows: Any) -> None:
        shape, spaces = self._shape, self._shape.sub_spaces
        shared = DESCENT_STAGE_BYTES + 4 * DESCENT_ROWS * (BAND + 3 * spaces.width)
        self._kernels.launch(
            lane, "descend", blocks_of(rows["num_chosen"] or rows["count"], DESCENT_ROWS),
            shared=shared, **rows, **self._arrays,
            width=spaces.width, size=spaces.size, scale=self._scale, root=self._root,
            scratch_components=_scratch_components(shape), code_bytes=shape.code_bytes,
        )  # fmt: skip
