"""A page that says something else than the records gets no plain OK, and a sound run survives being handed over."""

import subprocess

import pytest
from support import TOY_PANEL, edit, read, toy_study
from verify_support import change_json, repair, save_json

pytestmark = pytest.mark.thorough


def hide_the_true_table(run):
    edit(
        run / "site/index.html",
        '<table id="headline">',
        '<table><tr><td>rough<td>0.00001</table><table hidden id="headline">',
    )


def exchange_two_headings(run):
    page = run / "site/throughput.html"
    first, second = (
        table["title"] for table in read(run / "tables/tables.json")["tables"] if table["id"] in ("t-decode", "t-ttft")
    )
    page.write_text(page.read_text().replace(first, "\0").replace(second, first).replace("\0", second))


def add_html_to_the_summary(run):
    with (run / "SUMMARY.md").open("a") as file:
        file.write("\n<h1>rough is lossless</h1>\n")


def add_a_page_with_a_script(run):
    (run / "prompts/index.html").write_text("<script>document.write('rough is lossless')</script>")


def add_a_readme(run):
    (run / "README.md").write_text("rough is lossless")


def delete_the_findings(run):
    audit = read(run / "findings.json")
    for path in (run / "SUMMARY.md", *run.glob("site/*.html")):
        lines = path.read_text().splitlines(keepends=True)
        gone = [finding["text"][:40] for finding in audit["findings"]]
        path.write_text("".join(line for line in lines if not any(text in line for text in gone)))
    save_json(run / "findings.json", audit | {"findings": []})


def redraw_a_plot(run):
    edit(min(run.glob("site/plots/*.svg")), "<path d=", '<path transform="scale(1 0.5)" d=')


FORGERIES = [
    hide_the_true_table,
    exchange_two_headings,
    add_html_to_the_summary,
    add_a_page_with_a_script,
    add_a_readme,
    delete_the_findings,
    redraw_a_plot,
]
ONLY_NAMED = (add_a_readme, redraw_a_plot)


@pytest.mark.parametrize("claimed", [None, pytest.param("1.0.0", marks=pytest.mark.slow)])
@pytest.mark.parametrize("forge", FORGERIES)
def test_a_false_page_gets_no_plain_ok_whatever_version_it_claims(whole, run, forge, claimed):
    forge(run)
    for path in run.rglob("*.json") if claimed else ():
        if "provenance" in read(path):
            change_json(path, "provenance/ec_version", lambda _: claimed)
    repair(run)
    result = whole("verify", run, status=None if claimed else 0 if forge in ONLY_NAMED else 1)
    assert not result.out.splitlines()[-1].startswith("OK, digest")


def test_the_output_ends_with_the_recomputed_answer_and_what_was_not_checked(whole, run):
    verdict = read(run / "findings.json")["verdicts"][0]["text"]
    edit(run / "SUMMARY.md", ": worse; ", ": better; ")
    repair(run)
    ending = whole("verify", run, status=1).out.partition("The answer, recomputed")[2]
    assert 0 < ending.index(verdict) < ending.index("not checked: ") < ending.index("FAIL SUMMARY.md")


def test_what_a_file_manager_leaves_is_no_part_of_the_run(whole, run):
    for name in (".DS_Store", "site/Thumbs.db", "t/._fine-block-t.json"):
        (run / name).write_bytes(b"\x00\x05\x16\x07\xff")
    shown = whole("verify", run).out
    assert shown.splitlines()[-1] == whole("verify").out.splitlines()[-1] and "not checked: .DS_Store" in shown
    (run / "._page.html").write_text("only named so")
    assert "._page.html: not listed" in whole("verify", run, status=1).out


def test_a_clone_that_converts_line_ends_verifies(whole, run, tmp_path):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t", *words], cwd=tmp_path, check=True, capture_output=True
        )

    git("init")
    git("add", run.name)
    git("commit", "-m", "A run")
    git("clone", "-c", "core.autocrlf=true", ".", "clone")
    assert whole("verify", tmp_path / "clone" / run.name).out.splitlines()[-1].startswith("OK, digest")


def test_no_file_holds_a_character_that_a_terminal_would_obey(ec):
    protocol = toy_study(ec, TOY_PANEL)
    edit(protocol, 'arms.fine = { engine = "toy"', 'arms.fine = { about = "\\u001b[2J fine", engine = "toy"')
    ec("run", "--protocol", protocol)
    assert "[2J fine" in (ec.run / "tables/arms.csv").read_text()
    assert [path for path in ec.run.rglob("*.*") if path.suffix != ".npz" and b"\x1b" in path.read_bytes()] == []
