"""The installed cuVS, and everything that differs between its versions."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import metadata

from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.errors import BackendUnavailableError

OLDEST, NEWEST = (26, 2), (26, 12)
"""cuVS keeps its C ABI from YY.02 to YY.06, and from YY.08 to YY.12, so `NEWEST` ends such a span.

The wheels' libraries do not carry the ABI's number, and a changed struct would fail silently.
"""
POOL_FUNCTION = "cuvsResourcesSetWorkspacePool"
"""The C function in 26.10 that pools scratch. Versions without it work, but encode more slowly."""
_REMEDY = "install cuVS 26.02 to 26.12 (with pip, the cu13 or cu12 extra of lance-cuvs-full)."


@dataclass(frozen=True)
class Cuvs:
    version: tuple[int, int]
    cuda_major: int

    @property
    def oldest_gpu(self) -> tuple[int, int]:
        """The lowest compute capability that libcuvs is compiled for."""
        return (7, 0) if self.cuda_major == 12 else (7, 5)

    def require_shape(self, shape: ModelShape) -> None:
        if self.version < (26, 4) and shape.num_partitions > 262_140:
            raise BackendUnavailableError(
                "unsupported_shape",
                f"cuVS 26.02 takes at most 262,140 partitions, not {shape.num_partitions:,}; "
                "upgrade cuVS, or use lance-cuvs-jit.",
            )


def installed() -> Cuvs:
    """Identify cuVS from package metadata, so that an unsupported version is never imported."""
    # Wheels carry their CUDA version in their name. Under conda, cuda-bindings has the same one.
    for name, cuda_major in (("cuvs-cu13", 13), ("cuvs-cu12", 12), ("cuvs", None)):
        if (text := _version_of(name)) is None:
            continue
        numbers = [int(each) for each in re.findall(r"\d+", text)] + [0, 0]
        if not OLDEST <= (version := (numbers[0], numbers[1])) <= NEWEST:
            raise BackendUnavailableError(
                "unsupported_version", f"cuVS {text} is not supported; {_REMEDY}"
            )
        return Cuvs(version, cuda_major or int((_version_of("cuda-bindings") or "12")[:2]))
    raise BackendUnavailableError("import_failed", f"cuVS is not installed; {_REMEDY}")


def _version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
