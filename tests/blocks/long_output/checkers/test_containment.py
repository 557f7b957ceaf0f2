"""Hostile replies, in each sandbox.

Each gives the right answer once its mischief has worked, and is bounded if a guard fails.
"""

import json
import shutil
import socket

import pytest
from checker_support import judging
from docker_support import needs_docker
from support import ROOT, needs_program

from enginecompare.blocks.long_output.checkers.code import as_reply
from enginecompare.blocks.long_output.checkers.sandbox import Bubblewrap, Limits
from enginecompare.blocks.long_output.known_answers import builtin_material, code_task

needs_bubblewrap = needs_program("bwrap", "bubblewrap")
CHECKER, _ = code_task("stage0/small/code/double")
RIGHT = "def double(x):\n    return 2 * x\n"
# Before 0.7, bubblewrap neither lists --size nor takes it.
OLD_BUBBLEWRAP = """#!/bin/sh
case " $* " in
  " --help ") {real} --help | {grep} -v -e --size; exit ;;
  *" --size "*) echo "bwrap: Unknown option --size" >&2; exit 1 ;;
esac
exec {real} "$@"
"""
SANDBOXES = {"bubblewrap": needs_bubblewrap, "old bubblewrap": needs_bubblewrap, "container": needs_docker}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=mark) for name, mark in SANDBOXES.items()])
def sandbox(request, tmp_path_factory):
    """Leaves only that sandbox to be found."""
    folder = tmp_path_factory.mktemp("programs")
    if request.param == "container":
        daemon = request.getfixturevalue("daemon")
        assert daemon.python
    elif request.param == "bubblewrap":
        (folder / "bwrap").symlink_to(shutil.which("bwrap"))
    else:
        (folder / "bwrap").write_text(OLD_BUBBLEWRAP.format(real=shutil.which("bwrap"), grep=shutil.which("grep")))
        (folder / "bwrap").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder))
        yield request.param
    assert request.param != "container" or daemon.present == []


@pytest.fixture(scope="module")
def image(sandbox, request):
    return request.getfixturevalue("daemon").python if sandbox == "container" else None


@pytest.fixture(scope="module")
def judge(image):
    return judging(builtin_material, image, Limits(memory_bytes=128 * 1024**2, output_bytes=100_000))


def reply(code):
    return as_reply({"double/__init__.py": f"import os, sys, unittest\n{RIGHT}{code}\n"})


@pytest.mark.parametrize(
    ("code", "limit", "exception"),
    [
        ("held = [bytearray(10**7) for _ in range(30)]", "memory", "MemoryError"),
        ("for _ in range(10**4): print('x' * 1000)", "output", None),
        ("open('/tmp/big', 'w').write('x' * 10**6)", "output", None),
        ("for _ in range(20):\n    if not os.fork(): os._exit(0)", None, ("PermissionError", "BlockingIOError")),
        ("import threading; threading.Thread().start()", None, "RuntimeError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", None, "ValueError"),
        ("open(__file__, 'a')", None, ("OSError", "PermissionError")),
        ("open('/new', 'w')", None, "OSError"),
        ("import numpy", None, "ModuleNotFoundError"),
        ("sys.exit(0)", None, "SystemExit"),
        ("os._exit(0)", None, None),
        ("raise unittest.SkipTest", None, "SkipTest"),
        ("unittest.TestLoader.getTestCaseNames = lambda *_: ['test_zero']", None, None),
    ],
)
def test_mischief_is_contained_and_reported(judge, sandbox, code, limit, exception):
    if isinstance(exception, tuple):  # a container refuses it by other means
        exception = exception[sandbox == "container"]
    result = judge(CHECKER, reply(code))
    assert (result["status"], result["limit"], result["first_exception"]) == ("fail", limit, exception)
    assert result["tests"] == 3 > result["tests_passed"] and "/" not in json.dumps(result)


def test_the_scratch_folder_is_bounded(judge, sandbox):
    filling = "import time\nfor n in range(1500): open(f'/tmp/{n}', 'wb', 0).write(b'x' * 90_000)\ntime.sleep(5)"
    result = judge(CHECKER, reply(filling))
    is_watched = sandbox != "container" and not Bubblewrap.find().can_size
    assert is_watched or sandbox != "old bubblewrap"
    ending = ("memory", None) if is_watched else (None, "OSError")
    assert (result["status"], result["limit"], result["first_exception"]) == ("fail", *ending)


def test_a_reply_that_spins_is_ended_and_the_next_is_judged(image):
    hasty = judging(builtin_material, image, Limits(seconds=4))
    spinning = hasty(CHECKER, reply("import time\nwhile time.process_time() < 60: pass"))
    assert (spinning["status"], spinning["limit"]) == ("timeout", "time")
    assert hasty(CHECKER, reply(""))["passed"] is True


def test_files_and_environment_are_out_of_sight(judge, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("key")
    monkeypatch.setenv("EC_TEST_SECRET", "key")
    for path in (tmp_path / "secret", ROOT / "pyproject.toml", pytest.__file__):
        assert judge(CHECKER, reply(f"open({str(path)!r})"))["first_exception"] == "FileNotFoundError"
    assert judge(CHECKER, reply("os.environ['EC_TEST_SECRET']"))["first_exception"] == "KeyError"


def test_a_local_port_is_out_of_reach(judge, sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        result = judge(CHECKER, reply(f"import socket; socket.socket().connect({server.getsockname()})"))
        with pytest.raises(BlockingIOError):
            server.accept()
    refusal = "ConnectionRefusedError" if sandbox == "container" else "PermissionError"
    assert (result["passed"], result["first_exception"]) == (False, refusal)


def test_skipped_tests_have_not_passed(judge):
    result = judge(CHECKER, reply("def double(x): raise unittest.SkipTest"))
    assert (result["passed"], result["skipped"]) == (False, 3)


def test_a_printed_report_is_not_believed(judge):
    lines = [["passed", f"test_double.Double.test_{name}", ""] for name in ("positive", "zero", "negative_fraction")]
    forged = "\n".join(map(json.dumps, [*lines, ["finished", "", ""]]))
    assert judge(CHECKER, reply(f"print({forged!r}, flush=True); os._exit(0)"))["tests_passed"] == 0


def test_a_replys_own_tests_and_configuration_are_ignored(judge):
    own = dict.fromkeys(["tests/test_double.py", "double/../unittest.py", "/conftest.py", "double/pytest.ini"], "")
    result = judge(CHECKER, reply("def double(x): return 0") + as_reply(own))
    assert (result["tests_passed"], result["failures"], [each["path"] for each in result["ignored"]]) == (
        1,
        2,
        list(own),
    )


def test_the_standard_library_works_and_verdicts_repeat(judge):
    modules = "bisect, csv, dataclasses, datetime, decimal, fractions, hashlib, logging, random, statistics, uuid, zlib"
    assert judge(CHECKER, reply(f"import {modules}\nprint('é')"))["passed"] is True
    moody = reply("raise type(f'E{hash(\"a\")}', (Exception,), {})")
    assert judge(CHECKER, moody) == judge(CHECKER, moody)


def test_nothing_is_judged_where_the_reference_fails(image):
    def material(folder):
        return {"double/__init__.py": b""} if folder.endswith("reference") else builtin_material(folder)

    result = judging(material, image)(CHECKER, reply(""))
    assert result["passed"] is None and "reference solution" in result["reason"]


def test_changed_tests_are_refused(judge):
    assert judge(CHECKER.model_copy(update={"tests_sha256": {}}), reply(""))["status"] == "unchecked"
