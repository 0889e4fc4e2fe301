"""Hatch's hook for a flavour: it has the core's version, and installs beside no other."""

from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class FlavourMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        version = Path(self.root, "../VERSION").read_text().strip()
        metadata["version"] = version
        metadata["dependencies"] = [f"lance-cuvs-core=={version}", *self.config["dependencies"]]
