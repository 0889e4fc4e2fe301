"""The backend contract on libcuvs. cuVS and CuPy take seconds to import, so they load on use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module

from cuda import pathfinder

from lance_cuvs.backends.contract import (
    DeviceTrainer,
    KernelCache,
    LoadedModel,
    LoadedQueries,
    Queries,
    SearchShape,
)
from lance_cuvs.backends.cuda.bit_encoder import BitModel
from lance_cuvs.backends.cuda.driver import gpus
from lance_cuvs.backends.cuda.graph_sizes import linking_memory
from lance_cuvs.backends.cuda.graph_steps import DeviceSteps
from lance_cuvs.backends.cuda.searcher import DeviceQueries, searching_memory
from lance_cuvs.backends.cuda.workspace import open_workspace, using
from lance_cuvs.backends.flavours import import_failure
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.errors import BackendUnavailableError
from lance_cuvs_full.memory import encoding_memory, training_memory
from lance_cuvs_full.versions import installed


class PrebuiltBackend:
    name = "prebuilt"
    preference = 20
    group_size = 1024  # only for a streamed sample: cuVS has two levels of its own
    kernel_cache: KernelCache | None = None
    caveats: tuple[str, ...] = (
        "cuVS has no seed, so training may not repeat exactly.",
        "cuVS settles near ties in its own precision, float32 or TF32, and not in float64.",
    )
    training_memory = staticmethod(training_memory)
    encoding_memory = staticmethod(encoding_memory)
    linking_memory = staticmethod(linking_memory)
    searching_memory = staticmethod(searching_memory)

    def devices(self) -> list[Device]:
        cuvs = installed()
        try:
            for module in ("native", "encoder", "trainer"):  # cuVS before CuPy
                import_module(f"lance_cuvs_full.{module}")
        except Exception as error:
            raise import_failure(self.name, error) from error
        try:
            pathfinder.load_nvidia_dynamic_lib("nvrtc")
        except (OSError, RuntimeError) as error:
            raise BackendUnavailableError(
                "no_compiler",
                "The CUDA library libnvrtc, which CuPy needs, does not load; install cuda-nvrtc "
                "(with pip, 'cuda-toolkit[nvrtc]').",
            ) from error
        return gpus(cuvs.cuda_major, cuvs.oldest_gpu)

    def prepare(self, shape: ModelShape | SearchShape, device: Device) -> None:
        from lance_cuvs_full.graph_kernels import KERNELS, OLDEST_GPU
        from lance_cuvs_full.kernels import MODULE

        modules = [KERNELS.module]
        if isinstance(shape, ModelShape):
            _require_supported(shape)
            modules = [MODULE, KERNELS.module] if shape.graph or shape.metric.on_bits else [MODULE]
        if KERNELS.module in modules and (device.compute_capability or OLDEST_GPU) < OLDEST_GPU:
            raise BackendUnavailableError(
                "unsupported_shape",
                f"{device.name} is older than compute capability 7.5 (Turing), which graphs, "
                'hamming and exact search need; use a newer GPU, or backend="cpu".',
            )
        with using(device):
            try:
                for module in modules:
                    module.compile()
            except Exception as error:
                raise BackendUnavailableError(
                    "compile_failed",
                    f"CuPy cannot compile for {device.name} ({error}); check its installation.",
                ) from error

    @contextmanager
    def trainer(self, shape: ModelShape, capacity: int, device: Device) -> Iterator[DeviceTrainer]:
        from lance_cuvs_full.trainer import CuvsTrainer

        with open_workspace(device) as workspace:
            yield CuvsTrainer(workspace, shape, capacity, device)

    @contextmanager
    def load(self, model: Model, device: Device) -> Iterator[LoadedModel]:
        from lance_cuvs_full.encoder import open_model
        from lance_cuvs_full.graph_kernels import launch

        if model.metric.on_bits:
            with open_workspace(device) as workspace:
                yield BitModel(workspace, launch, model, device)
        else:
            with open_model(model, device) as loaded:
                yield loaded

    @contextmanager
    def load_queries(self, queries: Queries, device: Device) -> Iterator[LoadedQueries]:
        from lance_cuvs_full.graph_kernels import launch

        with open_workspace(device) as workspace:
            yield DeviceQueries(workspace, launch, queries, device)

    @contextmanager
    def graph_steps(self, rows: int, device: Device, most_bytes: int) -> Iterator[DeviceSteps]:
        from lance_cuvs_full.graph_kernels import launch

        with open_workspace(device) as workspace:
            yield DeviceSteps(workspace, partial(launch, workspace), rows, most_bytes)


def _require_supported(shape: ModelShape) -> None:
    installed().require_shape(shape)
    if shape.quantizer.codes == "search":
        raise BackendUnavailableError(
            "unsupported_shape",
            'cuVS finds only the nearest codewords; for codes="search" use lance-cuvs-jit, or '
            'backend="cpu".',
        )
