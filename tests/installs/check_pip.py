"""The distributions installed with pip, whole and with parts really missing."""

import json
import sys

import pytest
from fresh_environments import (
    CHECKOUT,
    assert_fell_back,
    assert_only_a_gpu_is_missing,
    run,
    run_main_job,
)

GIT_URL = f"git+{CHECKOUT.as_uri()}"


class Venv:
    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "bin/python"
        run(sys.executable, "-m", "venv", folder)

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments, cwd=self.folder)

    def install(self, *requirements):
        self.pip("install", "--no-compile", *requirements)
        for each in json.loads(self.pip("inspect"))["installed"]:
            if each["metadata"]["name"].startswith("lance-cuvs"):
                # A package of the same name on an index would be a stranger's.
                assert each["direct_url"]["url"].startswith("file:")

    def main_job(self):
        return run_main_job([self.python], self.folder)


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    builder = Venv(tmp_path_factory.mktemp("wheels"))
    builder.pip("wheel", "--no-deps", CHECKOUT, CHECKOUT / "jit", CHECKOUT / "prebuilt")
    return {
        name: next(builder.folder.glob(f"lance_cuvs_{name}-*.whl"))
        for name in ("core", "jit", "full")
    }


def test_core_alone_runs_on_the_cpu_and_names_the_flavours(venv, wheels):
    venv.install(wheels["core"])
    outcome = venv.main_job()
    assert_fell_back(outcome, "no_flavour", [])
    [(_, warning)] = outcome["warnings"]
    assert "lance-cuvs-jit" in warning
    assert "lance-cuvs-full" in warning
    assert "Usage" in run(venv.folder / "bin/lance-cuvs", "--help")


def test_flavours_without_their_dependencies_fail_to_import(venv, wheels):
    venv.install(wheels["core"], "cuda-bindings")
    venv.install("--no-deps", wheels["jit"], wheels["full"])
    outcome = venv.main_job()
    assert_fell_back(outcome, "import_failed", ["jit", "prebuilt"])
    assert "numba" in outcome["passed_over"]["jit"]
    assert "cuvs" in outcome["passed_over"]["prebuilt"].lower().replace("lance-cuvs", "")


def test_jit_lacks_a_compiler_until_its_extra_is_installed(venv, wheels):
    venv.install(wheels["core"], wheels["jit"])
    outcome = venv.main_job()
    assert_fell_back(outcome, "no_compiler", ["jit"])
    assert "nvvm" in outcome["passed_over"]["jit"].lower()

    venv.install(wheels["core"], f"{wheels['jit']}[cu13]")
    assert_only_a_gpu_is_missing([venv.python], ["jit"], venv.folder)


def test_full_refuses_an_unsupported_cuvs_until_its_extra_is_installed(venv, wheels):
    # NVIDIA's empty first upload is the only unsupported version with a wheel on PyPI.
    venv.install(wheels["core"], wheels["full"], "cuvs-cu13==0.0.0a0")
    outcome = venv.main_job()
    assert_fell_back(outcome, "unsupported_version", ["prebuilt"])
    assert "0.0.0a0" in outcome["passed_over"]["prebuilt"]

    venv.install(wheels["core"], f"{wheels['full']}[cu13]")
    assert_only_a_gpu_is_missing([venv.python], ["prebuilt"], venv.folder)


def test_the_last_commit_installs_from_a_git_url(venv):
    venv.install(
        f"lance-cuvs-core @ {GIT_URL}",
        f"lance-cuvs-jit[cu13] @ {GIT_URL}#subdirectory=jit",
        f"lance-cuvs-full[cu13] @ {GIT_URL}#subdirectory=prebuilt",
    )
    venv.pip("check")
    assert_only_a_gpu_is_missing([venv.python], ["jit", "prebuilt"], venv.folder)
