"""The `lance-cuvs` command. See docs/reference.md.

Lance, Arrow and NumPy take most of a second to import, which `--help` should not. So the modules
that declare commands import the library only inside them.
"""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import lance_cuvs
from lance_cuvs.cli import artifacts, building, indexing, machine, status, tuning
from lance_cuvs.cli.options import command
from lance_cuvs.cli.terminal import Terminal

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for each in (
    indexing.index,
    status.status,
    tuning.tune,
    machine.info,
    building.build,
    building.train,
    building.encode,
    artifacts.inspect,
    artifacts.verify,
    artifacts.evaluate,
):
    app.command()(command(each))

cache = typer.Typer(help="Show, warm and clear the cache of compiled kernels.")
for each in (machine.show, machine.warm, machine.clear):
    cache.command()(command(each))
app.add_typer(cache, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lance-cuvs {lance_cuvs.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Build Lance vector indexes on the GPU. Only `index` changes the dataset.

    Start with: lance-cuvs index DATASET
    """


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if words in (["cache"], ["cache", "--json"]):
        words.insert(1, "show")
    # Lance's warnings go straight to standard error, and can quote a server's reply with a token.
    os.environ.setdefault("LANCE_LOG", "error")
    terminal = Terminal(words)
    try:
        return app(words, prog_name="lance-cuvs", standalone_mode=False, obj=terminal) or 0
    except Exception as error:
        return terminal.fail(error)
