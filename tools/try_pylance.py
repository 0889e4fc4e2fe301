"""Run our checks of Lance's formats and API against another pylance, and name what changed.

It is installed in a temporary environment on top of this one, which stays as it is.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import subprocess
import sys
import tempfile
import venv
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
CHECKS = [
    "tests/lance_io",
    "tests/segment",
    "tests/graph/test_graph_indexes.py",
    "tests/index/test_upkeep_histories.py",
    "tests/index/test_type_upkeep.py",
    "tests/artifact/test_finalizing.py",
    "tests/evaluation/test_evaluate_index.py",
    "tests/cli/test_cli_catalogs.py",
]
PINS = "pyproject.toml, pixi.toml and both recipes"
_MODULES = (
    "lance",
    "lance.commit",
    "lance.file",
    "lance.fragment",
    "lance.lance",
    "lance_namespace",
)
_MANIFEST_CLASSES = ("IndexDescription", "IndexSegmentDescription")
"""Any new member of these may be something that a rewritten index would lose."""

Surface = dict[str, list[str]]
"""Each name's parameters, or a dataclass's fields."""


def surface() -> Surface:
    """Describe the installed pylance's names, as far as they also appear in our source."""
    ours = _our_words()
    indices = import_module("lance.lance").indices
    found = {name: _members(getattr(indices, name, None)) for name in _MANIFEST_CLASSES}
    for module in map(import_module, _MODULES):
        for name in ours.intersection(dir(module)):
            owner = getattr(module, name)
            if callable(owner):
                found[name] = _parameters(owner)
            if inspect.isclass(owner) and not hasattr(owner, "model_fields"):
                members = (each for each in ours.intersection(dir(owner)) if "__" not in each)
                found |= {f"{name}.{each}": _parameters(getattr(owner, each)) for each in members}
    return found


def _our_words() -> set[str]:
    nodes = (
        node for path in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(path.read_text()))
    )
    words = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            words.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and not (node.module or "").startswith("lance_cuvs"):
            words.update(each.name for each in node.names)
    return words | {"_Dataset"}  # the class of `LanceDataset._ds`


def _members(owner: object) -> list[str]:
    return [name for name in dir(owner) if not name.startswith("_")]


def _parameters(thing: Any) -> list[str]:
    if dataclasses.is_dataclass(thing):
        return [each.name for each in dataclasses.fields(thing)]
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # a property, or a class without a constructor
        return []
    plain = bool | int | float | str | None
    return [
        f"{each.name}={each.default!r}" if isinstance(each.default, plain) else each.name
        for each in parameters
    ]


def changes(before: Surface, after: Surface) -> list[str]:
    """Name what is gone or differs. A name that is only in `after` is none that we use."""
    found = []
    for name, parts in sorted(before.items()):
        if name not in after:
            if name.partition(".")[0] in after or "." not in name:
                found.append(f"{name} is gone")
        elif parts != after[name]:
            lost = [each for each in parts if each not in after[name]]
            gained = [each for each in after[name] if each not in parts]
            said = [
                f"{verb} {', '.join(each)}"
                for verb, each in (("lost", lost), ("gained", gained))
                if each
            ]
            found.append(f"{name} {' and '.join(said) or 'has another order'}")
    return found


def failures(junit: Path) -> list[str]:
    """Name the tests that failed, grouped by their error, as one change can fail hundreds."""
    tests = defaultdict(dict)
    for case in ElementTree.parse(junit).iter("testcase"):
        for fault in (*case.findall("failure"), *case.findall("error")):
            error = re.sub(r"/\S+|\b[\da-f-]*\d[\da-f.-]*", "_", fault.get("message", ""))
            name = f"{case.get('classname')}.{re.split('[@[]', case.get('name', ''))[0]}"
            tests[error.partition("\n")[0][:160]][name] = None
    lines = []
    for error, (first, *others) in tests.items():
        lines += [error, f"    in {first}" + (f", and {len(others)} more" if others else "")]
    return lines


def _requirement(asked: str) -> list[str]:
    if asked == "newest":
        return ["--upgrade", "pylance"]
    return [f"pylance=={asked}" if re.fullmatch(r"\d[\w.*]*", asked) else asked]


def _described(python: str | Path) -> tuple[str, Surface]:
    program = (
        "import json, lance, try_pylance as t; print(json.dumps([lance.__version__, t.surface()]))"
    )
    version, names = json.loads(
        subprocess.check_output([python, "-c", program], cwd=ROOT / "tools")
    )
    return version, names


def _section(title: str, lines: list[str]) -> None:
    print(f"\n{title}:", *(f"  {line}" for line in lines or ["none"]), sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("pixi run try-pylance", description=__doc__)
    parser.add_argument("pylance", help='a version, a wheel\'s path or URL, or "newest"')
    parser.add_argument("tests", nargs="*", default=CHECKS, help="such as `tests` for the suite")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, system_site_packages=True, with_pip=True, symlinks=True)
        python, junit = Path(scratch, "bin/python"), Path(scratch, "junit.xml")
        pip = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        if subprocess.run([*pip, *_requirement(args.pylance)]).returncode:
            return 2
        (pinned, before), (tried, after) = _described(sys.executable), _described(python)
        options = ["-q", "-n", "auto", "--dist=loadgroup", "-m", "not gpu and not slow", "--tb=no"]
        pytest = [python, "-m", "pytest", *options, "-rN", f"--junitxml={junit}", *args.tests]
        status = subprocess.run(pytest, cwd=ROOT).returncode
        _section(f"Changes to names that we use, from {pinned} to {tried}", changes(before, after))
        _section(
            "Checks that fail", failures(junit) if junit.exists() else ["pytest did not start"]
        )
    if status == 0 and tried.split(".")[0] != pinned.split(".")[0]:
        print(f"\nTo allow pylance {tried}, change its bounds in {PINS}.")
        return 3 if args.pylance == "newest" else 0  # or the scheduled run would tell nobody
    return status


if __name__ == "__main__":
    sys.exit(main())
