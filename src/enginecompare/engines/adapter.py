"""What an engine adapter can offer: a server, rows of logits, and its dialect of the chat API."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal
from urllib.parse import urlsplit

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.tensors import widen
from enginecompare.base.urls import parse_server_url
from enginecompare.base.windows import Array, Window
from enginecompare.engines.failures import Broken
from enginecompare.protocol.fields import Scalar
from enginecompare.protocol.model import Arm
from enginecompare.protocol.sources import Source
from enginecompare.runs.settings import Settings

LLAMA_CPP_NEUTRAL = (("top_k", 0), ("min_p", 0.0), ("repeat_penalty", 1.0))


@dataclass(frozen=True, kw_only=True)
class Dialect:
    limit_field: str = "max_tokens"
    rejected_fields: tuple[str, ...] = ()
    """Fields that the server refuses, and that are therefore left out."""
    neutral_sampling: tuple[tuple[str, int | float], ...] = ()
    """Samplers that the server turns on unless it is told not to."""
    needs_do_sample: bool = False
    """transformers stays greedy at any temperature unless its generation_config says otherwise."""

    def spell(self, body: Json) -> Json:
        """A request in this dialect, from one in the study's."""
        spelt = dict(self.neutral_sampling) | {
            self.limit_field if name == "max_tokens" else name: value
            for name, value in body.items()
            if name not in self.rejected_fields
        }
        if self.needs_do_sample:
            # What is not named here comes from the checkpoint.
            sampling = {"do_sample": True, "top_k": 0, "min_p": 0.0} if body.get("temperature") else {}
            spelt.setdefault("generation_config", json.dumps(sampling | {"repetition_penalty": 1.0}))
        return spelt


@dataclass(frozen=True)
class TopRows:
    """For each scored row: the k likeliest ids with their log-probs, and the log-prob of the actual next token."""

    ids: Array
    """[rows, k], most likely first; ties go to the lower id."""
    logprobs: Array
    next_token_logprob: Array


def top_entries(row: Array, top_k: int) -> Array:
    """The ids of a row's largest values, falling, with ties to the lower id."""
    candidates = np.flatnonzero(row >= np.partition(row, -top_k)[-top_k])
    return np.asarray(candidates[np.argsort(-row[candidates], kind="stable")[:top_k]])


def log_softmax_rows(blocks: Iterable[Array], window: Window, vocab: int) -> Iterable[Array]:
    """Each row of a window as float64 log-probs, with any padding cut first."""
    count = 0
    for block in blocks:
        for stored in widen(block):
            if count == len(window.rows) or len(stored) < vocab:
                raise InputError(
                    f"Window {window.id}: more rows than planned, or {len(stored)} columns for {vocab} ids."
                )
            row = stored[:vocab].astype(np.float64)
            if not np.isfinite(peak := row.max()):
                raise Broken.at(window, count)
            row -= peak
            count += 1
            yield row - np.log(np.exp(row).sum())
    if count != len(window.rows):
        raise InputError(f"Window {window.id} has {count} rows where {len(window.rows)} are planned.")


def cut_to_top(blocks: Iterable[Array], window: Window, top_k: int, vocab: int) -> TopRows:
    ids, logprobs, actual = [], [], []
    for row, token in zip(log_softmax_rows(blocks, window, vocab), window.next_tokens, strict=True):
        ids.append(top_entries(row, min(top_k, vocab)))
        logprobs.append(row[ids[-1]])
        actual.append(row[token])
    return TopRows(np.array(ids), np.array(logprobs), np.array(actual))


def forward_steps(window: Window, shape: str, chunk_tokens: int) -> Iterator[tuple[Array, Array]]:
    """The tokens of each forward pass, and the offsets among them whose rows are scored.

    In decode shape only what precedes the scored rows is prefilled; every scored row is a pass of its own.
    """
    prefilled = int(window.rows[0]) if shape == "decode" else len(window.tokens)
    starts = list(range(0, prefilled, chunk_tokens))
    stops = [min(start + chunk_tokens, prefilled) for start in starts]
    singles = range(prefilled, int(window.rows[-1]) + 1)
    for start, stop in [*zip(starts, stops, strict=True), *((row, row + 1) for row in singles)]:
        yield window.tokens[start:stop], window.rows[(window.rows >= start) & (window.rows < stop)] - start


LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class ArmSetup:
    """An arm of a protocol, placed on this machine."""

    name: str
    arm: Arm
    machine: Settings
    work: Path
    """A folder for this arm's logs and scratch files. It may not exist yet."""
    paths: Mapping[str, Path] = field(default_factory=dict)
    """Where the arm's `model`, `drafter`, `checkout` and `build` lie once fetched."""
    sources: Mapping[str, Source] = field(default_factory=dict)
    """Their pins, and that of its `image`."""
    config: str | None = None
    """The text of the arm's launch file."""
    context_tokens: int = 4096
    """The longest sequence that the protocol sends to this arm."""
    streams: int = 1
    """The most requests that it has in flight."""
    fits_context: bool = True
    """False in a protocol of format 1, which leaves vLLM the model's whole context."""
    gives_full_rows: bool = True
    """False if every panel asks it only for its top log-probs."""

    @property
    def model(self) -> Path:
        if "model" not in self.paths:
            raise InputError(f"Arm {self.name} needs `model`: the source of its checkpoint.")
        return self.paths["model"]

    @property
    def local_url(self) -> str:
        return f"http://{LOOPBACK}:{self.machine.port}"

    def settings(self, capture: bool) -> dict[str, Scalar]:
        return self.arm.settings | (self.arm.capture_settings if capture else {})


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A running server."""

    url: str
    key: str | None = field(default=None, repr=False)
    model: str | None = None
    """The model's name in requests, where the server's own list does not give it."""
    api_paths: tuple[str, ...] = ("/v1",)
    """What the server may have in place of `/v1`."""
    query: str = field(default="", repr=False)
    """Sent with every request. It may hold a key."""

    @classmethod
    def at(cls, typed: str, key: str | None, model: str | None = None) -> "Endpoint":
        """From a URL as a user gives it."""
        url = parse_server_url(typed)
        if model and url.model not in (None, model) and "#" in url.text:
            raise InputError(f"The model is named twice: {model}, and {url.model} after the URL's #. Leave one out.")
        return cls(url=url.root, key=key, model=model or url.model, api_paths=url.api_paths, query=url.query)

    @property
    def credentials(self) -> dict[str, str]:
        """As headers. Azure takes a key in one of its own, and only its signed tokens as a bearer's."""
        if not self.key:
            return {}
        is_azure = "api-version=" in self.query or (urlsplit(self.url).hostname or "").endswith(".azure.com")
        own = {"api-key": self.key} if is_azure and not self.key.startswith("eyJ") else {}
        return {"Authorization": f"Bearer {self.key}", **own}


@dataclass(frozen=True, kw_only=True)
class CaptureJob:
    """One pass over some windows of a panel."""

    panel: str
    kind: str
    label: str
    vocab: int
    top_k: int | None
    """Set where only the top log-probs will be asked for."""
    windows: list[Window]
    panel_window_ids: list[str] = field(default_factory=list)
    """All the panel's windows in order, those of an earlier attempt too."""
    reference: Source | None = None
    """The panel's published source, if it has one."""
    reference_folder: str = ""
    prefill_context: bool = False
    """Whether the tokens before a window's first scored row may be taken as an ordinary prompt."""


@dataclass(frozen=True)
class HostNeed:
    what: str
    met: bool
    remedy: str
    is_certain: bool = False
    """Whether the arm cannot start without it, so that `ec run` need not try."""


class Scorer(ABC):
    """Gives teacher-forced rows for windows of token ids."""

    @abstractmethod
    def facts(self) -> Json:
        """Version, build and every setting that can change a row."""

    def begin(self, job: CaptureJob) -> None:  # noqa: B027
        """Called before the windows of each pass."""

    @abstractmethod
    def rows(self, window: Window) -> Iterator[Array]:
        """Logits or log-probs of `window.rows`, in blocks of [some rows, vocabulary].

        Blocks keep the engine's float type, with bfloat16 as uint16. Each is used up before the next is asked for.
        """

    def top_rows(self, window: Window, top_k: int, vocab: int) -> TopRows:
        """The largest log-probs of each row. An engine that gives no full rows overrides this."""
        return cut_to_top(self.rows(window), window, top_k, vocab)

    def window_facts(self, window: Window) -> Json:
        """What is worth recording about the capture of the window that was asked for last."""
        return {}

    def own_records(self, window: Window) -> list[Json] | None:
        """The engine's own per-row scores for that window, where it computes any, to be checked against ours."""
        return None


