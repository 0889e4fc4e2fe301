"""Writing the few protobuf fields that Lance's index files need."""

from __future__ import annotations

import struct
from collections.abc import Iterable


def integer(number: int, value: int) -> bytes:
    """Zero is the default, which is not written."""
    return _varint(number << 3) + _varint(value) if value else b""


def double(number: int, value: float) -> bytes:
    return _varint(number << 3 | 1) + struct.pack("<d", value)


def nested(number: int, *parts: bytes | memoryview) -> bytes:
    """A message, a string or bytes."""
    length = sum(memoryview(part).nbytes for part in parts)
    return b"".join([_varint(number << 3 | 2), _varint(length), *parts])


def packed(number: int, values: Iterable[int]) -> bytes:
    return nested(number, b"".join(map(_varint, values)))


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)
