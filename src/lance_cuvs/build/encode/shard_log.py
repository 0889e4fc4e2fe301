"""The running count of a build's shards, rows and progress, kept in the calling process."""

from __future__ import annotations

import threading
from collections import Counter

import numpy as np

from lance_cuvs.artifact import ArtifactWriter, Receipt
from lance_cuvs.build.encode.shards import WrittenShard
from lance_cuvs.build.tally import Tally
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import Report


class ShardLog:
    """Counts encoded shards. Any thread may call `record`, but only the caller's the rest."""

    def __init__(
        self, build: ArtifactWriter | None, total_rows: int, num_partitions: int, progress: Progress
    ) -> None:
        """Start from the shards that `build` already has. Without one, shards are only counted."""
        self.tally, self.rows_indexed = Tally(), 0
        self.partition_sizes = np.zeros(num_partitions, np.int64)
        self._build, self._total, self._progress = build, total_rows, progress
        self._lock = threading.Lock()
        self._recorded: set[int] = set()
        resumed = list(build.receipts.values()) if build else []
        if build:
            self.partition_sizes += build.partition_sizes
        for receipt in resumed:
            self._count(receipt)
            self.tally.add(Tally(Counter(receipt.left_out), rechecked=receipt.rechecked))
        self._resumed = sum(receipt.source_rows for receipt in resumed)
        self._done = self._shown = self._resumed
        self._advanced: Counter[int] = Counter()
        if self._resumed:
            progress("encode", self._resumed, total_rows)

    def advance(self, shard: int, rows: int) -> None:
        """Count more source rows of a shard as encoded."""
        self._advanced[shard] += rows
        self._done += rows
        if self._done > self._shown:  # so that progress never falls when a shard is redone
            self._shown = self._done
            self._progress("encode", self._done, self._total)

    def restart(self, shard: int) -> None:
        self._done -= self._advanced.pop(shard, 0)

    def record(self, written: WrittenShard) -> None:
        """Count a written shard, and make it durable in any artifact. A repeat is ignored."""
        with self._lock:
            if written.receipt.index in self._recorded:
                return
            if self._build:
                self._build.record(written.receipt)
            self._count(written.receipt)
            self.tally.add(written.tally)
            partitions, counts = written.sizes
            self.partition_sizes[partitions] += counts

    def completed(self, report: Report) -> Report:
        """Add the counts to an executor's report of where the work ran."""
        return self.tally.added_to(
            report,
            rows_indexed=self.rows_indexed,
            resumed_rows=self._resumed,
            partition_sizes=self.partition_sizes.tolist(),
        )

    def _count(self, receipt: Receipt) -> None:
        self._recorded.add(receipt.index)
        self.rows_indexed += receipt.rows
