"""The installed flavours, and the GPUs that each can use."""

from __future__ import annotations

import functools
from importlib import metadata

from lance_cuvs.backends.contract import Backend
from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.errors import (
    BackendUnavailableError,
    DeviceError,
)

ENTRY_POINTS = "lance_cuvs.backends"
PACKAGES = {"jit": "lance-cuvs-jit", "prebuilt": "lance-cuvs-full"}


def flavour(name: str) -> Backend:
    """Load an installed flavour by name, whether or not it has a GPU."""
    loaded, broken = load_flavours(name)
    if not loaded:
        raise one_error(broken)
    return loaded[0]


def survey() -> dict[str, list[Device] | BackendUnavailableError]:
    """Map each installed flavour, in `auto`'s order, to its devices or to why it has none."""
    flavours, broken = load_flavours("gpu")
    outcomes: dict[str, list[Device] | BackendUnavailableError] = {}
    for backend in flavours:
        try:
            outcomes[backend.name] = devices_of(backend)
        except BackendUnavailableError as error:
            outcomes[backend.name] = error
    return outcomes | broken


@functools.cache
def entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINTS)}


def load_flavours(wanted: str) -> tuple[list[Backend], dict[str, BackendUnavailableError]]:
    """Return the wanted flavours that load, by preference, and an error for each other."""
    names = [name for name in sorted(entry_points()) if wanted in ("auto", "gpu", name)]
    if not names:
        package = PACKAGES.get(wanted, " or ".join(PACKAGES.values()))
        which = f"The {wanted} flavour is not" if wanted in PACKAGES else "No GPU flavour is"
        remedy = f"install {package}, as docs/install.md in the repository shows"
        error = BackendUnavailableError("no_flavour", f"{which} installed; {remedy}.")
        return [], {wanted if wanted in PACKAGES else "gpu": error}
    loaded, broken = [], {}
    for name in names:
        if mismatch := _version_mismatch(entry_points()[name]):
            broken[name] = mismatch
            continue
        try:
            loaded.append(entry_points()[name].load()())
        except Exception as error:
            broken[name] = import_failure(name, error)
    return sorted(loaded, key=lambda backend: backend.preference), broken


@functools.cache
def _core_version() -> str:
    return metadata.version("lance-cuvs-core")


def _version_mismatch(entry: metadata.EntryPoint) -> BackendUnavailableError | None:
    """Return an error if a flavour's version differs from the core's.

    A flavour uses the core's private modules, and pip upgrades the core without it.
    """
    package = entry.dist if entry.name in PACKAGES else None
    if package is None or package.version == _core_version():
        return None
    return BackendUnavailableError(
        "unsupported_version",
        f"{package.name} {package.version} does not work with lance-cuvs-core {_core_version()}; "
        "install the same version of both.",
    )


def devices_of(backend: Backend) -> list[Device]:
    """Return a flavour's devices. This loads its CUDA libraries, which can fail in any way."""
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


def one_error(failures: dict[str, BackendUnavailableError]) -> BackendUnavailableError:
    messages = dict.fromkeys(str(error) for error in failures.values())
    return BackendUnavailableError(next(iter(failures.values())).reason, " ".join(messages))
