"""`jit`'s training, on made-up rows that are already on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.workloads import Workload, draw
from lance_cuvs.backends.contract import DeviceTrainer
from lance_cuvs.backends.cuda.arrays import borrow
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers import QUANTIZERS
from lance_cuvs.numerics.metric import parse_metric
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.training.contract import Trained, TrainingOptions
from lance_cuvs_jit.backend import JitBackend


class Resident:
    def __init__(self, workload: Workload, rows: int) -> None:
        self.vectors = draw(rows, workload.dimension, seed=1)
        self.rows, self.device = borrow("sample", self.vectors.__cuda_array_interface__)
        kind, metric = QUANTIZERS[workload.index_type], parse_metric(workload.metric)
        quantizer = kind.create(workload.dimension, {**kind.defaults, **workload.sizes})
        self.shape = ModelShape(metric, workload.num_partitions, quantizer, self.rows.dtype)

    @contextmanager
    def trainer(self) -> Iterator[DeviceTrainer]:
        with JitBackend().trainer(self.shape, 0, self.device) as trainer:
            trainer.rows = self.rows
            yield trainer

    def train(self, max_iters: int, progress: Progress) -> Trained:
        with self.trainer() as trainer:
            options = TrainingOptions(1 << 16, max_iters, 0, progress, lambda: None)
            return trainer.train(self.rows.count, options)
