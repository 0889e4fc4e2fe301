"""Machine code for every architecture, with no GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lance_cuvs_jit")

SHARED_KIB = {"75": 64, "80": 163, "86": 99, "89": 99, "90": 227, "100": 227, "120": 99}


@pytest.mark.slow
def test_the_kernels_compile_to_machine_code_for_every_architecture():
    program = Path(__file__).with_name("compile_everywhere.py")
    found = json.loads(subprocess.check_output([sys.executable, program]))
    assert found.keys() == SHARED_KIB.keys()
    for name, each in found.items():
        assert each["architectures"] == [int(name)] and "nearest" in each["kernels"]
        assert each["shared_bytes"] <= SHARED_KIB[name] << 10
