"""Rows as cuVS needs them: screened, centred and scaled, in contiguous float32.

cuVS checks no input, uses a label as an address, and expands squared distances, which loses
everything far from the origin.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np
from cuvs.common.exceptions import CuvsException
from numpy.typing import ArrayLike, DTypeLike

from lance_cuvs.backends.cuda.launching import DeviceArray, row_arguments
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs.runtime.errors import DeviceError
from lance_cuvs_full import kernels

FARTHEST_CENTROID = 1e9
FARTHEST_ROW = 1e16
"""The limit on a row's scaled components: float32 squares still add up, and every centroid ties."""
_NO_CENTROIDS = {"labels": None, "columns": None, "size": 0}


def view(pointer: int, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """A CuPy array over memory that a workspace owns, and frees however a job ends."""
    memory = cupy.cuda.UnownedMemory(pointer, math.prod(shape) * np.dtype(dtype).itemsize, None)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def allocated(workspace: Workspace, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    return view(workspace.allocate(math.prod(shape) * np.dtype(dtype).itemsize), shape, dtype)


def refill(workspace: Workspace, array: Any, values: ArrayLike) -> None:
    workspace.upload(array.data.ptr, np.asarray(values, array.dtype))


def device_copy(workspace: Workspace, values: ArrayLike) -> Any:
    return view(workspace.to_device(np.asarray(values), np.float32), np.shape(values), np.float32)


@contextmanager
def reporting_failures(doing: str) -> Iterator[None]:
    try:
        yield
    except (
        CuvsException,
        cupy.cuda.runtime.CUDARuntimeError,
        cupy.cuda.driver.CUDADriverError,
        cupy.cuda.memory.OutOfMemoryError,
    ) as error:
        raise DeviceError(f"cuVS failed while {doing}: {str(error).splitlines()[0]}") from error


@dataclass
class DeviceScaler:
    """A scaler on the GPU: `(row - centre) * scale`, after normalising the row if `normalize`."""

    centre: DeviceArray
    scale: DeviceArray
    normalize: bool
    refuse_zero: bool = False
    clamp: float = FARTHEST_ROW

    @classmethod
    def of(
        cls, workspace: Workspace, centre: np.ndarray, scale: ArrayLike, **options: Any
    ) -> DeviceScaler:
        scales = np.broadcast_to(np.reshape(scale, (-1, 1)), centre.shape)
        hold = partial(DeviceArray.of, workspace, dtype=np.float64)
        return cls(hold(centre), hold(scales), **options)

    def apply(
        self,
        rows: DeviceRows,
        scratch: int,
        *,
        status: DeviceArray | None = None,
        spare_column: bool = False,
        less: Mapping[str, Any] = _NO_CENTROIDS,
    ) -> Any:
        """Scale rows into `scratch`, and return that as an array. Bad rows become zeros.

        To scale residuals, pass what `ExactAssigner.assign` returned as `less`.
        """
        pitch = rows.dimension + spare_column
        out = view(scratch, (rows.count, pitch), np.float32)
        kernels.run(
            "scale_rows", **row_arguments(rows),
            normalize=self.normalize, refuse_zero=self.refuse_zero, centre=self.centre,
            scale=self.scale, clamp=self.clamp, out=out, pitch=pitch, status=status, **less,
        )  # fmt: skip
        return out
