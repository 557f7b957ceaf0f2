"""The commands of docs/examples/gate.yml and bisect.sh, on a scripted engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "docs/examples"
SERVER = """#!{python}
import sys
from scripted_server import ScriptedServer, steady

def looping(call):
    call.delta(content=" over and" * 96)
    call.finish_reply("length", prompt_tokens=9, completion_tokens=192)

server = ScriptedServer(looping if {loops} else steady(0.005, {gap_s}), int(sys.argv[-1]))
server.in_every_event = {{"system_fingerprint": "{version}"}}
server.serve_forever()
"""


def write_server(folder, version, *, loops=False, gap_s=0):
    folder.mkdir(exist_ok=True)
    (folder / "serve").write_text(SERVER.format(python=sys.executable, loops=loops, version=version, gap_s=gap_s))
    (folder / "serve").chmod(0o755)


def shell(ec, script, folder, **env):
    env = ec.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TMPDIR": str(ec.folder)} | env
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_workflow_is_green_when_nothing_changed(ec):
    for name in ("old", "new"):
        write_server(ec.folder / name, f"{name}-build", gap_s=0.0005)
    lines = (EXAMPLES / "gate.yml").read_text().splitlines()
    commands = [line.partition("- run: ")[2] for line in lines if "- run: ec " in line]
    shell(ec, "\n".join(commands), ec.folder, GITHUB_STEP_SUMMARY="summary.md")
    summary = (ec.folder / "summary.md").read_text()
    assert len(commands) == 3 and 'failures="0" errors="0"' in (ec.folder / "gate.xml").read_text()
    assert "| old | old-build |" in summary and "| new | new-build |" in summary and "| scripted |" in summary


def test_bisecting_finds_the_commit_that_loops_and_skips_one_that_does_not_build(ec):
    repository = ec.folder / "engine"
    write_server(ec.folder / "good", "v0")
    who = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    git = who | {"GIT_CONFIG_GLOBAL": os.devnull, "INIT_FLAGS": "--blocks l"}
    for number in range(7):
        write_server(repository, f"v{number}", loops=number >= 5)
        (repository / "build").write_text(f"exit {int(number == 3)}")
        shell(ec, f"git init -q; git add .; git commit -qm v{number}", repository, **git)
    arms = f"'{ec.folder}/good/serve --port {{port}}' '{repository}/serve --port {{port}}'"
    script = f"git bisect start HEAD HEAD~6; git bisect run {EXAMPLES}/bisect.sh 'sh build' {arms}; git bisect log"
    log = shell(ec, script, repository, **git).splitlines()
    marks = {line.split()[-1]: line[2:].partition(":")[0] for line in log if line.startswith("# ")}
    assert (marks["v3"], marks["v4"], marks["v5"]) == ("skip", "good", "first bad commit")
