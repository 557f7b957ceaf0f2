"""The flags that several commands share."""

import math
import re
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from enginecompare.base.errors import InputError
from enginecompare.base.text import MAX_COUNT, parse_count, resolve_name, split_list
from enginecompare.runs.redo import Redo

if TYPE_CHECKING:
    from enginecompare.runs.run import Run
    from enginecompare.workflow.opening import RunChoice


def user_path(text: str) -> Path:
    """Also after `=`, where the shell leaves a tilde alone."""
    return Path(text).expanduser()


def count(text: str) -> int:
    try:
        value = parse_count(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if value < 1:
        raise typer.BadParameter("it must be 1 or more")
    if value > MAX_COUNT:
        raise typer.BadParameter(f"it must be {MAX_COUNT:,} or less")
    return value


def seconds(text: str) -> float:
    if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*(s|m|min|h)\s*", str(text), re.IGNORECASE)):
        raise typer.BadParameter(f"{text!r} is not a time with its unit, such as 90s, 10m or 1.5h")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600}[found[2][0].lower()]


def path_option(flag: str, metavar: str, help: str, envvar: str | None = None) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        flag, metavar=metavar, help=help, parser=user_path, envvar=envvar, show_default=False
    )
    return option


def count_option(flag: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(flag, metavar="N", help=help, parser=count)
    return option


RunFolder = Annotated[
    Path | None, path_option("--run", "DIR", "The run's folder. Default: results/<protocol>.", "EC_RUN")
]
ProtocolName = Annotated[
    str | None,
    typer.Option("--protocol", metavar="NAME|DIR", help="For a new run; the run remembers it. Default: quickstart-r2."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Everything = Annotated[bool, typer.Option("--all", help="Print every table, verdict and finding before the answer.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the plan. Nothing is downloaded, started, sent or written.")
]
CacheDir = Annotated[
    Path | None, path_option("--cache-dir", "DIR", "Where sources and derived checkpoints are kept (EC_CACHE_DIR).")
]
DataDir = Annotated[
    Path | None, path_option("--data-dir", "DIR", "Where rows, replies and logs are kept (EC_DATA_DIR).")
]
Port = Annotated[
    int | None,
    typer.Option(
        "--port", metavar="N", help="Where launched servers listen (EC_PORT). Default: 8001, or any free one."
    ),
]
ApiKeyFile = Annotated[
    Path | None,
    path_option("--api-key-file", "FILE", "The server's key (EC_API_KEY_FILE, or the key itself in EC_API_KEY)."),
]
Jobs = Annotated[int | None, count_option("--jobs", "Windows scored at once. Default: the number of cores, at most 8.")]
TimeLimit = Annotated[
    float | None,
    typer.Option(
        "--time-limit", metavar="TIME", parser=seconds, help="End a sample at the last look that fits, as in 10m."
    ),
]
SearchLimit = Annotated[
    float | None,
    typer.Option("--time-limit", metavar="TIME", parser=seconds, help="Begin no trial after this long, as in 10m."),
]
Text = Annotated[
    Path | None, path_option("--text", "PATH", "Text or conversations to score: a file, a folder, or hf:OWNER/DATASET.")
]
Field = Annotated[str | None, typer.Option("--field", metavar="NAME", help="The field or column that holds the text.")]
DiscardRows = Annotated[
    bool, typer.Option("--discard-rows", help="Score each window as it arrives and delete its rows.")
]
RedoChoice = Annotated[
    Redo,
    typer.Option(
        "--redo",
        metavar="WHAT",
        case_sensitive=False,
        help="Measure again: `stale`; `failed`, which takes in stale; or `all`.",
    ),
]
ServedArm = Annotated[
    str | None, typer.Argument(metavar="ARM", help="Its server is used if it runs, and else started and stopped.")
]
BaseUrl = Annotated[
    str | None,
    typer.Option("--base-url", metavar="URL", help="A server that is already running. URL#MODEL names its model."),
]
Label = Annotated[str | None, typer.Option("--label", metavar="NAME", help="With --base-url: its name in the results.")]
Model = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="The model's name in requests. Default: the server's only one."),
]
Out = Annotated[Path | None, path_option("--out", "FILE", "Write the receipt here instead of into the run.")]
MaxTokens = Annotated[
    int | None, count_option("--max-tokens", "Override the length of replies. The run becomes exploratory.")
]
IdleTimeout = Annotated[
    float | None,
    typer.Option(
        "--idle-timeout", metavar="SECONDS", min=0.001, max=1e9, help="Override how long a stream may be silent."
    ),
]
NoProbe = Annotated[
    bool, typer.Option("--no-probe", help="Do not send the short requests that find the server's dialect.")
]


def choose(folder: Path | None, protocol: str | None, **settings: object) -> "RunChoice":
    from enginecompare.workflow.opening import RunChoice

    return RunChoice(folder, protocol, settings)


def default_jobs(jobs: int | None) -> int:
    from enginecompare.engines import options

    return jobs or options.default_jobs()


def run_for(choice: "RunChoice", dry_run: bool) -> AbstractContextManager["Run"]:
    """The run to work in; for a dry run, with no lock and nothing written."""
    from enginecompare.workflow.opening import open_run, planned_run

    return nullcontext(planned_run(choice)) if dry_run else open_run(choice)


def names(values: Sequence[str] | None) -> tuple[str, ...]:
    """From a flag that may be repeated, or hold a list."""
    return tuple(dict.fromkeys(name for value in values or () for name in split_list(value)))


def counts(flag: str, values: Sequence[str] | None) -> tuple[int, ...]:
    try:
        return tuple(dict.fromkeys(map(parse_count, names(values))))
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None


def windows(given: str | None) -> int | Literal["all"] | None:
    try:
        return None if given is None else "all" if given.lower() == "all" else count(given)
    except typer.BadParameter as error:
        raise InputError(f"--windows: {error}.") from None


def named_paths(flag: str, values: Sequence[str] | None) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for value in values or ():
        name, _, path = value.partition("=")
        if not path or name.strip() in paths:
            raise InputError(f"{flag} takes NAME=PATH, with each name once; found {value!r}.")
        paths[name.strip()] = user_path(path)
    return paths


def target_label(arm: str | None, base_url: str | None, label: str | None) -> str:
    chosen = arm or label
    if not chosen or (arm and label) or (label and not base_url):
        raise InputError("Name an arm, or give --base-url with --label.")
    return chosen


def size(given: str | None) -> str | None:
    """As it was typed, which is how the protocol shows it."""
    if given is not None and not re.fullmatch(r"\d+(\.\d+)? ?[kmgt]i?b", given.strip(), re.IGNORECASE):
        raise InputError(f"--max-size takes a size with its unit, such as 100MB, 4.5GB or 8GiB, and not {given!r}.")
    return given and given.strip()


def margins(given: list[str] | None) -> dict[str, float]:
    from enginecompare.protocol.model import Margins

    values = {}
    for text in given or ():
        if not (found := re.fullmatch(r"\s*([\w-]+)\s*=\s*(\d*\.?\d+(?:e-?\d+)?)\s*(%?)\s*", text)):
            raise InputError(f"--margin takes a name and a number, such as kl=0.05 or top1=2%, and not {text!r}.")
        name = resolve_name("margin", found[1].replace("-", ""), Margins.model_fields)
        values[name] = float(found[2]) / (100 if found[3] else 1)
        if (found[3] and name in ("kl", "nll")) or (values[name] >= 1 and name not in ("kl", "nll", "length")):
            unit = "is in nats" if name in ("kl", "nll") else "is a share, such as 0.02 or 2%"
            raise InputError(f"--margin {text}: that margin {unit}.")
    return values


def deadline(limit: float | None) -> float:
    """By `time.monotonic`."""
    return math.inf if limit is None else time.monotonic() + limit
