"""`info` and `cache`: what this machine has."""

from dataclasses import asdict
from typing import Annotated, Any

import lance_cuvs
from lance_cuvs.cli.options import numbers, option, words
from lance_cuvs.cli.results import Result, facts
from lance_cuvs.cli.terminal import notice
from lance_cuvs.runtime.errors import BackendUnavailableError
from lance_cuvs.runtime.wording import format_bytes


def info() -> Result:
    """Show flavours, GPUs and versions, and what `auto` would pick."""
    machine = lance_cuvs.describe_machine()
    backend, reason = machine["auto"]["backend"], machine["auto"]["reason"]
    rows = {"auto": f"Picks {backend}. {reason}" if backend else f"Fails. {reason}"}
    rows |= {name: flavour["status"] for name, flavour in machine["flavours"].items()}
    for gpu in machine["devices"]:
        capability = ".".join(map(str, gpu["compute_capability"] or ()))
        rows[f"GPU {gpu['index']}"] = (
            f"{gpu['name']}, {format_bytes(gpu['memory'] or 0)}, capability {capability}, "
            f"CUDA {gpu['driver']} driver, {gpu['id']}"
        )
    rows["GPUs"] = "" if machine["devices"] else "None that can be used."
    rows["Versions"] = ", ".join(" ".join(each) for each in machine["versions"].items())
    return Result(machine, [*facts(rows), *(show().lines if machine["cache"] else [])])


def show() -> Result:
    """Show where the compiled kernels are, and their size."""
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
    notice("Compiling the kernels that are not in the cache...")
    widths: Any = dimensions or None
    try:
        lance_cuvs.warm_cache(
            widths, architectures=architectures or None, index_types=index_types or None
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
