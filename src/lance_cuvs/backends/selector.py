"""Which backend runs a job, on which devices, and why not another."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

from lance_cuvs.backends.contract import Backend, SearchShape
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.backends.flavours import (
    devices_of,
    load_flavours,
    one_error,
)
from lance_cuvs.backends.request import Request
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.device import CPU, Device
from lance_cuvs.runtime.errors import (
    BackendUnavailableError,
    DeviceError,
    FallbackWarning,
    log,
)
from lance_cuvs.runtime.report import DeviceReport, Report

_SMALL_JOB_SECONDS = 0.1
"""The CPU time below which `auto` skips the GPU, which costs 0.35 s a process and 0.03 s a job."""


@dataclass(frozen=True)
class Choice:
    backend: Backend
    devices: list[Device]
    """The allowed devices, of which the first is prepared for the job."""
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


def choose(request: Request, shape: ModelShape | SearchShape, cpu_seconds: float) -> Choice:
    """Choose a job's backend and devices. `auto` takes the CPU if `cpu_seconds` is small."""
    choice = _choose(request, shape, cpu_seconds)
    names = ", ".join(device.name for device in choice.devices)
    reasons = "".join(f" Not {name}: {why}" for name, why in choice.passed_over.items())
    log.info("Using the %s backend, on %s.%s", choice.backend.name, names, reasons)
    return choice


def _choose(request: Request, shape: ModelShape | SearchShape, cpu_seconds: float) -> Choice:
    if request.backend == "cpu":
        return Choice(CpuBackend(), request.allowed([CPU]))
    flavours, passed_over = load_flavours(request.backend)
    found: list[Device] = []
    for backend in flavours:
        try:
            found = devices_of(backend)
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
        raise one_error(passed_over)
    request.allowed(found)
    # Attributed to this line, so that by default a program sees it once and not for each call.
    message = (
        f'Running on the CPU. {one_error(passed_over)} If you want the CPU, pass backend="cpu".'
    )
    warnings.warn(message, FallbackWarning, stacklevel=1)
    return Choice(CpuBackend(), [CPU], passed_over)