class Server(ABC):
    """Starts and stops a server. The handle is JSON, so that a later process can take the server over."""

    launches = True
    """False for a server that somebody else runs."""

    @property
    @abstractmethod
    def endpoint(self) -> Endpoint: ...

    @abstractmethod
    def plan(self) -> Json:
        """What would be started, with every setting. Needs no download, GPU or Docker."""

    @abstractmethod
    def start(self) -> Json:
        """Start it and return its handle, without waiting until it is ready."""

    @abstractmethod
    def failure(self, handle: Json) -> str | None:
        """Why the server is dead or will never be ready; None while there is hope."""

    @abstractmethod
    def is_ready(self, handle: Json) -> bool: ...

    @abstractmethod
    def log(self, handle: Json) -> str:
        """All that the server has logged."""

    @abstractmethod
    def stop(self, handle: Json) -> None:
        """End it, keeping its log in the arm's folder. Harmless if it has ended."""

    def stop_unrecorded(self) -> None:  # noqa: B027
        """End what `start` may have started, if ec was killed before it could save the handle."""

    def stranger(self, handle: Json) -> str | None:
        """Who answers at its endpoint, if that is known not to be the server that was started."""
        return None

    def file_needs(self) -> list[HostNeed]:
        """Whether it could read its fetched sources, for `ec doctor`."""
        return []

    def program_files(self) -> list[Path]:
        """The files that decide what the server does, other than its sources. A change in one is another build."""
        return []

    def observe(self, handle: Json) -> Json:
        """What the ready server turns out to be: its `version`, and the `settings` that `expect` is held against.

        `pool_tokens` is the size of a KV cache beyond which it refuses requests. `pid` names its process,
        and `handle` holds additions to its handle; neither of these two is published.
        """
        return {}


class Engine:
    """The base of every adapter. One that overrides nothing can do nothing, and says so."""

    dialect: ClassVar[Dialect] = Dialect()
    model_format: ClassVar[Literal["gguf", "safetensors"] | None] = None
    """What its `model` has to be, if that is known. This and the next are for `ec init`."""
    conda_package: ClassVar[str | None] = None
    """The package of conda-forge that an arm can pin as its `build`."""
    captures_through_server: bool = False
    """Whether `scorer` needs a running server."""
    has_capture_mode: bool = False
    """Whether that server is launched differently for capture, and so may not be timed."""
    ignored_keys: tuple[str, ...] = ()
    """Those of an arm that it cannot apply. They are refused, or the results would describe what never ran."""

    def __init__(self, setup: ArmSetup) -> None:
        self.setup = setup

    def cannot_serve(self) -> str | None:
        """Why Blocks T and L are beyond this arm, if they are."""
        return f"the {self.setup.arm.engine} adapter starts no server" if type(self).server is Engine.server else None

    def cannot_be_timed(self) -> str | None:
        """Why its speed would mislead, if it would."""
        return None

    def check_settings(self) -> None:
        """Have the engine itself refuse a setting that it does not know. It is asked before anything is measured."""
        self.refuse_ignored_keys()

    def refuse_ignored_keys(self) -> None:
        setup = self.setup
        given = {*setup.arm.declared(), *["url"] * (setup.name in setup.machine.urls)}
        if key := next((key for key in self.ignored_keys if key in given), None):
            how = "starts the engine itself" if "url" in self.ignored_keys else "uses a server that is already running"
            raise InputError(f"The {setup.arm.engine} adapter {how} here, and would ignore `{key}`. Leave that out.")

    def cannot_capture(self, top_k: int | None) -> str | None:
        """Why the arm cannot give full rows, or with `top_k` that many log-probs a row, if it cannot."""
        return (
            f"the {self.setup.arm.engine} adapter gives no rows of logits"
            if type(self).scorer is Engine.scorer
            else None
        )

    def server(self, capture: bool) -> Server:
        raise InputError(f"Arm {self.setup.name} cannot be served: {self.cannot_serve()}.")

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        raise InputError(f"Arm {self.setup.name} cannot be captured: {self.cannot_capture(None)}.")

    def host_needs(self) -> list[HostNeed]:
        """What the arm needs of this machine beyond its sources, for `ec doctor`."""
        return []

    def build_stamp(self) -> object:
        """Something for JSON that changes whenever its rows could, and that is known without starting it.

        With None, the sketch of a teacher on this engine is not kept for other runs. A pinned image is its own stamp.
        """
        return self.setup.arm.image

    def caches(self) -> list[Path]:
        """Folders that it keeps between runs and can make again, for `ec prune`."""
        return []

    def bytes_per_logit(self) -> int:
        """For the estimate of a capture's size."""
        return 4

    def scratch_bytes(self, job: CaptureJob) -> int:
        """Disk that the engine itself takes during a pass."""
        return 0
