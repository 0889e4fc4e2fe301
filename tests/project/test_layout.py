"""The code is laid out as the map in docs/architecture.md says."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = ROOT / "src/lance_cuvs"
FLAVOURS = [ROOT / "jit/src", ROOT / "prebuilt/src"]


def layers():
    """Each name on the map, by its line."""
    (drawn,) = re.findall(
        r"^src/lance_cuvs/.*?\n(.*?)^\S", (ROOT / "docs/architecture.md").read_text(), re.M | re.S
    )
    lines = (re.split(r"\s{2,}", line.strip())[0].split() for line in drawn.splitlines())
    return {
        name.removesuffix("/").removesuffix(".py"): at
        for at, names in enumerate(lines)
        for name in names
    }


def is_for_type_checking(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imports(path):
    """Those that run, also inside functions. Annotations may point anywhere."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if not is_for_type_checking(node)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def part_of(path):
    return path.relative_to(CORE).parts[0].removesuffix(".py")


def test_the_map_has_every_folder_and_module():
    assert set(layers()) == set(map(part_of, CORE.rglob("*.py"))) - {"__init__", "__main__"}


def test_imports_point_down_the_map():
    at, upward = layers(), []
    for path in CORE.rglob("*.py"):
        for name in imports(path):
            package, _, rest = name.partition(".")
            own, used = part_of(path), rest.partition(".")[0]
            if package == "lance_cuvs" and used != own and at.get(used, 99) <= at.get(own, -1):
                upward.append(f"{path.relative_to(CORE)} imports {name}")
    assert upward == []


@pytest.mark.parametrize(
    ("library", "home"),
    [
        ("numba", "jit/src/lance_cuvs_jit/kernels/ptx.py"),
        ("llvmlite", "src/lance_cuvs/host/compiler.py|jit/src/lance_cuvs_jit/kernels/ptx.py"),
        ("cuvs", "prebuilt/"),
        ("ray", "src/lance_cuvs/run/ray/|src/lance_cuvs/cli/ray_connection.py"),
        ("lance_cuvs_jit", "jit/"),
        ("lance_cuvs_full", "prebuilt/"),
    ],
)
def test_a_library_is_imported_only_in_its_own_place(library, home):
    paths = [path for folder in (CORE, *FLAVOURS) for path in folder.rglob("*.py")]
    users = [
        str(path.relative_to(ROOT))
        for path in paths
        if f"import {library}" in (text := path.read_text()) or f"from {library}" in text
        if any(name.partition(".")[0] == library for name in imports(path))
    ]
    assert users and [user for user in users if not re.match(home, user)] == []


def test_only_the_command_commits_to_a_dataset_that_is_not_a_scratch_copy():
    calls = {"commit_existing_index_segments", "create_index", "drop_index", "write_dataset"}
    callers = {
        str(path.relative_to(CORE))
        for path in CORE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in calls
    }
    assert callers == {"cli/committing.py", "tuning/scratch.py"}
