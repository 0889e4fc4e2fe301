"""Joining a Ray cluster for `--executor ray`."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from lance_cuvs.cli.options import Executor, Running
from lance_cuvs.runtime.errors import BackendUnavailableError


@contextmanager
def connected(executor: Executor | None, address: str | None, running: Running) -> Iterator[None]:
    if executor is not Executor.RAY:
        if address is not None:
            raise typer.BadParameter("it needs --executor ray", param_hint="--ray-address")
        yield
        return
    if running.devices:
        raise typer.BadParameter("Ray chooses the GPUs; leave it out", param_hint="--devices")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        import ray

        # Without an address, Ray would start a cluster of its own on this machine.
        connection = ray.init(address or "auto", logging_level=logging.ERROR, log_to_driver=False)
    except ImportError as error:
        raise BackendUnavailableError(
            "no_ray",
            f"--executor ray needs Ray ({error}); run `pip install ray`, or install "
            "lance-cuvs-core with its extra, lance-cuvs-core[ray].",
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        raise BackendUnavailableError(
            "no_ray",
            f"Could not connect to Ray ({str(error).rstrip('.')}); start a cluster with `ray "
            "start --head`, or name one with --ray-address.",
        ) from error
    if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's own would exit without a result
        signal.signal(signal.SIGTERM, on_sigterm)
    with connection:
        yield
