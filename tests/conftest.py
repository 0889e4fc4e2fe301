import os
import signal
from importlib import metadata

import pytest

from lance_cuvs.backends.selector import ENTRY_POINTS, flavour
from lance_cuvs.errors import BackendUnavailableError
from samples import INDEX_TYPES

pytest_plugins = ["s3_server"]

FLAVOURS = sorted(entry.name for entry in metadata.entry_points(group=ENTRY_POINTS))
REQUIRE_GPU = os.environ.get("LANCE_CUVS_REQUIRE_GPU") == "1"

# Lance assigns approximately among many centroids, which would make it useless as an oracle.
os.environ["LANCE_USE_HNSW_SPEEDUP_INDEXING"] = "disabled"
for setting in ("LANCE_CUVS_BACKEND", "LANCE_CUVS_DEVICES"):
    os.environ.pop(setting, None)
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


# The rest would only repeat the same work on the same backend.
EACH_ENVIRONMENT = {
    "test_cli_index.py",
    "test_cli_interface.py",
    "test_finalizing.py",
    "test_handoff.py",
    "test_memory.py",
    "test_model.py",
    "test_parity.py",
    "test_ray_absent.py",
    "test_segment_files.py",
    "test_selector.py",
    "test_training.py",
    "test_type_codes.py",
}


def pytest_itemcollected(item):
    if item.path.name in EACH_ENVIRONMENT or "workspace" in item.fixturenames:
        item.add_marker(pytest.mark.each_environment)


def on_gpu(names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


def with_gpu(name):
    if name != "cpu":
        try:
            flavour(name).devices()
        except BackendUnavailableError as error:
            (pytest.fail if REQUIRE_GPU else pytest.skip)(f"{name} needs a GPU: {error}")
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


@pytest.fixture(params=INDEX_TYPES)
def index_type(request):
    return request.param


@pytest.fixture
def workspace():
    """Memory on the first GPU, whichever flavour is installed."""
    name = with_gpu((FLAVOURS or ["jit"])[0])
    from lance_cuvs.cuda.workspace import open_workspace

    with open_workspace(flavour(name).devices()[0]) as opened:
        yield opened
