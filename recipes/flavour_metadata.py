"""Hatch's hook for a flavour: it has the core's README and version, and needs that very core."""

from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class FlavourMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        version = Path(self.root, "../VERSION").read_text().strip()
        metadata["version"] = version
        readme = Path(self.root, "../README.md").read_text()
        metadata["readme"] = {"content-type": "text/markdown", "text": readme}
        metadata["dependencies"] = [f"lance-cuvs-core=={version}", *self.config["dependencies"]]
