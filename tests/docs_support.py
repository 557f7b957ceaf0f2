"""The commands that the docs show."""

import re
import shlex

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def fenced_commands(page):
    """The arguments of each `ec` command in a page's shell blocks."""
    return _commands("".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)))


def indented_commands(page):
    """The same of its indented blocks, where two spaces set off a remark."""
    lines = re.findall(r"^    (ec .*?)(?:  .*)?$", page.read_text(), re.MULTILINE)
    return _commands("\n".join(lines))


def _commands(script):
    lines = script.replace("\\\n", " ").replace("&& .venv/bin/", "\n").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ec ")]
