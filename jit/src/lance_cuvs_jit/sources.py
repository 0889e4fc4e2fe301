"""The Python files that kernels are compiled from."""

from __future__ import annotations

import hashlib
from pathlib import Path

import lance_cuvs

PACKAGES = (Path(__file__).parent, Path(lance_cuvs.__file__).parent)
"""Whole, because kernels take constants from all over the core."""


def digest_of(packages: tuple[Path, ...]) -> str:
    """The same wherever they are installed."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(package.rglob("*.py")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


IMPORTED = digest_of(PACKAGES)
"""As this process found them. An upgrade may replace them while it runs."""
