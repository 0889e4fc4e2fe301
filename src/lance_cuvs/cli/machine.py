"""`info` and `cache`: what this machine has."""

import platform
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import lance_cuvs
from lance_cuvs.cli.options import numbers, option, words
from lance_cuvs.cli.terminal import Result, facts, notice
from lance_cuvs.runtime.errors import BackendUnavailableError, InvalidArgumentError

_DISTRIBUTIONS = (
    "lance-cuvs-core",
    "lance-cuvs-jit",
    "lance-cuvs-full",
    "pylance",
    "pyarrow",
    "numpy",
    "numba-cuda",
    "cuvs",
    "cuvs-cu13",
    "cuvs-cu12",
    "ray",
)


def info() -> Result:
    """Show flavours, GPUs and versions, and what `auto` would pick."""
    from lance_cuvs.backends.flavours import PACKAGES, survey
    from lance_cuvs.runtime.wording import format_bytes

    outcomes, devices, versions = survey(), lance_cuvs.devices(), _versions()
    flavours = {name: f"Not installed; install {package}." for name, package in PACKAGES.items()}
    for name, outcome in outcomes.items():
        if name != "gpu":  # which stands for no flavour at all
            flavours[name] = "Ready." if isinstance(outcome, list) else str(outcome)
    backend, reason = _auto(outcomes)
    rows = {"auto": f"Picks {backend}. {reason}" if backend else f"Fails. {reason}", **flavours}
    for device in devices:
        capability = ".".join(map(str, device.compute_capability or ()))
        rows[f"GPU {device.index}"] = (
            f"{device.name}, {format_bytes(device.memory or 0)}, capability {capability}, "
            f"CUDA {device.driver} driver, {device.id}"
        )
    rows["GPUs"] = "" if devices else "None that can be used."
    rows["Versions"] = ", ".join(f"{name} {version}" for name, version in versions.items())
    cache = Result({}, [])
    with suppress(BackendUnavailableError):
        cache = show()
    document = {
        "auto": {"backend": backend, "reason": reason},
        "flavours": {
            name: {"usable": isinstance(outcomes.get(name), list), "status": status}
            for name, status in flavours.items()
        },
        "devices": [asdict(device) for device in devices],
        "versions": versions,
        "cache": cache.document or None,
    }
    return Result(document, [*facts(rows), *cache.lines])


def show() -> Result:
    """Show where the compiled kernels are, and their size."""
    from lance_cuvs.runtime.wording import format_bytes

    cache = lance_cuvs.cache_info()
    targets = f" for {', '.join(cache.architectures)}" if cache.architectures else ""
    size = f"{format_bytes(cache.bytes)} of {format_bytes(cache.max_bytes)}"
    kernels = f"{cache.kernels:,}{targets}, in {size}"
    return Result(asdict(cache), facts({"Cache": cache.directory, "Kernels": kernels}))


def warm(
    dimensions: Annotated[
        list[str] | None,
        option("LIST", "Vector widths. [default: all]", "--dimension", callback=numbers),
    ] = None,
    architectures: Annotated[
        list[str] | None,
        option(
            "LIST",
            "Such as sm_90; needs no GPU. [default: this machine's]",
            "--arch",
            callback=words,
        ),
    ] = None,
    index_types: Annotated[
        list[str] | None,
        option("LIST", "Such as IVF_RQ. [default: all]", "--index-type", callback=words),
    ] = None,
) -> Result:
    """Compile the kernels ahead of a job."""
    from lance_cuvs.build.planning import given

    notice("Compiling the kernels that are not in the cache...")
    widths: Any = dimensions or None
    try:
        lance_cuvs.warm_cache(
            widths, **given(architectures=architectures or None, index_types=index_types or None)
        )
    except BackendUnavailableError as error:
        if architectures or error.reason in ("no_flavour", "import_failed"):
            raise
        message = f"{error} To compile without a GPU, pass --arch, such as --arch sm_90."
        raise BackendUnavailableError(error.reason, message) from error
    return show()


def clear() -> Result:
    """Delete the compiled kernels."""
    lance_cuvs.clear_cache()
    return show()


def _auto(outcomes: dict[str, Any]) -> tuple[str | None, str]:
    """The backend that a large job would get, or None if it would fail; and why."""
    from lance_cuvs.backends.request import Request

    try:
        request = Request.parse("auto")
        setting = "" if request.backend == "auto" else f"LANCE_CUVS_BACKEND is {request.backend}"
        if request.backend == "cpu":
            return "cpu", f"{setting}."
        for name, found in outcomes.items():
            if isinstance(found, list) and request.backend in ("auto", "gpu", name):
                indices = ", ".join(str(device.index) for device in request.allowed(found))
                why = setting or "It is the fastest that works here; small jobs stay on the CPU"
                return name, f"{why}. It may use GPU {indices}."
        request.allowed([])
    except InvalidArgumentError as error:
        return None, str(error)
    if setting:
        return None, f"{setting}, which cannot run here; unset it, or see below."
    return "cpu", "No flavour can use a GPU here, for the reasons below."


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
