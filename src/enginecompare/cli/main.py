"""Assembles the commands, and turns every failure into a message and an exit status."""

import atexit
import errno
import gc
import platform
import signal
import sys
import traceback
from importlib import import_module
from types import FrameType
from typing import Annotated

import typer

from enginecompare.base.console import note, steady_streams
from enginecompare.base.errors import EcError, InputError, MachineError
from enginecompare.base.version import __version__
from enginecompare.cli.output import report_failure

_COMMANDS = (
    "init", "run", "add-arm", "enlarge", "status", "fetch", "build-prompts", "serve", "capture", "score", "generate",
    "block-t", "block-l", "summarize", "show", "verify", "gate", "explain", "recipe", "freeze", "doctor",
    "selfcheck", "diff", "checkpoints", "make-reference", "prune",
)  # fmt: skip
_ON_WINDOWS = ("verify", "summarize", "gate")
_PATH_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)

# Plain help: drawing it with rich would double the time that `ec --help` takes.
app = typer.Typer(
    name="ec",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ec {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show the traceback of an error. Allowed after a command too.")
    ] = False,
) -> None:
    """What an engine, quantisation or setting costs in precision, throughput and long output.

    Start with `ec run`, which compares two real engines on this CPU in a few minutes. For a
    study of your own, start with `ec init`.
    """
    name = context.invoked_subcommand
    if platform.system() == "Windows" and name not in _ON_WINDOWS and not {"-h", "--help"} & set(sys.argv):
        raise MachineError(
            f"`ec {name}` needs Linux or macOS. On Windows, run it in WSL (`wsl --install`). These work here:"
            f" {', '.join(_ON_WINDOWS)}."
        )


for _name in _COMMANDS:
    app.command(_name)(import_module(f"{__package__}.{_name.replace('-', '_')}").command)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _explained(error: Exception) -> EcError:
    if isinstance(error, EcError):
        return error
    if isinstance(error, OSError):
        kind = InputError if error.errno in _PATH_ERRORS else MachineError
        return kind(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    return MachineError(f"Unexpected {type(error).__name__}: {error}. Run again with --debug to see where.")


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    steady_streams()
    # Looking for garbage among freshly loaded modules, often and again at the end, would cost a quarter of a start.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # A job that is cancelled, or whose terminal closes, cleans up as after Ctrl-C. Under nohup it goes on.
    for number in (one for one in signal.Signals if one.name in ("SIGTERM", "SIGHUP")):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        app(arguments, prog_name="ec")
    except SystemExit as ending:
        if ending.code == 130:
            note("Interrupted. What was finished is saved; the same command goes on from there.")
        raise
    except Exception as error:
        if "--debug" in sys.argv:
            note(traceback.format_exc())
        failure = _explained(error)
        report_failure(failure, as_json="--json" in arguments)
        sys.exit(failure.exit_status)
