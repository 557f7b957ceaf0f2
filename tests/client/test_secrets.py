"""A key is kept out of what is shown and stored, and changes nothing else."""

import sys
from datetime import date
from types import SimpleNamespace

import pytest

from enginecompare.base import secrets
from enginecompare.base.console import note, progress
from enginecompare.base.errors import InputError
from enginecompare.base.urls import parse_server_url
from enginecompare.blocks.generated.records import SavedReply
from enginecompare.blocks.long_output.records import ReplyText
from enginecompare.client.reply import CONTENT, Reply
from enginecompare.runs.redaction import as_name

ANSWER = "The next test is EMPTY, so x = 1, which is 1.41x."


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_stand_ins", {})


@pytest.mark.parametrize("key", ["x", "1", "test", "EMPTY"])
def test_a_short_key_changes_no_name_or_line(key, capsys):
    secrets.keep_secret(key, "EC_API_KEY")
    assert as_name("mixtral-v0.1:latest") == "mixtral-v0.1:latest"
    note(ANSWER)
    assert capsys.readouterr().err == f"{ANSWER}\n"


@pytest.mark.parametrize("key", ["x", "EMPTY", "which is"])
def test_no_key_changes_a_reply_that_is_to_be_graded(key):
    secrets.keep_secret(key, "EC_API_KEY")
    reply = Reply(pieces=[(0.0, CONTENT, ANSWER)])
    assert ReplyText.of(reply, SimpleNamespace(by_study_formula=True)).content == ANSWER
    assert SavedReply.of(reply, date.min, has_ended=True, prompt=None).content == ANSWER


def test_a_short_key_is_masked_in_a_servers_error():
    secrets.keep_secret("fig42", "EC_API_KEY")
    assert Reply(error="HTTP 401", error_text="bad key fig42").whole_error == "HTTP 401: bad key <secret>"


@pytest.mark.parametrize("line", ["http://me:fig42@host/a", "a?token=fig42&b", "--api-key fig42", "Bearer fig42."])
def test_a_short_key_is_masked_where_a_line_gives_it_as_one(line, capsys):
    secrets.keep_secret("fig42", "EC_API_KEY")
    note(line)
    assert capsys.readouterr().err == line.replace("fig42", "<secret>") + "\n"


def test_a_progress_bar_shows_no_key(capsys, monkeypatch):
    secrets.keep_secret("quince-4417", "TOKEN")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress("Downloading a?sig=quince-4417", 2) as advance:
        advance(1)
    shown = capsys.readouterr().err
    assert "50%" in shown and "quince" not in shown


@pytest.mark.parametrize(
    "url",
    [
        "http://me:quince@127.0.0.1:8000",
        "me:quince@127.0.0.1:99999",
        "http://me:quince/7@127.0.0.1:8000",
        "http://me:quince#7@127.0.0.1:8000",
        "http://me:quince?7@127.0.0.1:8000/v1",
        "ftp://127.0.0.1/v1?to=me@there&key=quince",
    ],
)
def test_a_refused_url_is_shown_without_its_password(url):
    with pytest.raises(InputError) as refusal:
        parse_server_url(url)
    assert "quince" not in str(refusal.value)
