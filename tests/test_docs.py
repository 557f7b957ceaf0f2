"""The docs hold: their links lead somewhere, their commands parse, and what is written from the code is current."""

import re

import pytest
import typer
from docs_support import PAGES, fenced_commands, indented_commands
from support import ROOT
from write_reference import reference_files

from enginecompare.cli.main import app


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_pages_are_current():
    for name, text in reference_files().items():
        assert (ROOT / "docs" / name).read_text() == text, "run tools/write_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in set(re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_every_page_can_be_reached_from_the_readme():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name}" not in readme.read_text()] == []


def test_every_command_that_is_shown_has_flags_that_exist():
    commands = typer.main.get_command(app).commands
    shown = [words for page in PAGES for words in (*fenced_commands(page), *indented_commands(page))]
    assert len(shown) > 60
    for name, *arguments in shown:
        commands[name].make_context(name, arguments)
