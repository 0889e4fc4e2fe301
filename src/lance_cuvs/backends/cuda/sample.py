"""The training sample in a GPU's memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace
from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.runtime.device import Device, DeviceRows


class DeviceSample:
    """The loading half of a `Trainer`; a flavour adds `train`."""

    def __init__(
        self, workspace: Workspace, shape: ModelShape, capacity: int, device: Device
    ) -> None:
        self.workspace, self.shape, self.device = workspace, shape, device
        pointer = workspace.allocate(capacity * shape.row_bytes)
        self.rows = DeviceRows.packed(pointer, capacity, shape.dimension, shape.dtype)

    @contextmanager
    def loader(self, batch_rows: int) -> Iterator[_Loader]:
        with open_workspace(self.device) as lane:
            buffer = lane.pinned((batch_rows, self.shape.dimension), self.shape.dtype)
            yield _Loader(lane, self.rows, buffer)


@dataclass
class _Loader:
    workspace: Workspace
    sample: DeviceRows
    buffer: Floats

    def store(self, count: int, offset: int) -> None:
        self.workspace.queue_upload(
            self.sample.slice(offset, offset + count).pointer, self.buffer[:count]
        )
        self.workspace.sleep_until_done()
