"""Rows that are truly equal are no fault. Rows that an engine repeated are."""

import pytest
from support import TOY_PANEL, toy_study

ENGINE = """
import toy_engine

def rows(window, vocab, noise=0.0, seed=0, plain=toy_engine.toy_rows):
    rows = plain(window, vocab, noise, seed)
    rows[1] = rows[0]
    rows[1, 0] += 1e-5 * (noise == 0)  # the teacher's rounding
    return rows

toy_engine.toy_rows = rows
"""


@pytest.mark.parametrize(("opening", "status"), [("**", 0), ("*#", 1)])
@pytest.mark.slow
def test_the_second_row_may_equal_the_first_only_after_the_same_token(ec, opening, status):
    protocol = toy_study(ec, TOY_PANEL, documents=1)
    text = protocol.parent / "texts/doc0.txt"
    text.write_text(opening + text.read_text())
    (ec.folder / "sitecustomize.py").write_text(ENGINE)
    ec.starts_afresh = True
    said = ec(
        "run", "--protocol", protocol, status=status, env={"PYTHONPATH": f"{ec.folder}:{ec.env['PYTHONPATH']}"}
    ).err
    assert ("are there again in row 1" in said) == bool(status)
