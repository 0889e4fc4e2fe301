"""Compiled kernels on disk, a file each. Any of it may be deleted at any time."""

from __future__ import annotations

import hashlib
import json
import os
import re
import uuid
from contextlib import suppress
from itertools import product
from pathlib import Path

from lance_cuvs.backends.contract import CacheInfo
from lance_cuvs.lance_io.storage import guarded
from lance_cuvs.runtime import settings
from lance_cuvs.runtime.errors import BackendUnavailableError, InvalidArgumentError
from lance_cuvs_jit import sources
from lance_cuvs_jit.compiler import (
    ARCHITECTURES,
    Binary,
    Capability,
    KernelSpec,
    compile_all,
    graph_specs,
    kernel_specs,
    search_specs,
    tiling_for,
)
from lance_cuvs_jit.toolchain import toolchain

MAX_BYTES = 64 << 20
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32


def directory() -> Path:
    if chosen := settings.text("LANCE_CUVS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(settings.text("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lance-cuvs")


def entries() -> list[Path]:
    """List the cache's own files, unfinished ones too, and no others in its folder."""
    return sorted(directory().glob(f"*{_SUFFIX}"))


class DiskCache:
    """The kernel cache's operations for users: warm, describe and clear."""

    def warm(
        self, capability: Capability, dimensions: list[int], codings: list[str], *, graphs: bool
    ) -> None:
        if capability < ARCHITECTURES[0]:
            raise InvalidArgumentError(
                f"sm_{capability[0]}{capability[1]} is too old; the kernels need sm_75 or later."
            )
        tilings = dict.fromkeys(tiling_for(capability, dimension) for dimension in dimensions)
        jobs = product(tilings, codings)
        family = next(iter(tilings)).family
        specs = search_specs(family) + [spec for job in jobs for spec in kernel_specs(*job)]
        specs = list(dict.fromkeys(specs + (graph_specs(family) if graphs else [])))
        # Unlike a job, this is pointless unless it can write, and load-only does not apply.
        with guarded(f"write the kernel cache in {directory()}", None):
            directory().mkdir(parents=True, exist_ok=True)
            if missing := [spec for spec in specs if not _read(path_of(spec, capability))]:
                _keep(compile_all(missing, capability), capability)

    def info(self) -> CacheInfo:
        with guarded(f"read the kernel cache in {directory()}", None):
            sizes = {path.name: path.stat().st_size for path in entries()}
        architectures = sorted(set(re.findall(r"sm_\d+", " ".join(sizes))))
        return CacheInfo(
            str(directory()), len(sizes), sum(sizes.values()), MAX_BYTES, architectures
        )

    def clear(self) -> None:
        with guarded(f"clear the kernel cache in {directory()}", None):
            for path in entries():
                path.unlink(missing_ok=True)


def binaries(specs: list[KernelSpec], capability: Capability) -> dict[KernelSpec, Binary]:
    """Load the kernels, compiling and keeping those that are absent or damaged."""
    load_only = settings.choice("LANCE_CUVS_CACHE_MODE", ["compile", "load-only"]) == "load-only"
    found = {spec: binary for spec in specs if (binary := _read(path_of(spec, capability)))}
    if missing := [spec for spec in specs if spec not in found]:
        if load_only:
            raise BackendUnavailableError(
                "not_in_cache",
                f"LANCE_CUVS_CACHE_MODE=load-only, and {directory()} lacks kernels for "
                f"sm_{capability[0]}{capability[1]}; run `lance-cuvs cache warm` for this "
                "architecture and dimension.",
            )
        compiled = compile_all(missing, capability)
        found |= compiled
        with suppress(OSError):  # a cache that cannot be written costs only time
            _keep(compiled, capability)
    return found


def path_of(spec: KernelSpec, capability: Capability) -> Path:
    key = hashlib.sha256(repr((sources.IMPORTED, spec, capability, toolchain())).encode())
    name = f"{spec.name}-sm_{capability[0]}{capability[1]}-{key.hexdigest()[:24]}{_SUFFIX}"
    return directory() / name


def _checksum(path: Path, content: bytes) -> bytes:
    # The name is covered too, so that a file under another's name counts as damaged.
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> Binary | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _checksum(path, content):
        return None
    parameters, _, cubin = content.partition(b"\n")
    return Binary(json.loads(parameters), cubin)


def write(path: Path, binary: Binary) -> None:
    content = json.dumps(binary.parameters).encode() + b"\n" + binary.cubin
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"partial-{uuid.uuid4().hex}{_SUFFIX}")
    unfinished.write_bytes(_checksum(path, content) + content)
    unfinished.replace(path)  # atomic: another process sees all of the entry or none


def _keep(compiled: dict[KernelSpec, Binary], capability: Capability) -> None:
    for spec, binary in compiled.items():
        write(path_of(spec, capability), binary)
    with suppress(FileNotFoundError):  # another process is trimming
        _trim()


def _trim() -> None:
    """Trim the cache to `MAX_BYTES`, oldest first, as every release has new keys."""
    total = 0
    stats = {path: path.stat() for path in entries()}
    for path in sorted(stats, key=lambda each: -stats[each].st_mtime_ns):
        total += stats[path].st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
