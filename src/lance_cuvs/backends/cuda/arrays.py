"""Other libraries' CUDA arrays, through the CUDA array interface."""

from __future__ import annotations

from typing import Any

import numpy as np
from cuda.bindings import driver

from lance_cuvs.backends.cuda.driver import checked, gpus
from lance_cuvs.backends.cuda.workspace import using
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.matrices import FLOAT_TYPES
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs.runtime.errors import InvalidArgumentError


def borrow(name: str, interface: dict[str, Any]) -> tuple[DeviceRows, Device]:
    """Describe a CUDA array without copying it, once whatever was writing it has finished."""
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    if len(shape) != 2 or dtype not in FLOAT_TYPES or interface.get("mask") is not None:
        raise InvalidArgumentError(
            f"{name} is a CUDA array of shape {shape} and type {dtype}; pass (rows, dimension) "
            "in float16, float32 or float64, with no mask."
        )
    pointer = interface["data"][0]
    strides = interface.get("strides") or (shape[1] * dtype.itemsize, dtype.itemsize)
    visible, index = gpus(cuda_major=0, oldest=(0, 0)), 0
    if shape[0]:
        ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        index = checked(driver.cuPointerGetAttribute(ordinal, pointer), f"locating {name}")
    with using(visible[index]):
        # Not every producer names its stream, so wait for them all.
        checked(driver.cuCtxSynchronize(), f"waiting for {name}")
    return DeviceRows(pointer, shape[0], shape[1], dtype, *strides), visible[index]


def extent(rows: DeviceRows) -> tuple[int, int]:
    """Return the lowest address of the rows, and the bytes from there to their end."""
    spans = ((rows.count - 1) * rows.row_stride, (rows.dimension - 1) * rows.column_stride)
    lowest = rows.pointer + sum(min(span, 0) for span in spans)
    return lowest, sum(map(abs, spans)) + rows.dtype.itemsize


def to_host(rows: DeviceRows, device: Device) -> Floats:
    if not rows.count:
        return np.empty((0, rows.dimension), rows.dtype)
    lowest, size = extent(rows)
    memory = np.empty(size, np.uint8)
    with using(device):
        checked(driver.cuMemcpyDtoH(memory.ctypes.data, lowest, size), "downloading")
    strides = (rows.row_stride, rows.column_stride)
    return np.ndarray(
        (rows.count, rows.dimension), rows.dtype, memory, rows.pointer - lowest, strides
    )
