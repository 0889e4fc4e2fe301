import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

pytest.importorskip("lance_cuvs_jit")

import lance_cuvs
from lance_cuvs_jit import cache
from lance_cuvs_jit.compiler import KernelSpec

SMALL = [KernelSpec("means", "order_members")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LANCE_CUVS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_keys_cover_architecture_tools_and_source(monkeypatch):
    paths = {cache.path_of(SMALL[0], each) for each in ((8, 0), (9, 0))}
    paths.add(cache.path_of(replace(SMALL[0], threads=64), (8, 0)))
    tools = replace(cache.toolchain(), cuda=(99, 0))
    monkeypatch.setattr(cache, "toolchain", lambda: tools)
    paths.add(cache.path_of(SMALL[0], (8, 0)))
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert len(paths | {cache.path_of(SMALL[0], (8, 0))}) == 5


def test_processes_share_a_cache_and_damage_is_rebuilt(monkeypatch):
    program = (
        "import sys; from lance_cuvs_jit import cache, compiler;"
        "cache.binaries([compiler.KernelSpec('means', 'order_members')], (8, 0));"
        "assert 'numba' not in sys.modules"
    )
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(subprocess.call, [[sys.executable, "-c", program]] * 2)) == [0, 0]
    (entry,) = cache.entries()
    monkeypatch.setenv("LANCE_CUVS_CACHE_MODE", "load-only")
    whole = cache.binaries(SMALL, (8, 0))

    entry.write_bytes(entry.read_bytes()[:-100])
    with pytest.raises(lance_cuvs.BackendUnavailableError, match="cache warm") as caught:
        cache.binaries(SMALL, (8, 0))
    assert caught.value.reason == "not_in_cache"
    monkeypatch.delenv("LANCE_CUVS_CACHE_MODE")
    assert cache.binaries(SMALL, (8, 0))[0].parameters == whole[0].parameters
    monkeypatch.setenv("LANCE_CUVS_CACHE_MODE", "load-only")
    assert cache.binaries(SMALL, (8, 0))[0].cubin[:4] == b"\x7fELF"


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file, where even root cannot make a folder")
    assert cache.binaries(SMALL, (8, 0))[0].cubin[:4] == b"\x7fELF"
    with pytest.raises(lance_cuvs.StorageError, match="kernel cache"):
        lance_cuvs.warm_cache(architectures="sm_80")


def test_the_oldest_entries_go_and_other_files_stay(folder):
    folder.mkdir()
    for age, name in enumerate(["recent.kernel", "old.kernel", "notes.txt"], start=1):
        with open(folder / name, "wb") as file:
            file.truncate(cache.MAX_BYTES * 2 // 3)
        os.utime(folder / name, (0, 1e9 - age))
    cache.binaries(SMALL, (8, 0))
    assert [path.name for path in cache.entries()][1:] == ["recent.kernel"]
    lance_cuvs.clear_cache()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_warming_a_named_architecture_needs_no_gpu(folder, monkeypatch):
    monkeypatch.setattr(cache, "kernel_specs", lambda *job: SMALL)
    info = lance_cuvs.warm_cache([128, 768], architectures=["8.6", "SM_120"])
    assert (info.directory, info.kernels) == (str(folder), 2)
    assert info.architectures == ["sm_120", "sm_86"]
    for wrong in ("ampere", "sm_70"):
        with pytest.raises(lance_cuvs.InvalidArgumentError, match=wrong):
            lance_cuvs.warm_cache(architectures=wrong)


def test_a_kernel_that_does_not_compile_has_its_own_reason():
    with pytest.raises(lance_cuvs.BackendUnavailableError, match="sm_80") as caught:
        cache.binaries([KernelSpec("ptx", "to_ptx")], (8, 0))
    assert caught.value.reason == "compile_failed"
