"""MkDocs's hooks, which let the manual read the same in the repository and on the site.

They bring in the pages and files that lie outside docs/, and each command's `--help`.
"""

import io
import os
import re
from contextlib import redirect_stdout
from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from lance_cuvs.cli import app, main

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
}
_LINK = re.compile(r"(?<=\]\()(?!https:)[^)#]+")
_COMMANDS = "<!-- commands -->"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = [*PAGES, *DOCS.glob("*.md")]
    linked = {_target(page, link) for page in pages for link in _LINK.findall(page.read_text())}
    for path in sorted({*PAGES, *linked}):
        if path.is_file() and not path.is_relative_to(DOCS):
            files.append(File.generated(config, _address(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source = Path(page.file.abs_src_path)
    markdown = _LINK.sub(lambda link: _address(_target(source, link[0])), markdown)
    return markdown.replace(_COMMANDS, _commands()) if _COMMANDS in markdown else markdown


def _target(page: Path, link: str) -> Path:
    return (page.parent / link).resolve()


def _address(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    # As text, so that a browser shows the file rather than downloads it.
    return PAGES.get(path, f"files/{str(path.relative_to(ROOT)).lstrip('.')}.txt")


def _commands() -> str:
    os.environ["COLUMNS"] = "100"
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        for words in [[name, each] for each in getattr(command, "commands", ())] or [[name]]:
            with redirect_stdout(io.StringIO()) as text:
                main([*words, "--help"])
            sections.append(f"## {' '.join(words)}\n\n```text\n{text.getvalue()}```")
    return "\n\n".join(sections)
