"""The conda packages in dist/, installed with pixi and with conda."""

import json
from typing import NamedTuple

import pytest
from fresh_environments import CHECKOUT, NO_GPU, assert_fell_back, run, run_main_job

LOCAL_CHANNELS = [(CHECKOUT / "dist" / name).as_uri() for name in ("channel", "deps")]
CHANNELS = [word for name in (*LOCAL_CHANNELS, "conda-forge") for word in ("--channel", name)]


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


def test_pixi_add_jit_runs_the_main_job_and_the_command(jit_workspace):
    outcome = run_main_job("pixi", "run", "python", cwd=jit_workspace)
    assert_fell_back(outcome, NO_GPU, ["jit"])
    assert "Usage" in run("pixi", "run", "lance-cuvs", "--help", cwd=jit_workspace)


def test_conda_install_full_runs_the_main_job_and_the_command(full_prefix, tmp_path):
    inside = ["conda", "run", "--prefix", full_prefix]
    assert_fell_back(run_main_job(*inside, "python", cwd=tmp_path), NO_GPU, ["prebuilt"])
    assert "Usage" in run(*inside, "lance-cuvs", "--help", cwd=tmp_path)


def test_jit_takes_half_the_disk_and_about_a_quarter_of_the_download(jit_workspace, full_prefix):
    jit, full = measure(jit_workspace / ".pixi/envs/default"), measure(full_prefix)
    print(f"lance-cuvs-jit: {jit}\nlance-cuvs-full: {full}")
    assert jit.installed_mib <= 0.5 * full.installed_mib
    assert jit.download_mib <= 0.275 * full.download_mib


def test_the_flavours_install_together_and_one_can_be_removed(tmp_path):
    run("pixi", "init", *CHANNELS, cwd=tmp_path)
    run("pixi", "add", "lance-cuvs-jit", "lance-cuvs-full", cwd=tmp_path)
    outcome = run_main_job("pixi", "run", "python", cwd=tmp_path)
    assert_fell_back(outcome, NO_GPU, ["jit", "prebuilt"])

    run("pixi", "remove", "lance-cuvs-full", cwd=tmp_path)
    assert_fell_back(run_main_job("pixi", "run", "python", cwd=tmp_path), NO_GPU, ["jit"])
