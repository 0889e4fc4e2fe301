"""Which backend runs a job, on which devices, and why not another."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib import metadata
from numbers import Integral

from lance_cuvs.arguments import one_of
from lance_cuvs.backends.contract import Backend
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.device import CPU, Device
from lance_cuvs.errors import (
    BackendUnavailableError,
    DeviceError,
    FallbackWarning,
    InvalidArgumentError,
)
from lance_cuvs.model import ModelShape
from lance_cuvs.report import DeviceReport, Report

ENTRY_POINTS = "lance_cuvs.backends"
PACKAGES = {"jit": "lance-cuvs-jit", "prebuilt": "lance-cuvs-full"}
_SMALL_JOB_SECONDS = 0.1
"""Of `cpu`. A GPU takes 0.35 s to start in a process, and then 0.03 s for each job."""

DeviceList = str | int | Device | Iterable[str | int | Device] | None


@dataclass(frozen=True)
class Request:
    """What the caller and the environment ask for."""

    backend: str
    allowlists: dict[str, list[str]]
    """By where each came from. A device has to be in all of them."""

    @classmethod
    def parse(cls, backend: object, devices: DeviceList = None) -> Request:
        names = list(dict.fromkeys(["auto", "gpu", "cpu", *PACKAGES, *_entry_points()]))
        name = one_of("backend", backend, names)
        if name == "auto":
            name = one_of("LANCE_CUVS_BACKEND", os.environ.get("LANCE_CUVS_BACKEND") or name, names)
        allowlists = {} if devices is None else {"devices": _entries("devices", devices)}
        if name == "auto" and allowlists.get("devices") == [CPU.id]:
            name = "cpu"
        if name != "cpu" and (listed := os.environ.get("LANCE_CUVS_DEVICES", "").strip()):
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


@dataclass(frozen=True)
class Choice:
    backend: Backend
    devices: list[Device]
    """The first is ready for the job."""
    passed_over: dict[str, BackendUnavailableError] = field(default_factory=dict)

    def report(self, devices: list[DeviceReport]) -> Report:
        """A report of where a job ran, with no counts yet."""
        return Report(
            backend=self.backend.name,
            devices=devices,
            fallback_reason=next((error.reason for error in self.passed_over.values()), None),
            passed_over={name: str(error) for name, error in self.passed_over.items()},
            notes=list(self.backend.caveats),
        )


def choose(request: Request, shape: ModelShape, cpu_seconds: float) -> Choice:
    """`cpu_seconds` estimates the job on the CPU, where `auto` keeps it if it is small."""
    if request.backend == "cpu":
        return Choice(CpuBackend(), request.allowed([CPU]))
    flavours, passed_over = _flavours(request.backend)
    found: list[Device] = []
    for backend in flavours:
        try:
            found = _devices_of(backend)
            devices = request.allowed(found)
            weighs = request.backend == "auto" and "devices" not in request.allowlists
            if weighs and cpu_seconds < _SMALL_JOB_SECONDS:
                passed_over[backend.name] = BackendUnavailableError(
                    "small_job",
                    "The job is too small to repay starting the GPU; pass "
                    'backend="gpu" to run it there anyway.',
                )
                return Choice(CpuBackend(), [CPU], passed_over)
            backend.prepare(shape, devices[0])
            return Choice(backend, devices, passed_over)
        except BackendUnavailableError as error:
            passed_over[backend.name] = error
        except DeviceError as error:
            passed_over[backend.name] = BackendUnavailableError("device_failed", str(error))
    if request.backend != "auto":
        raise _summary(passed_over)
    request.allowed(found)
    # Attributed to this line, so that by default a program sees it once and not for each call.
    warnings.warn(f"Running on the CPU. {_summary(passed_over)}", FallbackWarning, stacklevel=1)
    return Choice(CpuBackend(), [CPU], passed_over)


def flavour(name: str) -> Backend:
    """An installed flavour, whether or not it has a GPU."""
    loaded, broken = _flavours(name)
    if not loaded:
        raise _summary(broken)
    return loaded[0]


def survey() -> dict[str, list[Device] | BackendUnavailableError]:
    """Each installed flavour's devices or why it has none, in the order that `auto` tries them."""
    flavours, broken = _flavours("gpu")
    outcomes: dict[str, list[Device] | BackendUnavailableError] = {}
    for backend in flavours:
        try:
            outcomes[backend.name] = _devices_of(backend)
        except BackendUnavailableError as error:
            outcomes[backend.name] = error
    return outcomes | broken


class Devices(list[Device]):
    """A list of GPUs. When it is empty, `reason` and `explanation` say why."""

    reason: str | None = None
    explanation: str | None = None

    def __repr__(self) -> str:
        return super().__repr__() + (f"  # {self.explanation}" if self.explanation else "")


def devices() -> Devices:
    """The GPUs that an installed flavour can use, within `CUDA_VISIBLE_DEVICES`."""
    found: dict[str, Device] = {}
    failures = {}
    for name, outcome in survey().items():
        if isinstance(outcome, BackendUnavailableError):
            failures[name] = outcome
            continue
        for device in outcome:
            flavours = found.get(device.id, device).flavours
            found[device.id] = replace(device, flavours=(*flavours, name))
    listed = Devices(sorted(found.values(), key=lambda device: device.index or 0))
    if not listed:
        failure = _summary(failures)
        listed.reason, listed.explanation = failure.reason, str(failure)
    return listed


@functools.cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINTS)}


def _flavours(wanted: str) -> tuple[list[Backend], dict[str, BackendUnavailableError]]:
    """The flavours that import, by preference, and why any others that were wanted do not."""
    names = [name for name in sorted(_entry_points()) if wanted in ("auto", "gpu", name)]
    if not names:
        package = PACKAGES.get(wanted, " or ".join(PACKAGES.values()))
        which = f"The {wanted} flavour is not" if wanted in PACKAGES else "No GPU flavour is"
        remedy = f"install {package}, as docs/flavours.md in the repository shows"
        error = BackendUnavailableError("no_flavour", f"{which} installed; {remedy}.")
        return [], {wanted if wanted in PACKAGES else "gpu": error}
    loaded, broken = [], {}
    for name in names:
        try:
            loaded.append(_entry_points()[name].load()())
        except Exception as error:
            broken[name] = import_failure(name, error)
    return sorted(loaded, key=lambda backend: backend.preference), broken


def _devices_of(backend: Backend) -> list[Device]:
    """A flavour loads its CUDA libraries now, and a wrong version of one can fail in any way."""
    try:
        return backend.devices()
    except BackendUnavailableError:
        raise
    except DeviceError as error:
        raise BackendUnavailableError("device_failed", str(error)) from error
    except Exception as error:
        raise import_failure(backend.name, error) from error


def import_failure(name: str, error: Exception) -> BackendUnavailableError:
    return BackendUnavailableError(
        "import_failed",
        f"The {name} flavour does not import ({type(error).__name__}: {error}); reinstall "
        f"{PACKAGES.get(name, 'it')} with its dependencies (with pip, its cu13 or cu12 extra).",
    )


def _summary(failures: dict[str, BackendUnavailableError]) -> BackendUnavailableError:
    messages = dict.fromkeys(str(error) for error in failures.values())
    return BackendUnavailableError(next(iter(failures.values())).reason, " ".join(messages))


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
