"""Runs `ec` in a process forked from one that has already imported it, which saves about two seconds a command."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "warm_start"])


def _become_ec(arguments, folder, env, streams):
    from enginecompare.cli.main import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    sys.argv = ["ec", *arguments]
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    main()


def _start_server():
    """The server finds `warm_start` by the variable alone: it does not inherit this process's `sys.path`."""
    from multiprocessing import forkserver
    from unittest.mock import patch

    with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent), OPENBLAS_NUM_THREADS="1"):
        forkserver.ensure_running()


def run_forked(arguments, folder, env):
    """The exit status, standard output and standard error."""
    _start_server()
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        process = _CONTEXT.Process(target=_become_ec, args=(arguments, folder, env, [out.name, err.name]))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        return process.exitcode, Path(out.name).read_text(), Path(err.name).read_text()
