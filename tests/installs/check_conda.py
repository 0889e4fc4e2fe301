"""The conda packages in dist/, installed with pixi and with conda."""

import json
import sys
import tempfile
from typing import NamedTuple

import pytest
from fresh_environments import (
    CHECKOUT,
    assert_only_a_gpu_is_missing,
    assert_runs_the_readme,
    run,
    without_system_toolkit,
)

LOCAL_CHANNELS = [(CHECKOUT / "dist" / name).as_uri() for name in ("channel", "deps")]
CHANNELS = [word for name in (*LOCAL_CHANNELS, "conda-forge") for word in ("--channel", name)]
PIXI_PREFIX = ".pixi/envs/default"
AS_CRON = ["env", "-i", "PATH=/usr/bin:/bin", "CUDA_VISIBLE_DEVICES="]


class Size(NamedTuple):
    download_mib: int
    installed_mib: int


def measure(prefix):
    """Bytecode is left out, because conda compiles it on installing and pixi does not."""
    records = [json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json")]
    files = {name for record in records for name in record["files"] if not name.endswith(".pyc")}
    installed = sum((prefix / name).lstat().st_size for name in files)
    return Size(sum(record["size"] for record in records) >> 20, installed >> 20)


@pytest.fixture(scope="module")
def jit_prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("jit") / "env"
    options = ["--yes", "--quiet", "--override-channels", "--strict-channel-priority", *CHANNELS]
    run("conda", "create", "--prefix", prefix, *options, "lance-cuvs-jit")
    return prefix


@pytest.fixture(scope="module")
def full_workspace(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("full")
    run("pixi", "init", *CHANNELS, cwd=workspace)
    run("pixi", "add", "lance-cuvs-full", cwd=workspace)
    return workspace


def assert_runs_as_cron_starts_it(prefix, flavour, cwd):
    python = [*AS_CRON, prefix / "bin/python"]
    outcome = assert_only_a_gpu_is_missing(python, [flavour], cwd)
    assert_runs_the_readme(python)
    command = [*without_system_toolkit(), *AS_CRON, prefix / "bin/lance-cuvs"]
    status = json.loads(run(*command, "info", "--json", cwd=cwd))["flavours"][flavour]["status"]
    assert status == outcome["passed_over"][flavour]


def test_jit_from_conda_runs_the_readme_and_the_command_unactivated(jit_prefix, tmp_path):
    assert_runs_as_cron_starts_it(jit_prefix, "jit", tmp_path)


def test_full_from_pixi_runs_the_readme_and_the_command_unactivated(full_workspace):
    # Alone, because importing Lance first can hide a library that cuVS fails to find.
    importing = ["pixi", "run", "python", "-c", "import cuvs.neighbors.ivf_pq"]
    run(*without_system_toolkit(), *importing, cwd=full_workspace)
    assert_runs_as_cron_starts_it(full_workspace / PIXI_PREFIX, "prebuilt", full_workspace)


def test_no_cache_serves_an_earlier_build_of_this_version(jit_prefix, full_workspace):
    [package] = (CHECKOUT / "dist/channel/noarch").glob("lance-cuvs-core-*.conda")
    with tempfile.TemporaryDirectory() as built:
        run("cph", "extract", package, "--dest", built)
        for prefix in (jit_prefix, full_workspace / PIXI_PREFIX):
            [installed] = prefix.glob("lib/python3.??/site-packages/lance_cuvs")
            source = f"{built}/site-packages/lance_cuvs"
            run("diff", "--recursive", "--exclude=__pycache__", source, installed)


def test_jit_takes_half_the_disk_and_about_a_quarter_of_the_download(jit_prefix, full_workspace):
    jit, full = measure(jit_prefix), measure(full_workspace / PIXI_PREFIX)
    print(f"lance-cuvs-jit: {jit}\nlance-cuvs-full: {full}")
    assert jit.installed_mib <= 0.5 * full.installed_mib
    assert jit.download_mib <= 0.275 * full.download_mib


def test_the_flavours_install_together_and_one_can_be_removed(full_workspace):
    """Last, as it changes the workspace."""
    run("pixi", "add", "lance-cuvs-jit", cwd=full_workspace)
    # The active environment is another, with no CUDA: the one that runs these checks.
    python = ["env", f"CONDA_PREFIX={sys.prefix}", full_workspace / PIXI_PREFIX / "bin/python"]
    assert_only_a_gpu_is_missing(python, ["jit", "prebuilt"], full_workspace)

    run("pixi", "remove", "lance-cuvs-full", cwd=full_workspace)
    assert_only_a_gpu_is_missing(["pixi", "run", "python"], ["jit"], full_workspace)
