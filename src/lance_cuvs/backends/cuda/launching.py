"""Typed arrays in a GPU's memory, and a kernel's arguments checked by name and by type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lance_cuvs.runtime.device import DeviceRows

if TYPE_CHECKING:
    from lance_cuvs.backends.cuda.workspace import Workspace

INTEGER, REAL, ANY_ARRAY = "integer", "real", "array"
Parameters = Mapping[str, str]
"""A kernel's parameters, in order, with their kinds: one of those above, or an element type."""

_ALIGNMENT = 16


class DeviceArray(NamedTuple):
    """A flat array on the GPU. The workspace that it came from owns the memory."""

    pointer: int
    dtype: np.dtype[Any]
    size: int

    @classmethod
    def empty(cls, workspace: Workspace, size: int, dtype: DTypeLike) -> DeviceArray:
        return cls(workspace.allocate(size * np.dtype(dtype).itemsize), np.dtype(dtype), size)

    @classmethod
    def of(cls, workspace: Workspace, values: NDArray[Any], dtype: DTypeLike) -> DeviceArray:
        return cls(workspace.to_device(values, dtype), np.dtype(dtype), values.size)

    @classmethod
    def several(cls, workspace: Workspace, *parts: tuple[int, DTypeLike]) -> list[DeviceArray]:
        """Allocate arrays of these sizes and types together, as each free waits for the GPU."""
        size = sum(size * np.dtype(dtype).itemsize + _ALIGNMENT for size, dtype in parts)
        return cls.empty(workspace, size, np.uint8).carve(*parts)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def after(self, start: int) -> DeviceArray:
        return DeviceArray(
            self.pointer + start * self.dtype.itemsize, self.dtype, self.size - start
        )

    def carve(self, *parts: tuple[int, DTypeLike]) -> list[DeviceArray]:
        """Cut aligned arrays of these sizes and types from the start, so one copy moves all."""
        arrays, offset = [], 0
        for size, dtype in parts:
            offset += -offset % _ALIGNMENT
            arrays.append(DeviceArray(self.pointer + offset, np.dtype(dtype), size))
            offset += arrays[-1].nbytes
        assert offset <= self.nbytes
        return arrays


class Transfer:
    """Room for several arrays on the GPU, and for their copy in pinned memory."""

    def __init__(self, workspace: Workspace, size: int, parts: int) -> None:
        self._workspace = workspace
        self._host = workspace.pinned((size + parts * _ALIGNMENT,), np.uint8)
        self._device = DeviceArray.empty(workspace, self._host.size, np.uint8)
        self.carve = self._device.carve

    def download(self, *arrays: DeviceArray) -> list[NDArray[Any]]:
        """Queue a copy of all the carved arrays; return views, valid once the stream finishes."""
        starts = [array.pointer - self._device.pointer for array in arrays]
        self._workspace.queue_download(
            self._host[: starts[-1] + arrays[-1].nbytes], self._device.pointer
        )
        return [
            self._host[start : start + array.nbytes].view(array.dtype)
            for start, array in zip(starts, arrays, strict=True)
        ]


def row_arguments(rows: DeviceRows) -> dict[str, Any]:
    """Return the arguments by which a kernel reads rows of any float type and strides."""
    return {
        "data": DeviceArray(rows.pointer, rows.dtype, rows.count * rows.dimension),
        "row_stride": rows.row_stride,
        "stride": rows.column_stride,
        "itemsize": rows.dtype.itemsize,
        "count": rows.count,
        "dimension": rows.dimension,
    }


def bound(kernel: str, parameters: Parameters, arguments: Mapping[str, Any]) -> tuple[float, ...]:
    """Check a launch's arguments and return their values in order. Unread arrays may be None."""
    if parameters.keys() != arguments.keys():
        raise TypeError(f"{kernel} and its launch differ in {parameters.keys() ^ arguments.keys()}")
    values: list[float] = []
    for name, kind in parameters.items():
        value = arguments[name]
        if kind == INTEGER and isinstance(value, (int, np.integer)):
            values.append(int(value))
        elif kind == REAL and isinstance(value, float):
            values.append(float(value))
        elif isinstance(value, DeviceArray) and kind in (ANY_ARRAY, _NAMES[value.dtype]):
            values.append(value.pointer)
        elif value is None and kind not in (INTEGER, REAL):
            values.append(0)
        else:
            raise TypeError(f"{kernel} takes {name} as {kind}, and was given {value!r}")
    return tuple(values)


# `dtype.name` takes a microsecond or two, under the GIL.
_NAMES = {np.dtype(code): np.dtype(code).name for code in "BiIlefd"}
