"""What users can do with the cache of a flavour that compiles its kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class CacheInfo:
    directory: str
    kernels: int
    bytes: int
    max_bytes: int
    architectures: list[str]


class KernelCache(Protocol):
    def warm(
        self, capability: tuple[int, int], dimensions: list[int], codings: list[str]
    ) -> None: ...

    def info(self) -> CacheInfo: ...

    def clear(self) -> None: ...
