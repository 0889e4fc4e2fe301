import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("lance_cuvs_jit")

import lance_cuvs
from lance_cuvs_jit import cache, compiler, sources
from lance_cuvs_jit.compiler import Binary, KernelSpec

SMALL = [KernelSpec("means", "order_members")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LANCE_CUVS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_keys_cover_the_architecture_the_kernel_the_tools_and_the_sources(monkeypatch):
    paths = {cache.path_of(SMALL[0], each) for each in ((8, 0), (9, 0))}
    paths.add(cache.path_of(replace(SMALL[0], threads=64), (8, 0)))
    tools = cache.toolchain()
    assert tools.packages == tuple(map(version, ["numba-cuda", "numba", "llvmlite"]))
    for change in ({"cuda": (99, 0)}, {"packages": ("0",) * 3}, {"nvvm_bytes": 1}):
        monkeypatch.setattr(cache, "toolchain", partial(replace, tools, **change))
        paths.add(cache.path_of(SMALL[0], (8, 0)))
    monkeypatch.setattr(sources, "IMPORTED", "edited")
    assert len(paths | {cache.path_of(SMALL[0], (8, 0))}) == 7


def test_every_file_that_a_kernel_imports_is_among_the_sources(tmp_path):
    imported = [
        *(Path(sources.__file__).parent / "kernels").glob("*.py"),
        Path(compiler.__file__),
    ]
    for path in imported:  # which grows
        for name in re.findall(r"^from (lance_cuvs[\w.]*) import", path.read_text(), re.M):
            if (module := Path(find_spec(name).origin)) not in imported:
                imported.append(module)
    assert len(imported) > 20

    copies = {each: Path(shutil.copytree(each, tmp_path / each.name)) for each in sources.PACKAGES}
    digests = {sources.digest_of(tuple(copies.values()))}
    assert digests == {sources.IMPORTED}
    for path in imported:
        (package,) = (each for each in copies if path.is_relative_to(each))
        (copies[package] / path.relative_to(package)).write_text("edited")
        digests.add(sources.digest_of(tuple(copies.values())))
    assert len(digests) == len(imported) + 1


def test_kernels_from_sources_that_changed_meanwhile_are_neither_used_nor_kept(monkeypatch):
    # This process may have loaded another linker than a child finds, which does no harm.
    monkeypatch.setattr(compiler, "toolchain", partial(replace, cache.toolchain(), cuda=(12, 6)))
    assert compiler.compile_all(SMALL, (8, 0))
    monkeypatch.setattr(sources, "IMPORTED", "before an upgrade")
    with pytest.raises(lance_cuvs.BackendUnavailableError, match="start a new process"):
        cache.binaries(SMALL, (8, 0))
    assert not cache.entries()


@pytest.fixture
def compiled(monkeypatch):
    """The specs that reach the compiler, for tests of the cache alone. Each child takes seconds."""
    specs = []

    def compile_all(wanted, capability):
        specs.extend(wanted)
        return {spec: Binary({"count": "integer"}, bytes(1000)) for spec in wanted}

    monkeypatch.setattr(cache, "compile_all", compile_all)
    return specs


def test_processes_share_a_cache_and_import_no_file_of_the_users(tmp_path, monkeypatch):
    program = (
        "import sys, pathlib; from lance_cuvs_jit import cache, compiler;"
        "[pathlib.Path(name).write_text('1 / 0') for name in ('numbers.py', 'numba.py')];"
        "cache.binaries([compiler.KernelSpec('means', 'order_members')], (8, 0));"
        "assert 'numba' not in sys.modules"
    )
    folders = [tmp_path / "as a script", tmp_path / "with -c"]
    for each in folders:
        each.mkdir()
    (folders[0] / "job.py").write_text(program)
    children = [
        subprocess.Popen([sys.executable, folders[0] / "job.py"], cwd=folders[0]),
        subprocess.Popen([sys.executable, "-c", program], cwd=folders[1]),
    ]
    assert [child.wait() for child in children] == [0, 0]
    assert len(cache.entries()) == 1
    monkeypatch.setenv("LANCE_CUVS_CACHE_MODE", "load-only")
    assert cache.binaries(SMALL, (8, 0))[SMALL[0]].cubin[:4] == b"\x7fELF"


def test_damage_is_rebuilt_unless_compiling_is_forbidden(monkeypatch, compiled):
    whole = cache.binaries(SMALL, (8, 0))
    (entry,) = cache.entries()
    entry.write_bytes(entry.read_bytes()[:-100])
    monkeypatch.setenv("LANCE_CUVS_CACHE_MODE", "load-only")
    with pytest.raises(lance_cuvs.BackendUnavailableError, match="cache warm") as caught:
        cache.binaries(SMALL, (8, 0))
    assert caught.value.reason == "not_in_cache"
    monkeypatch.delenv("LANCE_CUVS_CACHE_MODE")
    assert cache.binaries(SMALL, (8, 0)) == cache.binaries(SMALL, (8, 0)) == whole
    assert compiled == 2 * SMALL


def test_a_cache_that_cannot_be_written_costs_only_time(folder, compiled):
    folder.write_text("a file, where even root cannot make a folder")
    assert len(cache.binaries(SMALL, (8, 0))) == len(compiled) == 1
    with pytest.raises(lance_cuvs.StorageError, match="kernel cache"):
        lance_cuvs.warm_cache(architectures="sm_80")


def test_the_oldest_entries_go_and_other_files_stay(folder, compiled):
    folder.mkdir()
    for age, name in enumerate(["recent.kernel", "old.kernel", "notes.txt"], start=1):
        with open(folder / name, "wb") as file:
            file.truncate(cache.MAX_BYTES * 2 // 3)
        os.utime(folder / name, (0, 1e9 - age))
    cache.binaries(SMALL, (8, 0))
    assert [path.name for path in cache.entries()][1:] == ["recent.kernel"]
    lance_cuvs.clear_cache()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_warming_a_named_architecture_needs_no_gpu(folder, monkeypatch, compiled):
    monkeypatch.setattr(cache, "kernel_specs", lambda *job: SMALL)
    monkeypatch.setattr(cache, "search_specs", lambda family: SMALL)
    monkeypatch.setattr(
        cache, "graph_specs", lambda family: [KernelSpec("graph.lists", "link_back")]
    )
    info = lance_cuvs.warm_cache([128, 768], architectures=["8.6", "SM_120"])
    assert (info.directory, info.kernels) == (str(folder), 4)
    assert info.architectures == ["sm_120", "sm_86"]
    for wrong in ("ampere", "sm_70"):
        with pytest.raises(lance_cuvs.InvalidArgumentError, match=wrong):
            lance_cuvs.warm_cache(architectures=wrong)


def test_a_kernel_that_does_not_compile_has_its_own_reason():
    with pytest.raises(lance_cuvs.BackendUnavailableError, match="sm_80") as caught:
        cache.binaries([KernelSpec("ptx", "to_ptx")], (8, 0))
    assert caught.value.reason == "compile_failed"


def test_ptx_that_is_too_new_for_the_linker_names_both_packages():
    with pytest.raises(RuntimeError) as caught:
        compiler.assemble(".version 99.9\n.target sm_80\n.address_size 64\n", "sm_80")
    message = str(compiler.compile_failure(str(caught.value), (8, 0)))
    assert "nvidia-cuda-nvcc-cu12 and nvidia-nvjitlink-cu12" in message and "GPU" not in message
