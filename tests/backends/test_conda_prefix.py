"""Which conda environment the CUDA libraries are taken from."""

import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from lance_cuvs.backends.cuda.conda import use_own_environment

CUDA_RECORD = "conda-meta/cuda-version-13.2-0.json"


def install(prefix, record):
    (prefix / record).parent.mkdir(exist_ok=True)
    (prefix / record).touch()


@pytest.mark.parametrize("active", [{}, {"CONDA_PREFIX": "/base"}], ids=["none", "another"])
@pytest.mark.parametrize("record", ["pyvenv.cfg", "conda-meta/python-3.12.0-0.json", CUDA_RECORD])
def test_only_an_environment_with_condas_cuda_is_named(record, active, tmp_path, monkeypatch):
    install(tmp_path, record)
    environment = dict(active)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "prefix", str(tmp_path))
        patch.setattr(os, "environ", environment)
        use_own_environment()
    assert environment == ({"CONDA_PREFIX": str(tmp_path)} if record == CUDA_RECORD else active)


@pytest.mark.each_environment
def test_a_flavour_names_it_and_the_core_does_not(tmp_path):
    flavours = list(entry_points(group="lance_cuvs.backends"))
    if not flavours:
        pytest.skip("no flavour is installed")
    install(tmp_path, CUDA_RECORD)
    program = f"""
import os, sys, sysconfig
sysconfig.get_paths()  # reads the real prefix
sys.prefix = {str(tmp_path)!r}
from lance_cuvs import *
assert os.environ["CONDA_PREFIX"] == "/base"
import {flavours[0].module}
assert os.environ["CONDA_PREFIX"] == sys.prefix
"""
    environment = {**os.environ, "CONDA_PREFIX": "/base"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
