"""The code is laid out as the map in docs/architecture.md says."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import lance_cuvs

ROOT = Path(__file__).parents[2]
CORE = ROOT / "src/lance_cuvs"
PACKAGES = [CORE, ROOT / "jit/src/lance_cuvs_jit", ROOT / "prebuilt/src/lance_cuvs_full"]
MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in package.rglob("*.py")
}
FOLDERS = re.findall(r"^  (\w+)/ ", (ROOT / "docs/architecture.md").read_text(), re.M)


def is_for_type_checking(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imports(path, annotations=True):
    """Every dotted name that a file imports, also inside functions."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if annotations or not is_for_type_checking(node)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def core_imports(folder):
    """What a folder imports of the core, without the package's name; "" for the package itself."""
    for path in (CORE / folder).rglob("*.py"):
        names = (name.partition(".") for name in imports(path))
        yield from (rest for package, _, rest in names if package == "lance_cuvs")


def files_with(is_wanted):
    return {
        str(path.relative_to(ROOT)).removeprefix("src/lance_cuvs/")
        for path in MODULES.values()
        if any(map(is_wanted, ast.walk(ast.parse(path.read_text()))))
    }


def test_the_map_has_every_folder_and_no_module_is_loose():
    found = {path.relative_to(CORE).parts[0] for path in CORE.rglob("*.py")}
    assert found == {*FOLDERS, "__init__.py", "__main__.py"}


def test_the_tests_mirror_the_folders():
    found = {path.relative_to(ROOT / "tests").parts[0] for path in ROOT.glob("tests/**/*.py")}
    assert found == {*FOLDERS, "cluster", "installs", "jit", "project", "support", "conftest.py"}


@pytest.mark.parametrize("folder", FOLDERS[1:])
def test_imports_point_down_the_map(folder):
    used = {name.partition(".")[0] for name in core_imports(folder)}
    assert used <= set(FOLDERS[FOLDERS.index(folder) :])


def test_the_command_works_only_through_public_names():
    """From `runtime` it takes the words for its messages."""
    used = {name.partition(".")[0] for name in core_imports("cli")}
    assert used <= {"", "cli", "runtime", *lance_cuvs.__all__}
    for path in (CORE / "cli").glob("*.py"):
        called = set(re.findall(r"(?<![\"\w])(?<!from )lance_cuvs\.(\w+)", path.read_text()))
        assert called <= {*lance_cuvs.__all__, "__version__"}


def test_no_modules_import_each_other_in_a_cycle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {
        module: {module_of(name) for name in imports(path, annotations=False)} - {module}
        for module, path in MODULES.items()
    }
    assert set(TopologicalSorter(graph).static_order()) >= MODULES.keys()


@pytest.mark.parametrize(
    ("library", "home"),
    [
        ("numba", "lance_cuvs_jit.kernels.ptx"),
        ("llvmlite", "lance_cuvs.numerics.compiler|lance_cuvs_jit.kernels.ptx"),
        ("cuvs", "lance_cuvs_full"),
        ("ray", "lance_cuvs.build.ray"),
        ("lance_cuvs_jit", "lance_cuvs_jit"),
        ("lance_cuvs_full", "lance_cuvs_full"),
    ],
)
def test_a_library_is_imported_only_in_its_own_place(library, home):
    users = [
        module
        for module, path in MODULES.items()
        if any(name.partition(".")[0] == library for name in imports(path, annotations=False))
    ]
    assert users and [user for user in users if not re.match(home, user)] == []


def test_only_the_command_commits_to_a_dataset_that_is_not_a_scratch_copy():
    changes = {
        "commit_batch", "commit_existing_index_segments", "create_index", "drop_index",
        "optimize_indices", "write_dataset",
    }  # fmt: skip

    def changes_a_dataset(node):
        is_attribute = isinstance(node, ast.Attribute)
        return is_attribute and (node.attr in changes or "LanceDataset.commit" in ast.unparse(node))

    scratch = {"index/gate.py", "evaluation/tuning/scratch.py", "artifact/shard_file.py"}
    assert files_with(changes_a_dataset) == {"cli/indexing.py", *scratch}


def test_code_asks_a_metric_for_its_properties():
    def compares_metrics(node):
        return isinstance(node, ast.Compare) and re.search(r"\bMetric\.[A-Z]", ast.unparse(node))

    assert files_with(compares_metrics) == set()
