"""The conda packages in dist/, installed with pixi and with conda."""

import json
import sys
import tempfile
from typing import NamedTuple

import pytest
from fresh_environments import CHECKOUT, assert_only_a_gpu_is_missing, run, without_system_toolkit

LOCAL_CHANNELS = [(CHECKOUT / "dist" / name).as_uri() for name in ("channel", "deps")]
CHANNELS = [word for name in (*LOCAL_CHANNELS, "conda-forge") for word in ("--channel", name)]
PIXI_PREFIX = ".pixi/envs/default"
AS_CRON = ["env", "-i", "PATH=/usr/bin:/bin", "CUDA_VISIBLE_DEVICES="]


class Size(NamedTuple):
    download_mib: int
    installed_mib: int


def conda(verb, prefix, *packages):
    options = ["--yes", "--quiet", "--override-channels", "--strict-channel-priority", *CHANNELS]
    run("conda", verb, "--prefix", prefix, *options, *packages)


def measure(prefix):
    """Bytecode is left out, because conda compiles it on installing and pixi does not."""
    records = [json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json")]
    files = {name for record in records for name in record["files"] if not name.endswith(".pyc")}
    installed = sum((prefix / name).lstat().st_size for name in files)
    return Size(sum(record["size"] for record in records) >> 20, installed >> 20)


@pytest.fixture(scope="module")
def jit_workspace(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("jit")
    run("pixi", "init", *CHANNELS, cwd=workspace)
    run("pixi", "add", "lance-cuvs-jit", cwd=workspace)
    return workspace


@pytest.fixture(scope="module")
def full_prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("full") / "env"
    conda("create", prefix)
    conda("install", prefix, "lance-cuvs-full")
    return prefix


def assert_runs_as_cron_starts_it(prefix, flavour, cwd):
    outcome = assert_only_a_gpu_is_missing([*AS_CRON, prefix / "bin/python"], [flavour], cwd)
    command = [*without_system_toolkit(), *AS_CRON, prefix / "bin/lance-cuvs"]
    status = json.loads(run(*command, "info", "--json", cwd=cwd))["flavours"][flavour]["status"]
    assert status == outcome["passed_over"][flavour]


def test_pixi_add_jit_runs_the_main_job_and_the_command_unactivated(jit_workspace):
    assert_runs_as_cron_starts_it(jit_workspace / PIXI_PREFIX, "jit", jit_workspace)


def test_conda_install_full_runs_the_main_job_and_the_command_unactivated(full_prefix, tmp_path):
    assert_runs_as_cron_starts_it(full_prefix, "prebuilt", tmp_path)


def test_no_cache_serves_an_earlier_build_of_this_version(jit_workspace, full_prefix):
    [package] = (CHECKOUT / "dist/channel/noarch").glob("lance-cuvs-core-*.conda")
    with tempfile.TemporaryDirectory() as built:
        run("cph", "extract", package, "--dest", built)
        for prefix in (jit_workspace / PIXI_PREFIX, full_prefix):
            [installed] = prefix.glob("lib/python3.??/site-packages/lance_cuvs")
            source = f"{built}/site-packages/lance_cuvs"
            run("diff", "--recursive", "--exclude=__pycache__", source, installed)


def test_jit_takes_half_the_disk_and_about_a_quarter_of_the_download(jit_workspace, full_prefix):
    jit, full = measure(jit_workspace / PIXI_PREFIX), measure(full_prefix)
    print(f"lance-cuvs-jit: {jit}\nlance-cuvs-full: {full}")
    assert jit.installed_mib <= 0.5 * full.installed_mib
    assert jit.download_mib <= 0.275 * full.download_mib


def test_the_flavours_install_together_and_one_can_be_removed(tmp_path):
    run("pixi", "init", *CHANNELS, cwd=tmp_path)
    run("pixi", "add", "lance-cuvs-jit", "lance-cuvs-full", cwd=tmp_path)
    # The active environment is another, with no CUDA: the one that runs these checks.
    python = ["env", f"CONDA_PREFIX={sys.prefix}", tmp_path / PIXI_PREFIX / "bin/python"]
    assert_only_a_gpu_is_missing(python, ["jit", "prebuilt"], tmp_path)

    run("pixi", "remove", "lance-cuvs-full", cwd=tmp_path)
    assert_only_a_gpu_is_missing(["pixi", "run", "python"], ["jit"], tmp_path)
