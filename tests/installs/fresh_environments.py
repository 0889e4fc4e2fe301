"""Run commands as a user would: outside the checkout's environments, and with no GPU."""

import ctypes.util
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
NO_GPU = "no_device" if ctypes.util.find_library("cuda") else "no_driver"
INHERITED_SETTINGS = ("CONDA_", "CUDA_", "LANCE_CUVS_", "LD_LIBRARY_PATH", "PIXI_", "PYTHON")


def run(*command, cwd=None):
    settings = {
        name: value for name, value in os.environ.items() if not name.startswith(INHERITED_SETTINGS)
    }
    settings |= {"CUDA_VISIBLE_DEVICES": "", "CONDA_REGISTER_ENVS": "false"}
    done = subprocess.run(command, cwd=cwd, env=settings, text=True, stdout=subprocess.PIPE)
    assert done.returncode == 0, done.stdout
    return done.stdout


def wheel(name):
    """As `pixi run wheels` has built it."""
    (found,) = CHECKOUT.glob(f"dist/wheels/{name.replace('-', '_')}-*.whl")
    return found


def without_system_toolkit():
    """A command prefix that hides any system CUDA, which would stand in for missing packages."""
    toolkits = {path.resolve() for path in Path("/usr/local").glob("cuda*")}
    mounts = [word for toolkit in toolkits for word in ("--tmpfs", toolkit)]
    return ["bwrap", "--dev-bind", "/", "/", *mounts] if toolkits else []


def run_script(python, name, *arguments, cwd):
    script = Path(__file__).with_name(name)
    return run(*without_system_toolkit(), *python, script, *arguments, cwd=cwd)


def run_main_job(python, cwd):
    output = run_script(python, "main_job.py", cwd=cwd)
    print(output)
    return json.loads(output)


def assert_fell_back(outcome, reasons):
    """The job ran on the CPU with one warning, and each flavour refuses for its reason."""
    assert outcome["backend"] == "cpu" and outcome["refusals"] == reasons
    assert outcome["fallback_reason"] == next(iter(reasons.values()), "no_flavour")
    [(category, message)] = outcome["warnings"]
    assert category == "FallbackWarning"
    for flavour in reasons:
        assert outcome["passed_over"][flavour] in message


def assert_only_a_gpu_is_missing(python, flavours, cwd):
    outcome = run_main_job(python, cwd)
    assert_fell_back(outcome, dict.fromkeys(flavours, NO_GPU))
    run_script(python, "compile_kernels.py", *flavours, cwd=cwd)
    return outcome


def assert_runs_the_readme(python):
    """Its first example prints what it says that it does."""
    example = re.search(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)[1]
    with tempfile.TemporaryDirectory() as elsewhere:
        printed = run(*without_system_toolkit(), *python, "-c", example, cwd=elsewhere)
    assert printed.strip() == example.rpartition("# ")[2].strip()
