"""Shards that survive a kill: writing, resuming and reading them. See docs/formats.md."""

from lance_cuvs.artifact.records import Inventory, Origin, Receipt
from lance_cuvs.artifact.shard_file import ShardWriter
from lance_cuvs.artifact.stored import StoredArtifact
from lance_cuvs.artifact.writer import ArtifactWriter, saved_training

__all__ = [
    "ArtifactWriter",
    "Inventory",
    "Origin",
    "Receipt",
    "ShardWriter",
    "StoredArtifact",
    "saved_training",
]
