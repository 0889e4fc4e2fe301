"""CUDA 12.9's NVVM beside an older nvJitLink, as another package's pins can leave them."""

import json
import sys

import pytest
from fresh_environments import CHECKOUT, run, without_system_toolkit

OLDEST = CHECKOUT / ".pixi/envs/oldest/bin/python"


@pytest.fixture
def command(tmp_path, version):
    """Runs `lance-cuvs`, whatever its exit status, with that linker loaded first."""
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--target",
        tmp_path,
        f"nvidia-nvjitlink-cu12=={version}",
    )
    (linker,) = tmp_path.rglob("libnvJitLink.so.12")
    settings = ["env", f"LD_PRELOAD={linker}", f"LANCE_CUVS_CACHE_DIR={tmp_path}"]
    program = "import sys; from lance_cuvs.cli import main; main(sys.argv[1:])"
    prefix = [*without_system_toolkit(), *settings, OLDEST, "-c", program]
    return lambda *words: json.loads(run(*prefix, *words, "--json"))


@pytest.mark.parametrize("version", ["12.1.105"])
def test_one_that_cannot_say_its_version_is_passed_over_with_the_reason(command):
    info = command("info")
    assert info["auto"]["backend"] == "cpu"
    assert "libnvJitLink.so.12 does not give its version" in info["flavours"]["jit"]["status"]


@pytest.mark.parametrize("version", ["12.8.93"])
def test_one_that_refuses_the_ptx_is_named_with_the_other_package(command):
    message = command("cache", "warm", "--arch=sm_80", "--index-type=IVF_FLAT")["error"]["message"]
    assert "newer than nvJitLink 12.8" in message and "nvidia-cuda-nvcc-cu12" in message
