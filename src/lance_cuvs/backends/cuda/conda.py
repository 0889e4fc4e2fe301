"""The CUDA libraries of a conda environment that nobody has activated."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def use_own_environment() -> None:
    """Point `CONDA_PREFIX` at the running Python's environment, if its CUDA comes from conda.

    cuda.pathfinder and CuPy find conda's CUDA only by that variable. It stays set, because they
    read it when a library or header is first needed, which can be late in a job.
    """
    # Conda's CUDA packages all depend on cuda-version.
    if any(Path(sys.prefix, "conda-meta").glob("cuda-version-*.json")):
        os.environ["CONDA_PREFIX"] = sys.prefix
