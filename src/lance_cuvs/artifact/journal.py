"""The receipts of an unfinished build: noting them, and finding those that still hold."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.artifact import checksums
from lance_cuvs.artifact.records import Receipt, from_json, to_json
from lance_cuvs.artifact.root import RECEIPTS, Root
from lance_cuvs.artifact.shard_file import PARTITION_IDS, read_shard
from lance_cuvs.runtime.errors import InvalidArtifactError
from lance_cuvs.runtime.threads import each_file


def note(root: Root, receipt: Receipt) -> str:
    """Store a receipt as one line, and return the name of its file."""
    # The break comes first, so that a line torn by a full disk does not take the next with it.
    line = b"\n" + to_json(receipt)
    if root.path is None:
        # Objects cannot be appended to.
        name = f"{RECEIPTS}/{receipt.build_id}-{receipt.index:06}.jsonl"
        root.write(name, line)
    else:
        # A file for each of 10,000 shards took seconds to flush, and more to delete.
        name = f"{RECEIPTS}/{receipt.build_id}.jsonl"
        (root.path / RECEIPTS).mkdir(exist_ok=True)
        with open(root.path / name, "ab") as file:
            file.write(line)
    return name


def replay(
    root: Root, names: Iterable[str], build_id: str, num_partitions: int
) -> tuple[dict[int, Receipt], NDArray[np.int64]]:
    """Return the receipts of the intact shards, by index, and their summed partition sizes."""
    intact: dict[int, Receipt] = {}
    partition_sizes, adding = np.zeros(num_partitions, np.int64), threading.Lock()

    def adopt(line: bytes) -> None:
        with suppress(InvalidArtifactError):
            receipt = from_json(Receipt, line, "A receipt")
            if receipt.build_id != build_id:
                return
            if receipt.file and checksums.fault(root.folder, receipt.file):
                return
            sizes = np.bincount(read_shard(root, receipt, PARTITION_IDS)[0])
            with adding:
                if intact.setdefault(receipt.index, receipt) is receipt:
                    partition_sizes[: len(sizes)] += sizes

    journals = filter(None, each_file(root.folder.read, names))
    each_file(adopt, [line for journal in journals for line in journal.splitlines() if line])
    return dict(sorted(intact.items())), partition_sizes
