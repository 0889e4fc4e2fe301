"""Gather the site's pages in dist/pages, so that the manual reads the same as in the repository.

That brings in the pages and the linked files that lie outside docs/, and each command's `--help`.
"""

import io
import os
import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import typer

from lance_cuvs import cli

ROOT = Path(__file__).resolve().parents[1]
DOCS, GATHERED = ROOT / "docs", ROOT / "dist/pages"
PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
}
_LINK = re.compile(r"(?<=\]\()(?!https:)[^)#]+")
_COMMANDS = "<!-- commands -->"
_STYLE = ".md-grid { max-width: 76rem; }\n"  # room for code of 100 columns


def main() -> None:
    shutil.rmtree(GATHERED, ignore_errors=True)
    GATHERED.mkdir(parents=True)
    (GATHERED / "site.css").write_text(_STYLE)
    for page in [*PAGES, *DOCS.glob("*.md")]:
        (GATHERED / _address(page)).write_text(_for_the_site(page))


def _for_the_site(page: Path) -> str:
    def relinked(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        if target.suffix != ".md":
            shutil.copyfile(target, GATHERED / _address(target))
        return _address(target)

    text = _LINK.sub(relinked, page.read_text())
    return text.replace(_COMMANDS, _commands()) if _COMMANDS in text else text


def _address(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    # As text, so that a browser shows the file rather than downloads it.
    return PAGES.get(path, f"{'-'.join(path.relative_to(ROOT).parts)}.txt")


def _commands() -> str:
    os.environ["COLUMNS"] = "100"
    sections = []
    for name, command in typer.main.get_command(cli.app).commands.items():
        for words in [[name, each] for each in getattr(command, "commands", ())] or [[name]]:
            with redirect_stdout(io.StringIO()) as text:
                cli.main([*words, "--help"])
            sections.append(f"## {' '.join(words)}\n\n```text\n{text.getvalue()}```")
    return "\n\n".join(sections)


if __name__ == "__main__":
    main()
