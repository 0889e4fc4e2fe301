"""Run commands as a user would: outside the checkout's environments, and with no GPU."""

import ctypes.util
import json
import os
import subprocess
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


def assert_fell_back(outcome, reason, flavours):
    """The job ran on the CPU with one warning, and each of `flavours` refuses for `reason`."""
    assert (outcome["backend"], outcome["fallback_reason"]) == ("cpu", reason)
    assert outcome["refusals"] == dict.fromkeys(flavours, reason)
    [(category, message)] = outcome["warnings"]
    assert category == "FallbackWarning"
    for flavour in flavours:
        assert outcome["passed_over"][flavour] in message


def assert_only_a_gpu_is_missing(python, flavours, cwd):
    outcome = run_main_job(python, cwd)
    assert_fell_back(outcome, NO_GPU, flavours)
    run_script(python, "compile_kernels.py", *flavours, cwd=cwd)
    return outcome
