"""Binary vectors as a backend trains on them: a float16 of 0 or 1 for each bit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Loader, Trainer
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.flat import FlatQuantizer
from lance_cuvs.numerics.metric import Metric

_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float16)


def trained_shape(shape: ModelShape) -> ModelShape:
    if not shape.metric.on_bits:
        return shape
    quantizer = FlatQuantizer(shape.components)
    return replace(shape, metric=Metric.L2, quantizer=quantizer, dtype=_BITS_OF_BYTE.dtype)


@contextmanager
def unpacking_loader(trainer: Trainer, batch_rows: int) -> Iterator[Loader]:
    with trainer.loader(batch_rows) as loader:
        yield _UnpackingLoader(
            loader, np.empty((batch_rows, loader.buffer.shape[1] // 8), np.uint8)
        )


@dataclass
class _UnpackingLoader:
    loader: Loader
    buffer: NDArray[Any]

    def store(self, count: int, offset: int) -> None:
        out = self.loader.buffer[:count].reshape(count, -1, 8)
        _BITS_OF_BYTE.take(self.buffer[:count], axis=0, out=out, mode="clip")
        self.loader.store(count, offset)
