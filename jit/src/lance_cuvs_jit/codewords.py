"""The search for each sub-vector's nearest codeword, all sub-spaces in one launch."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cuda.launching import DeviceArray, row_arguments
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.model.quantizers.base import SubSpaces
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.tiling import CODE_COMPONENTS, CODE_PITCH, CODE_ROWS, blocks_of


def staged_values(spaces: SubSpaces, rows: int) -> int:
    """Count the float32 scratch values for sub-vectors too long to stay in shared memory."""
    return rows * spaces.count * spaces.width * (spaces.width > CODE_COMPONENTS)


class CodeTable:
    """A float64 codebook in `values`, and its scaled float32 copy.

    Call `use_scaler` once, and `refresh` whenever `values` has changed.
    """

    _centre: DeviceArray
    _scales: DeviceArray
    _repeated: DeviceArray
    _tabulated: dict[str, Any]

    def __init__(self, kernels: Kernels, workspace: Workspace, spaces: SubSpaces) -> None:
        self._kernels, self._workspace, self._spaces = kernels, workspace, spaces
        words = spaces.count * spaces.size
        self.values = DeviceArray.empty(workspace, words * spaces.width, np.float64)
        self._table = DeviceArray.empty(workspace, words * (spaces.width + 1), np.float32)

    @staticmethod
    def memory(spaces: SubSpaces) -> int:
        return (12 * spaces.size + 8) * spaces.count * (spaces.width + 1)

    def use_scaler(self, scaler: Scaler, repeated: NDArray[np.bool_]) -> None:
        self._centre = DeviceArray.of(self._workspace, scaler.centre, np.float64)
        self._scales = DeviceArray.of(self._workspace, scaler.scale, np.float64)
        self._repeated = DeviceArray.of(self._workspace, repeated, np.uint8)

    def refresh(self, count: int) -> None:
        """Rebuild the float32 copy of `values`, which has `count` codewords per sub-vector."""
        self._tabulated = {
            "codebook": self.values, "num_codes": count, "width": self._spaces.width,
            "centre": self._centre, "scales": self._scales, "table": self._table,
            "padded": self._spaces.size,
        }  # fmt: skip
        self._kernels.launch(
            self._workspace, "tabulate_codes", self._spaces.count,
            **self._tabulated, repeated=self._repeated,
        )  # fmt: skip

    def assign(self, points: DeviceRows, labels: DeviceArray, staged: DeviceArray) -> None:
        """Write `(sub-vectors, points)` labels for training, without settling near ties."""
        self._find(
            self._workspace, **row_arguments(points),
            inv_norms=None, labels=None, centroids=None, unit=False, residual=False, training=True,
            assignments=labels, code_bytes=self._spaces.count, per_byte=1, status=None,
            rechecked=None, out=None, staged=staged,
        )  # fmt: skip

    def encode(self, lane: Workspace, **batch: Any) -> None:
        self._find(lane, **batch, training=False, assignments=None, per_byte=8 // self._spaces.bits)

    def _find(self, lane: Workspace, **arguments: Any) -> None:
        blocks = blocks_of(arguments["count"], CODE_ROWS) * arguments["code_bytes"]
        shared = 4 * CODE_PITCH * min(self._spaces.width, CODE_COMPONENTS)
        self._kernels.launch(lane, "find_codes", blocks, shared, **self._tabulated, **arguments)
