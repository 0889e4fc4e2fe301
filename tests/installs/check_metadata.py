"""The conda recipe and the three pyproject.toml files describe the same packages."""

import re
import tomllib
import zipfile

import pytest
import yaml
from fresh_environments import CHECKOUT, wheel

RECIPE = yaml.safe_load((CHECKOUT / "recipes/lance-cuvs/recipe.yaml").read_text())


def project(folder):
    """A flavour's dependencies are listed for its hook, which adds the core."""
    whole = tomllib.loads((CHECKOUT / folder / "pyproject.toml").read_text())
    hook = whole["tool"]["hatch"].get("metadata", {}).get("hooks", {}).get("custom", {})
    return {"dependencies": hook.get("dependencies"), **whole["project"]}


CORE, JIT, FULL = map(project, (".", "jit", "prebuilt"))


@pytest.mark.parametrize("project", [CORE, JIT, FULL], ids=lambda project: project["name"])
def test_the_conda_package_requires_all_that_the_wheel_does(project):
    [output] = [each for each in RECIPE["outputs"] if each["package"]["name"] == project["name"]]
    in_recipe = {each.replace(" ", "") for each in output["requirements"]["run"]}
    assert set(project["dependencies"]) <= in_recipe


def test_every_conda_package_has_the_one_version():
    version = (CHECKOUT / "VERSION").read_text().strip()
    built = {path.name.rsplit("-", 1)[0] for path in CHECKOUT.glob("dist/channel/noarch/*.conda")}
    assert built == {f"{each['name']}-{version}" for each in (CORE, JIT, FULL)}


def test_the_oldest_environment_has_every_floor():
    pinned = tomllib.loads((CHECKOUT / "pixi.toml").read_text())["feature"]["oldest"]
    requirements = [
        *CORE["dependencies"],
        *CORE["optional-dependencies"]["plot"],
        *JIT["dependencies"],
    ]
    floors = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(requirements)))
    assert len(floors) == len(requirements)
    assert {name: pinned["pypi-dependencies"][name].removeprefix("==") for name in floors} == floors
    assert pinned["dependencies"]["python"] == CORE["requires-python"].removeprefix(">=") + ".*"


def test_whatever_we_reach_into_has_a_ceiling():
    requirements = [
        *CORE["dependencies"],
        *JIT["dependencies"],
        *FULL["optional-dependencies"]["cu13"],
    ]
    capped = {re.match(r"[\w-]+", each)[0] for each in requirements if "<" in each}
    assert capped >= {"pylance", "llvmlite", "numba", "numba-cuda", "cuvs-cu13"}


@pytest.mark.parametrize("project", [CORE, JIT, FULL], ids=lambda project: project["name"])
def test_each_wheel_is_typed_and_has_the_readme(project):
    with zipfile.ZipFile(wheel(project["name"])) as archive:
        names = {name.rpartition("/")[2]: name for name in archive.namelist()}
        metadata = archive.read(names["METADATA"]).decode()
    assert names["py.typed"].count("/") == 1 and "Classifier: Typing :: Typed" in metadata
    assert (CHECKOUT / "README.md").read_text() in metadata
