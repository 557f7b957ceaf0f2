"""A machine on which no sandbox works."""

import json

import pytest
from checker_support import judging
from docker_api import IMAGE_IS_THERE, FakeDocker

from enginecompare.blocks.long_output.checkers.code import as_reply
from enginecompare.blocks.long_output.checkers.sandbox import find_sandbox
from enginecompare.blocks.long_output.known_answers import builtin_material, checks, code_task

IMAGE = "python@sha256:" + "a" * 64
CHECKER, REFERENCE = code_task("stage0/small/code/double")


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


@pytest.mark.parametrize("image", [None, IMAGE])
def test_without_a_sandbox_nothing_runs(tmp_path, image):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    result = judging(builtin_material, image)(CHECKER, as_reply({"double/__init__.py": code}))
    assert (result["status"], result["passed"]) == ("unchecked", None) and not (tmp_path / "ran").exists()
    assert (
        "apt-get install bubblewrap" in result["reason"]
        and "AppArmor" in result["reason"]
        and "/" not in json.dumps(result)
    )


def test_selfcheck_says_that_code_is_unchecked():
    last = list(checks())[-1]
    assert "unchecked" in last.name and last.failure() is None


def test_a_bubblewrap_that_is_refused_namespaces_is_quoted(tmp_path):
    script = '#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap 0.1 && exit\necho "bwrap: /a/b: denied" >&2; exit 1\n'
    (tmp_path / "bwrap").write_text(script)
    (tmp_path / "bwrap").chmod(0o755)
    assert "bubblewrap 0.1 did not start the tests (bwrap: …: denied)" in find_sandbox(None)


def test_a_missing_image_is_not_pulled(monkeypatch):
    with FakeDocker({"GET /images/.+/json": (404, {"message": "No such image"})}) as docker:
        monkeypatch.setenv("DOCKER_HOST", docker.host)
        assert "`ec fetch`" in find_sandbox(IMAGE) and "POST /images/create" not in docker.bodies


def test_a_failing_daemon_is_not_the_replys_fault(monkeypatch):
    with FakeDocker(IMAGE_IS_THERE) as docker:
        monkeypatch.setenv("DOCKER_HOST", docker.host)
        result = judging(builtin_material, IMAGE)(CHECKER, as_reply(REFERENCE))
    assert result["status"] == "unchecked" and "Docker failed to run the sandbox" in result["reason"]
