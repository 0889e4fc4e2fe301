"""Checked driver calls, and finding the GPUs."""

from __future__ import annotations

import copy
import functools
import os
import threading
import uuid
from concurrent.futures import Future
from typing import Any

from cuda.bindings import driver

from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.errors import BackendUnavailableError, DeviceError

DISCOVERY_SECONDS = 30.0
_SUCCESS = driver.CUresult.CUDA_SUCCESS
_FREE_SOME = "Free some GPU memory, or lower memory_limit."


def checked(outcome: tuple[Any, ...], doing: str, *, if_no_memory: str = _FREE_SOME) -> Any:
    """Return a driver call's results, or raise `DeviceError` if it failed."""
    if outcome[0] != _SUCCESS:
        is_full = outcome[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        remedy = f" {if_no_memory}" if is_full else ""
        raise DeviceError(f"CUDA failed while {doing}: {outcome[0].name}.{remedy}")
    return outcome[1] if len(outcome) == 2 else outcome[1:]


def gpus(cuda_major: int, oldest: tuple[int, int]) -> list[Device]:
    """Return the visible GPUs of the `oldest` compute capability or later.

    Raises if there is none, or if the driver is too old for that major version of CUDA.
    """
    process_id, answer = _discovery()
    if process_id != os.getpid() and (not answer.done() or answer.exception() is None):
        raise _forked()
    try:
        failure = answer.exception(DISCOVERY_SECONDS)
    except TimeoutError:
        raise BackendUnavailableError(
            "discovery_timed_out",
            f"The NVIDIA driver did not answer in {DISCOVERY_SECONDS:.0f} s; check nvidia-smi.",
        ) from None
    if failure is not None:
        # The remembered error's traceback would keep every caller's frames, and so their rows.
        raise copy.copy(failure) from failure.__cause__
    version, found = answer.result()
    require_driver(version, cuda_major)
    usable = [device for device in found if (device.compute_capability or oldest) >= oldest]
    if not usable:
        raise BackendUnavailableError(
            "no_device",
            f"{found[0].name} is older than compute capability {oldest[0]}.{oldest[1]}, which the "
            "kernels need; use a newer GPU.",
        )
    return usable


def require_driver(version: int, cuda_major: int) -> None:
    """Raise if the driver's `version` (12040 for CUDA 12.4) is older than `cuda_major`."""
    if version // 1000 < cuda_major:
        raise BackendUnavailableError(
            "driver_too_old",
            f"The NVIDIA driver supports CUDA {_dotted(version)}, but the installed libraries are "
            f"for CUDA {cuda_major}; upgrade the driver, or install the CUDA 12 libraries "
            "(conda: cuda-version=12; pip: the cu12 extra).",
        )


@functools.cache
def _discovery() -> tuple[int, Future[tuple[int, list[Device]]]]:
    """Start to look for GPUs, once; return the asking process's id and the future answer.

    It runs on a daemon thread: a wedged driver blocks forever, and must not hold up exit.
    """
    answer: Future[tuple[int, list[Device]]] = Future()

    def ask() -> None:
        try:
            answer.set_result(_ask_driver())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="lance-cuvs-discovery", daemon=True).start()
    return os.getpid(), answer


def _forked() -> BackendUnavailableError:
    return BackendUnavailableError(
        "device_failed",
        "This process was forked from one that had started CUDA, and so cannot use a GPU; start "
        'it with multiprocessing.get_context("spawn").',
    )


def _ask_driver() -> tuple[int, list[Device]]:
    try:
        (status,) = driver.cuInit(0)
    except (OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            "no_driver",
            "No NVIDIA driver was found (libcuda.so.1 does not load); install one, or give the "
            "container access to the GPU.",
        ) from error
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # another library had started it
        raise _forked()
    if status not in (_SUCCESS, driver.CUresult.CUDA_ERROR_NO_DEVICE):
        raise BackendUnavailableError(
            "no_driver", f"The NVIDIA driver does not start ({status.name}); check nvidia-smi."
        )
    count = checked(driver.cuDeviceGetCount(), "counting GPUs") if status == _SUCCESS else 0
    if not count:
        raise BackendUnavailableError(
            "no_device", "The NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    version = checked(driver.cuDriverGetVersion(), "reading the driver's version")
    return version, [_described(index, version) for index in range(count)]


def _described(index: int, version: int) -> Device:
    doing = f"describing GPU {index}"
    handle = checked(driver.cuDeviceGet(index), doing)
    attributes = driver.CUdevice_attribute
    major, minor, is_integrated = (
        checked(driver.cuDeviceGetAttribute(attribute, handle), doing)
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            attributes.CU_DEVICE_ATTRIBUTE_INTEGRATED,
        )
    )
    # In CUDA 12, the plain function gives every MIG instance the UUID of its whole GPU.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)
    return Device(
        id=f"GPU-{uuid.UUID(bytes=checked(get_uuid(handle), doing).bytes)}",
        index=index,
        name=checked(driver.cuDeviceGetName(256, handle), doing).partition(b"\0")[0].decode(),
        compute_capability=(major, minor),
        driver=_dotted(version),
        memory=checked(driver.cuDeviceTotalMem(handle), doing),
        unified_memory=bool(is_integrated),
    )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
