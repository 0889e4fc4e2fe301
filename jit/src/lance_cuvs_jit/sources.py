"""The Python files that kernels are compiled from."""

from __future__ import annotations

import hashlib
from pathlib import Path

import lance_cuvs

PACKAGES = (Path(__file__).parent, Path(lance_cuvs.__file__).parent)
"""The packages whose source keys the cache: all of the core, as kernels use its constants."""


def digest_of(packages: tuple[Path, ...]) -> str:
    """Hash the packages' Python files, to the same digest wherever they are installed."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(package.rglob("*.py")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


IMPORTED = digest_of(PACKAGES)
"""The sources' digest when this process imported them. An upgrade may since have replaced them."""
