"""Other systems, as Linux without what they lack. That does not show that the rest works there."""

import json
import subprocess
import sys

import numpy as np
import pytest

from samples import blobs, write

AS_WINDOWS = """
import os, sys, types, typer
sys.modules["fcntl"] = None
del os.register_at_fork
from lance_cuvs.cli import main
from lance_cuvs.runtime import platforms
platforms.sys = types.SimpleNamespace(platform="win32")  # the standard library would believe it too
sys.exit(main(sys.argv[1:]))
"""
AS_MACOS = """
import ctypes, mmap, os, sys, tempfile
import lance, llvmlite.binding, numpy as np, lance_cuvs
from lance_cuvs.lance_io.storage import array_in_file
sys.platform, library = "darwin", ctypes.CDLL
del mmap.MADV_HUGEPAGE, os.posix_fallocate, os.sched_getaffinity
ctypes.CDLL = lambda name, *rest, **named: name and library(name, *rest, **named)
array_in_file("rows", (9, 9), np.dtype("f4"), "")[-1] = 1
result = lance_cuvs.maintain_index(
    sys.argv[1], index_type="IVF_FLAT", num_partitions=4, sample_rate=16, host_memory_limit="96MiB",
    backend="cpu", commit=lance.LanceDataset.commit_existing_index_segments,
)
print(result.indexed_rows, *result.report.notes)
"""


def run(program, *words):
    return subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)


@pytest.mark.parametrize("line", ["info", "index d.lance", "status d --all"])
def test_windows_gets_one_clear_error(line):
    ran = run(AS_WINDOWS, *line.split(), "--json")
    assert json.loads(ran.stdout)["error"]["type"] == "BackendUnavailableError"
    (said,) = ran.stderr.splitlines()
    assert ran.returncode == 1 and "does not run on Windows" in said and "WSL 2" in said


def test_the_cpu_backend_needs_nothing_that_macos_lacks(tmp_path):
    ran = run(AS_MACOS, write(tmp_path / "d", np.resize(blobs(5000, 128), (200_000, 128))))
    assert ran.stdout.startswith("200000") and "temporary folder" in ran.stdout, ran.stderr
