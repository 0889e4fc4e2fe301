"""The conda recipe and the three pyproject.toml files describe the same packages."""

import re
import tomllib

import pytest
import yaml
from fresh_environments import CHECKOUT

RECIPE = yaml.safe_load((CHECKOUT / "recipes/lance-cuvs/recipe.yaml").read_text())
VERSION = RECIPE["context"]["version"]
CORE, JIT, FULL = (
    tomllib.loads((CHECKOUT / folder / "pyproject.toml").read_text())["project"]
    for folder in (".", "jit", "prebuilt")
)


def test_every_distribution_has_the_version_of_the_recipe():
    assert {CORE["version"], JIT["version"], FULL["version"]} == {VERSION}
    assert f"lance-cuvs-core=={VERSION}" in JIT["dependencies"]
    assert f"lance-cuvs-core=={VERSION}" in FULL["dependencies"]


@pytest.mark.parametrize("project", [CORE, JIT, FULL], ids=lambda project: project["name"])
def test_the_conda_package_requires_all_that_the_wheel_does(project):
    [output] = [each for each in RECIPE["outputs"] if each["package"]["name"] == project["name"]]
    in_recipe = {each.replace(" ", "") for each in output["requirements"]["run"]}
    assert set(project["dependencies"]) - {f"lance-cuvs-core=={VERSION}"} <= in_recipe


def test_the_oldest_environment_has_every_floor():
    pinned = tomllib.loads((CHECKOUT / "pixi.toml").read_text())["feature"]["oldest"]
    requirements = [
        *CORE["dependencies"],
        *CORE["optional-dependencies"]["plot"],
        *JIT["dependencies"],
    ]
    floors = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(requirements)))
    assert len(floors) == len(requirements) - 1  # but for the core itself
    assert {name: pinned["pypi-dependencies"][name].removeprefix("==") for name in floors} == floors
    assert pinned["dependencies"]["python"] == CORE["requires-python"].removeprefix(">=") + ".*"
