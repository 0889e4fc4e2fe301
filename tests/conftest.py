import fcntl
import functools
import gc
import os
import signal
import tempfile
from collections import defaultdict
from importlib import metadata
from importlib.util import find_spec

import pytest

from lance_cuvs.backends.flavours import ENTRY_POINTS, flavour
from lance_cuvs.runtime.errors import BackendUnavailableError
from pairwise import covering
from samples import INDEX_TYPES

pytest_plugins = ["s3_server"]

FLAVOURS = sorted(entry.name for entry in metadata.entry_points(group=ENTRY_POINTS))
REQUIRE_GPU = os.environ.get("LANCE_CUVS_REQUIRE_GPU") == "1"
EVERY_CASE = os.environ.get("LANCE_CUVS_EVERY_CASE") == "1"
# Outside pytest's own folder, so that separate runs on one GPU take turns too.
GPU_LOCKS = os.path.join(tempfile.gettempdir(), f"lance-cuvs-tests-{os.getuid()}-gpu")

# Lance assigns approximately among many centroids, which would make it useless as an oracle.
os.environ["LANCE_USE_HNSW_SPEEDUP_INDEXING"] = "disabled"
for setting in ("LANCE_CUVS_BACKEND", "LANCE_CUVS_DEVICES"):
    os.environ.pop(setting, None)
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if item.path.parent.name == "cluster":
        item.add_marker(pytest.mark.slow)
    # One worker starts the server, and waits for it while the others use the cores.
    if "s3" in item.fixturenames:
        item.add_marker(pytest.mark.xdist_group("s3"))


def pytest_collection_modifyitems(config, items):
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("pairwise") and not item.get_closest_marker("gpu"):
            grids[item.function].append(item)
    surplus = set()
    for grid in [] if EVERY_CASE else grids.values():
        chosen = covering([item.callspec.params for item in grid])
        surplus.update(item for at, item in enumerate(grid) if at not in chosen)
    config.hook.pytest_deselected(items=list(surplus))
    items[:] = [item for item in items if item not in surplus]
    gc.freeze()  # or every full collection walks all that was imported


@pytest.fixture(autouse=True)
def _turn_on_the_gpu(request):
    """GPU tests run side by side, but one that measures the GPU's memory has it to itself."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    is_alone = request.node.get_closest_marker("alone_on_the_gpu")
    with open(f"{GPU_LOCKS}.lock", "w") as gpu:
        with open(f"{GPU_LOCKS}-queue.lock", "w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(gpu, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        yield


@pytest.fixture(autouse=True)
def _give_every_ray_worker_shards(request):
    """On a busy machine, a small build would end before its second worker had started."""
    if request.path.parent.name == "cluster" and find_spec("ray"):
        patch = request.getfixturevalue("monkeypatch")
        patch.setattr("lance_cuvs.build.ray.executor._GATHER_SECONDS", 60)


def on_gpu(names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


@functools.cache
def why_no_gpu(name):
    try:
        flavour(name).devices()
    except BackendUnavailableError as error:
        return f"{name} needs a GPU: {error}"
    return None


def with_gpu(name):
    if name != "cpu" and (why := why_no_gpu(name)):
        (pytest.fail if REQUIRE_GPU else pytest.skip)(why)
    return name


@pytest.fixture(params=on_gpu(FLAVOURS or ["jit"]))
def gpu_backend(request):
    """The name of each installed flavour."""
    return with_gpu(request.param)


@pytest.fixture(params=["cpu", *on_gpu(FLAVOURS or ["jit"])])
def backend(request):
    return with_gpu(request.param)


@pytest.fixture(params=["cpu", *on_gpu(FLAVOURS)])
def other_backend(request):
    return with_gpu(request.param)


@pytest.fixture(params=["cpu", *on_gpu({"jit"}.intersection(FLAVOURS))])
def exact_backend(request):
    """The backends that settle ties in float64, and train by our own seeded loop."""
    return with_gpu(request.param)


@pytest.fixture
def pretend_cores(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)))
        monkeypatch.setattr("lance_cuvs.runtime.device._cpu_quota", lambda: count)

    return pretend


@pytest.fixture
def small_batches(monkeypatch):
    """An exact search reads the fewest rows at a time, as if the table were large."""
    monkeypatch.setattr("lance_cuvs.search.plan._BATCH_BYTES", 1)


@pytest.fixture(params=INDEX_TYPES)
def index_type(request):
    return request.param


@pytest.fixture
def workspace():
    """Memory on the first GPU, whichever flavour is installed."""
    name = with_gpu((FLAVOURS or ["jit"])[0])
    from lance_cuvs.backends.cuda.workspace import open_workspace

    with open_workspace(flavour(name).devices()[0]) as opened:
        yield opened
