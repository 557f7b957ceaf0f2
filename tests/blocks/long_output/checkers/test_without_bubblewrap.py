"""The container path against a stand-in for Docker, and a machine with no sandbox at all."""

import json

import pytest
from checker_support import judging
from docker_api import VERSION, FakeDocker

from enginecompare.blocks.long_output.checkers.code_files import as_reply
from enginecompare.blocks.long_output.checkers.sandbox import Limits
from enginecompare.blocks.long_output.checkers.sandbox_choice import find_sandbox
from enginecompare.blocks.long_output.known_answers import builtin_material, checks, code_task
from enginecompare.sources.images import pull_image

IMAGE = "python@sha256:" + "a" * 64
CHECKER, REFERENCE = code_task("stage0/small/code/double")


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


def scripted(container):
    """Reports as the runner would. It runs no code: a word in the reply says what happens."""
    code = container.files.get("/sandbox/double/__init__.py", b"")
    container.log(b'["started", "", ""]\n')
    if b"spin" in code:
        container.stopping.wait()
    if b"spin" in code or b"swell" in code:
        return 137
    outcome = "passed" if b"x * 2" in code else "failed"
    container.log(f'["{outcome}", "t", ""]\n["finished", "", ""]\n'.encode())
    return 0


@pytest.fixture
def docker(bare_machine, monkeypatch):
    with FakeDocker(scripted, pullable=[IMAGE]) as fake:
        monkeypatch.setenv("DOCKER_HOST", fake.host)
        yield fake


@pytest.mark.parametrize("image", [None, IMAGE])
def test_without_a_sandbox_nothing_runs(tmp_path, image):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    result = judging(builtin_material, image)(CHECKER, as_reply({"double/__init__.py": code}))
    assert (result["status"], result["passed"]) == ("unchecked", None) and not (tmp_path / "ran").exists()
    assert "apt-get install bubblewrap" in result["reason"] and "/" not in json.dumps(result)


def test_selfcheck_says_that_code_is_unchecked():
    last = list(checks())[-1]
    assert "unchecked" in last.name and last.failure() is None


def test_a_bubblewrap_that_is_refused_namespaces_is_quoted(tmp_path):
    script = '#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap 0.1 && exit\necho "bwrap: /a/b: denied" >&2; exit 1\n'
    (tmp_path / "bwrap").write_text(script)
    (tmp_path / "bwrap").chmod(0o755)
    assert "bubblewrap 0.1 did not start the tests (bwrap: …: denied)" in find_sandbox(None)


def test_a_missing_image_is_not_pulled(docker):
    assert "`ec fetch`" in find_sandbox(IMAGE) and not docker.images


def test_containers_are_confined_judged_and_removed(docker):
    pull_image(IMAGE)
    judge = judging(builtin_material, IMAGE, Limits(seconds=2, memory_bytes=10**8))
    results = [judge(CHECKER, f"```\n{code}\n```") for code in ("x * 2", "x", "spin", "swell")]
    verdicts = [(result["status"], result["limit"]) for result in results]
    assert verdicts == [("all_pass", None), ("fail", None), ("timeout", "time"), ("fail", "memory")]
    assert results[0]["sandbox"] == f"docker {VERSION}, {IMAGE}"
    # One trial of the sandbox, one run of the reference, and the replies.
    assert [container.removed for container in docker.containers] == [True] * 6

    last = docker.containers[-1]
    host = last.config["HostConfig"]
    wanted = {"NetworkMode": "none", "ReadonlyRootfs": True, "CapDrop": ["ALL"], "Memory": 10**8, "PidsLimit": 32}
    assert wanted.items() <= host.items() and last.config["User"] == "65534:65534"
    assert not host.get("Binds") and [(mount["Type"], mount["Source"]) for mount in host["Mounts"]] == [
        ("volume", None)
    ]
    assert {name.removeprefix("/sandbox/") for name in last.files} == {
        *REFERENCE,
        "tests/test_double.py",
        "run_hidden_tests.py",
    }


def test_a_failing_daemon_is_not_the_replys_fault(docker):
    docker.images.add(IMAGE)
    judge = judging(builtin_material, IMAGE)
    assert judge(CHECKER, as_reply(REFERENCE))["passed"] is True
    docker.images.clear()
    assert judge(CHECKER, as_reply(REFERENCE))["status"] == "unchecked"
