"""Limits against what a process really takes. Each job takes more when it has no limit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from samples import blobs, write

ROOT = Path(__file__).parents[2]
MIB = 1 << 20
WHOLE_SAMPLE = {"index_type": "IVF_FLAT", "num_partitions": 8, "sample_rate": 10**5, "max_iters": 1}


def growth(folder, rows, dimension, limits, **options):
    """Without the limits, and with them."""
    vectors = np.resize(blobs(20_011, dimension), (rows, dimension))
    uris = write(folder / "large", vectors), write(folder / "small", vectors[:1000])
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    found = []
    for given in (options, options | limits):
        command = [
            sys.executable,
            ROOT / "tests/support/measured_build.py",
            *uris,
            json.dumps(given),
        ]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths})
        found.append(json.loads(output.splitlines()[-1]))
        assert found[-1]["rows"] == rows
    return found


@pytest.mark.slow
def test_the_host_stays_within_its_limit(tmp_path, backend):
    """Both the sample and the codes are twice the limit."""
    free, limited = growth(
        tmp_path, 260_000, 256, {"host_memory_limit": "128MiB"}, backend=backend, **WHOLE_SAMPLE
    )
    assert limited["host"] <= 128 * MIB < free["host"] / 1.5


def test_the_host_stays_within_its_limit_while_it_holds_codes(tmp_path, gpu_backend):
    """Half of them fit, once the shards have shrunk."""
    free, limited = growth(
        tmp_path, 260_000, 256, {"host_memory_limit": "256MiB"}, backend=gpu_backend, **WHOLE_SAMPLE
    )
    assert 128 * MIB < limited["host"] <= 256 * MIB < free["host"]


@pytest.mark.alone_on_the_gpu
@pytest.mark.parametrize("index_type", ["IVF_PQ", "IVF_RQ"])
def test_the_gpu_stays_within_its_limit_hidden_workspaces_and_all(
    tmp_path, gpu_backend, index_type
):
    free, limited = growth(
        tmp_path, 250_000, 1024, {"memory_limit": "768MiB"}, index_type=index_type,
        num_partitions=1024, max_iters=3, backend=gpu_backend,
    )  # fmt: skip
    assert 0 < limited["gpu"] <= 768 * MIB < free["gpu"]
