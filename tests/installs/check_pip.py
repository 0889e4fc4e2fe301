"""The distributions installed with pip, whole and with parts really missing."""

import json
import sys

from fresh_environments import (
    CHECKOUT,
    assert_fell_back,
    assert_only_a_gpu_is_missing,
    assert_runs_the_readme,
    run,
    run_main_job,
    wheel,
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
        for each in self.folder.glob("lib/*/site-packages/lance_cuvs_*.dist-info"):
            # A package of the same name on an index would be a stranger's.
            assert json.loads((each / "direct_url.json").read_text())["url"].startswith("file:")

    def main_job(self):
        return run_main_job([self.python], self.folder)


def test_each_missing_part_gives_its_own_reason_until_all_is_installed(tmp_path):
    """One environment that grows, because each of its libraries takes seconds to install."""
    venv = Venv(tmp_path)
    core, jit, full = map(wheel, ("lance-cuvs-core", "lance-cuvs-jit", "lance-cuvs-full"))

    venv.install(core)
    outcome = venv.main_job()
    assert_fell_back(outcome, {})
    [(_, warning)] = outcome["warnings"]
    assert "lance-cuvs-jit" in warning and "lance-cuvs-full" in warning
    assert "Usage" in run(tmp_path / "bin/lance-cuvs", "--help")

    venv.install("--no-deps", "cuda-bindings", "cuda-pathfinder", jit, full)
    outcome = venv.main_job()
    assert_fell_back(outcome, {"jit": "import_failed", "prebuilt": "import_failed"})
    assert "numba" in outcome["passed_over"]["jit"]
    assert "cuvs" in outcome["passed_over"]["prebuilt"].lower().replace("lance-cuvs", "")

    # NVIDIA's empty first upload is the only unsupported version with a wheel on PyPI.
    venv.install(core, jit, full, "cuvs-cu13==0.0.0a0")
    outcome = venv.main_job()
    assert_fell_back(outcome, {"jit": "no_compiler", "prebuilt": "unsupported_version"})
    assert "nvvm" in outcome["passed_over"]["jit"].lower()
    assert "0.0.0a0" in outcome["passed_over"]["prebuilt"]

    # From here on it is the last commit, and not the working tree.
    venv.pip("uninstall", "--yes", "lance-cuvs-core", "lance-cuvs-jit", "lance-cuvs-full")
    venv.install(
        f"lance-cuvs-core @ {GIT_URL}", f"lance-cuvs-jit[cu13] @ {GIT_URL}#subdirectory=jit"
    )
    assert_only_a_gpu_is_missing([venv.python], ["jit"], tmp_path)
    assert_runs_the_readme([venv.python])

    # Only resolved: the `full` environment of pixi.toml runs on these same 2.6 GB of wheels.
    both = [
        f"lance-cuvs-{name}[cu13] @ {GIT_URL}#subdirectory={folder}"
        for name, folder in (("jit", "jit"), ("full", "prebuilt"))
    ]
    plan = venv.pip("install", "--dry-run", f"lance-cuvs-core @ {GIT_URL}", *both)
    assert "libcuvs-cu13-26." in plan.rpartition("Would install")[2].replace("_", "-")
