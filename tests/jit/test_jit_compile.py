"""Machine code for every architecture, with no GPU."""

import json
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

ARCHITECTURES = pytest.importorskip("lance_cuvs_jit.compiler").ARCHITECTURES

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.fixture(scope="module")
def compiler():
    """The compiling process. All cases share it, so that numba lowers each kernel only once."""
    command = [sys.executable, Path(__file__).with_name("compile_everywhere.py")]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        yield process
        process.kill()


def test_every_architecture_has_a_case():
    assert [divmod(each, 10) for each in SHARED_KIB] == list(ARCHITECTURES)


# One test of all architectures would outlast the timeout on a busy machine.
@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_the_kernels_compile_to_machine_code(compiler, architecture):
    print(architecture, file=compiler.stdin, flush=True)
    answer = compiler.stdout.readline()
    assert answer, "The compiling process ended; the captured stderr says why."
    found = json.loads(answer)
    assert found["architectures"] == [architecture] and "nearest" in found["kernels"]
    assert found["shared_bytes"] <= SHARED_KIB[architecture] << 10
