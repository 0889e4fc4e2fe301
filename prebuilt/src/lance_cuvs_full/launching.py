"""Launching kernels that CuPy compiles, with their arguments checked by name and by type."""

from __future__ import annotations

import re
from typing import Any

import cupy
import numpy as np

from lance_cuvs.backends.cuda.launching import ANY_ARRAY, INTEGER, REAL, DeviceArray, bound

_KINDS = {
    "long long": INTEGER,
    "double": REAL,
    "char*": ANY_ARRAY,
    "unsigned char*": "uint8",
    "int*": "int32",
    "long long*": "int64",
    "float*": "float32",
    "double*": "float64",
}


class Kernels:
    def __init__(self, module: cupy.RawModule) -> None:
        self.module = module
        self._parameters = {
            kernel: {
                name: _KINDS[kind]
                for kind, name in re.findall(r"\s*(?:const )?([^,]+) (\w+),?", text)
            }
            for kernel, text in re.findall(r"__global__ .*?void (\w+)\(([^)]*)\)", module.code)
        }

    def launch(self, name: str, blocks: int, threads: int, arguments: dict[str, Any]) -> None:
        """Queue a kernel on CuPy's current stream."""
        for key, value in arguments.items():
            if isinstance(value, cupy.ndarray):
                arguments[key] = DeviceArray(value.data.ptr, value.dtype, value.size)
        values = bound(name, self._parameters[name], arguments)
        typed = tuple(
            np.float64(each) if isinstance(each, float) else np.int64(each) for each in values
        )
        self.module.get_function(name)((blocks,), (threads,), typed)
