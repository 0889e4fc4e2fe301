"""The encoding calls of libcuvs's C interface, through ctypes.

The Python bindings hold the GIL while the GPU works, which stalls every other lane.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_double, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuvs.neighbors import ivf_pq

from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.runtime.errors import DeviceError
from lance_cuvs_full.versions import POOL_FUNCTION

# Opening an extension module finds the symbols of the very library that it is linked to.
_library = ctypes.CDLL(sys.modules[ivf_pq.Index.__module__].__file__)
_library.cuvsGetLastErrorText.restype = ctypes.c_char_p
_SUCCESS, _DLPACK_CUDA = 1, 2


class _Tensor(ctypes.Structure):
    """DLPack's `DLManagedTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


class _IndexParams(ctypes.Structure):
    """The leading fields of `cuvsIvfPqIndexParams`, which libcuvs allocates."""

    _fields_ = (
        ("metric", c_int32),
        ("metric_arg", c_float),
        ("add_data_on_build", c_bool),
        ("n_lists", c_uint32),
        ("kmeans_n_iters", c_uint32),
        ("kmeans_trainset_fraction", c_double),
        ("pq_bits", c_uint32),
        ("pq_dim", c_uint32),
    )


def _call(name: str, *arguments: Any) -> None:
    if getattr(_library, name)(*arguments) != _SUCCESS:
        cause = (_library.cuvsGetLastErrorText() or b"").decode(errors="replace")
        raise DeviceError(f"{name} failed: {cause.partition(chr(10))[0]}")


def _tensor(array: Any) -> Any:
    """Describe a contiguous CuPy array of floats or unsigned integers."""
    code, bits = 2 if array.dtype == np.float32 else 1, 8 * array.itemsize
    shape = (c_int64 * array.ndim)(*array.shape)
    device = _DLPACK_CUDA, array.device.id
    return ctypes.byref(_Tensor(array.data.ptr, *device, array.ndim, code, bits, 1, shape))


@dataclass(frozen=True)
class Resources:
    """A cuVS resources handle. The bindings' class cannot be given a stream or closed on demand."""

    handle: c_size_t

    def get_c_obj(self) -> int:
        return self.handle.value

    def sync(self) -> None:
        _call("cuvsStreamSync", self.handle)


def resources_on(workspace: Workspace) -> Resources:
    """Create cuVS resources on the workspace's stream, which are destroyed with it."""
    handle = c_size_t()
    _call("cuvsResourcesCreate", ctypes.byref(handle))
    workspace.on_close(_library.cuvsResourcesDestroy, handle)
    _call("cuvsStreamSet", handle, c_void_p(int(workspace.stream)))
    if hasattr(_library, POOL_FUNCTION):
        # Else each call allocates and frees its scratch, and each free waits for the whole GPU.
        _call(POOL_FUNCTION, handle, c_size_t(1 << 20))
    return Resources(handle)


def index_parts(centroids: Floats, codebook: Floats) -> list[Floats]:
    """The codebook, padded centres, centres and rotation, laid out as cuVS has them."""
    count, dimension = centroids.shape
    padded = np.zeros((count, (dimension + 8) // 8 * 8), np.float32)
    padded[:, :dimension], padded[:, dimension] = centroids, np.vecdot(centroids, centroids)
    return [codebook.swapaxes(1, 2), padded, centroids, np.eye(dimension, dtype=np.float32)]


@contextmanager
def precomputed_index(resources: Resources, bits: int, *parts: Any) -> Iterator[c_void_p]:
    """Open a cuVS index that borrows its codebook, padded centres, centres and rotation."""
    codebook, _, centres, _ = parts
    parameters, index = ctypes.POINTER(_IndexParams)(), c_void_p()
    _call("cuvsIvfPqIndexParamsCreate", ctypes.byref(parameters))
    _call("cuvsIvfPqIndexCreate", ctypes.byref(index))
    try:
        fields = parameters.contents
        fields.n_lists, fields.pq_bits, fields.pq_dim = len(centres), bits, len(codebook)
        handle, dimension = resources.handle, c_uint32(centres.shape[1])
        tensors = map(_tensor, parts)
        _call("cuvsIvfPqBuildPrecomputed", handle, parameters, dimension, *tensors, index)
        resources.sync()
        yield index
    finally:
        _library.cuvsIvfPqIndexParamsDestroy(parameters)
        _library.cuvsIvfPqIndexDestroy(index)


def transform(resources: Resources, index: c_void_p, rows: Any, labels: Any, codes: Any) -> None:
    _call("cuvsIvfPqTransform", resources.handle, index, *map(_tensor, (rows, labels, codes)))
    resources.sync()
