"""The Lance version that makes an artifact's shards a dataset."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

import lance
from lance.fragment import DataFile, FragmentMetadata

from lance_cuvs.artifact.records import Receipt
from lance_cuvs.artifact.root import VERSION_FILE
from lance_cuvs.artifact.shard_schema import FILE_VERSION, schema
from lance_cuvs.model import ModelShape


def lance_version(shards: Sequence[Receipt], shape: ModelShape) -> bytes:
    """Lance's own file for a first version made of `shards`.

    Lance commits it to a scratch directory, so that we can checksum it before it takes effect.
    """
    layout = schema(shape)
    columns = list(range(len(layout)))
    filled = [(shard.file, shard.rows) for shard in shards if shard.file]
    fragments = [
        FragmentMetadata(
            number,
            [DataFile(file.name.rpartition("/")[2], columns, columns, *FILE_VERSION, file.size)],
            rows,
        )
        for number, (file, rows) in enumerate(filled)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        operation = lance.LanceOperation.Overwrite(layout, fragments)
        lance.LanceDataset.commit(scratch, operation, enable_v2_manifest_paths=True)
        return Path(scratch, VERSION_FILE).read_bytes()
