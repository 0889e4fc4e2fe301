"""Lance out: writing, resuming, committing and reading artifacts. See docs/formats.md."""

from lance_cuvs.artifact.build import Build, saved_training
from lance_cuvs.artifact.records import Inventory, Origin, Receipt
from lance_cuvs.artifact.shards import ShardWriter
from lance_cuvs.artifact.stored import StoredArtifact

__all__ = [
    "Build",
    "Inventory",
    "Origin",
    "Receipt",
    "ShardWriter",
    "StoredArtifact",
    "saved_training",
]
