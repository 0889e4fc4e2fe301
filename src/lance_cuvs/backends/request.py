"""The backend and the devices that the caller and the environment ask for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from lance_cuvs.backends.flavours import (
    PACKAGES,
    entry_points,
)
from lance_cuvs.runtime import settings
from lance_cuvs.runtime.arguments import one_of
from lance_cuvs.runtime.device import CPU, Device
from lance_cuvs.runtime.errors import (
    InvalidArgumentError,
)

DeviceList = str | int | Device | Iterable[str | int | Device] | None


@dataclass(frozen=True)
class Request:
    """A requested backend, and the devices that it may use."""

    backend: str
    allowlists: dict[str, list[str]]
    """Lists of allowed devices, keyed by their origin. A device has to be in all of them."""

    @classmethod
    def parse(cls, backend: object, devices: DeviceList = None) -> Request:
        names = list(dict.fromkeys(["auto", "gpu", "cpu", *PACKAGES, *entry_points()]))
        name = one_of("backend", backend, names)
        if name == "auto":
            name = settings.choice("LANCE_CUVS_BACKEND", names)
        allowlists = {} if devices is None else {"devices": _entries("devices", devices)}
        if name == "auto" and allowlists.get("devices") == [CPU.id]:
            name = "cpu"
        if name != "cpu" and (listed := settings.text("LANCE_CUVS_DEVICES")):
            allowlists["LANCE_CUVS_DEVICES"] = _entries("LANCE_CUVS_DEVICES", listed)
        return cls(name, allowlists)

    def allowed(self, found: list[Device]) -> list[Device]:
        kept = found
        for origin, entries in self.allowlists.items():
            for entry in entries:
                if not any(entry in _spellings(device) for device in found):
                    raise InvalidArgumentError(
                        f"{origin} names {entry!r}, which is no usable device; {_listing(found)}."
                    )
            kept = [device for device in kept if _spellings(device).intersection(entries)]
        if found and not kept:
            lists = " and ".join(f"{origin}={ids}" for origin, ids in self.allowlists.items())
            raise InvalidArgumentError(f"{lists} have no device in common; {_listing(found)}.")
        return kept


def _entries(origin: str, devices: object) -> list[str]:
    if isinstance(devices, str):
        devices = devices.split(",")
    listed = list(devices) if isinstance(devices, Iterable) else [devices]
    if not all(isinstance(each, str | Integral | Device) for each in listed):
        raise InvalidArgumentError(f"{origin}={devices!r} must list device ids or indices.")
    entries = [str(getattr(each, "id", each)).strip().lower() for each in listed]
    if not any(entries):
        raise InvalidArgumentError(f"{origin} is empty; leave it out to allow every device.")
    return list(filter(None, entries))


def _spellings(device: Device) -> set[str]:
    if device.index is None:
        return {device.id}
    # nvidia-smi lists a MIG instance under the same UUID, with another prefix.
    uuid = device.id.lower().removeprefix("gpu-")
    return {str(device.index), device.id.lower(), f"mig-{uuid}"}


def _listing(found: list[Device]) -> str:
    if found == [CPU]:
        return "the cpu backend has only 'cpu'"
    names = ", ".join(f"{device.index} ({device.id}, {device.name})" for device in found)
    return f"there are: {names}" if found else "there is no usable GPU (see `lance-cuvs info`)"
