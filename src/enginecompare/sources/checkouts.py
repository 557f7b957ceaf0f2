"""Git checkouts of engines whose launchers are scripts."""

import os
import shutil
import subprocess
from pathlib import Path

from enginecompare.base.errors import InputError, MachineError
from enginecompare.protocol.sources import GitSource


def git(*arguments: str | Path) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], capture_output=True, text=True, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        )
    except FileNotFoundError:
        raise MachineError("git is not installed; it is needed for the engine's checkout.") from None
    if done.returncode:
        raise MachineError(f"`git {' '.join(map(str, arguments))}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def clone(source: GitSource, folder: Path) -> None:
    if folder.is_dir():
        return
    partial = folder.with_name(f".{folder.name}.cloning")
    shutil.rmtree(partial, ignore_errors=True)
    git(
        "clone",
        "--quiet",
        "--depth=1",
        "--config=core.autocrlf=false",
        f"--branch={source.tag}",
        "--",
        source.url,
        partial,
    )
    partial.rename(folder)


def checked_commit(source: GitSource, folder: Path) -> str:
    commit = git("-C", folder, "rev-parse", "HEAD")
    expected = source.commit or git("-C", folder, "rev-parse", "--verify", f"refs/tags/{source.tag}^{{commit}}")
    if not commit.startswith(expected):
        raise InputError(f"{folder} is at commit {commit[:12]}, but the protocol pins {source.tag} ({expected[:12]}).")
    return commit
