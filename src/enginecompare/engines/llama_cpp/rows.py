"""Full rows from llama.cpp's library, and the check that they are those of its server."""

import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import printable
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import CaptureJob, Scorer, forward_steps
from enginecompare.engines.failures import ArmFailed, WillNotStart
from enginecompare.engines.http import call
from enginecompare.engines.llama_cpp.over_http import CompletionScorer
from enginecompare.engines.processes import ProcessServer, end_marked
from enginecompare.libllama.load_log import LoadLog
from enginecompare.libllama.process import DecodeStep, LoadedModel


class LibraryScorer(Scorer):
    """While one window of a pass is stored and scored, the library has begun on the next."""

    def __init__(self, model: LoadedModel, shape: str, facts: Json) -> None:
        self._model, self._shape, self._facts = model, shape, facts
        self._coming: deque[Window] = deque()
        self._blocks: Iterator[Array] = iter(())

    def facts(self) -> Json:
        return self._facts

    def begin(self, job: CaptureJob) -> None:
        self._start(job.windows)

    def _start(self, windows: Sequence[Window]) -> None:
        context = self._model.settings.context
        for window in windows:
            window.require_vocabulary(self._model.vocab)
            if len(window.tokens) > context:
                raise InputError(
                    f"Window {window.id} has {len(window.tokens)} tokens, but a slot holds {context}. Raise ctx-size."
                )
        self._coming = deque(windows)
        self._blocks = self._model.blocks(chain.from_iterable(map(self._steps, windows)))

    def _steps(self, window: Window) -> Iterator[DecodeStep]:
        position, end = 0, int(window.rows[-1]) + 1
        for tokens, scored in forward_steps(window, self._shape, self._model.step_tokens):
            if position < end:
                yield DecodeStep(position, tokens[: end - position].tolist(), scored.tolist())
            position += len(tokens)

    def rows(self, window: Window) -> Iterator[Array]:
        if not self._coming or self._coming[0] is not window:
            self._start([window])
        # If this window is left unfinished, nothing is coming, and the next starts afresh.
        later, self._coming = self._coming, deque()
        later.popleft()
        due = len(window.rows)
        while due:
            if len(block := next(self._blocks)):
                due -= len(block)
                yield block
        self._coming = later


# A public text, since the server logs it. Its start is one pass, and each of its last tokens another.
_PROBE = (
    "The ferry leaves at 7:45 and takes about an hour, unless the wind is from the north. On board there is a small"
    " kitchen, which sells soup, bread and coffee, and from the upper deck one can often see seals on the rocks."
)
_PROBE_TOKENS, _PROBE_ROWS, _TOP = 48, 4, 20
# The same build with the same settings agrees to 1e-6. A cache of 8 bits for one of 16 is off by about 0.01.
_TOLERANCE_NATS, _TIMES_ITS_NOISE = 5e-4, 4
_LOG_LINES_SHOWN = 8


@dataclass(frozen=True)
class ServerRows:
    """A few rows of the real server, and how it had loaded the model."""

    window: Window
    logprobs: list[dict[int, float]]
    noise: float
    """How far it lies from itself, when it is asked again."""
    log: LoadLog

    @classmethod
    def of(cls, server: ProcessServer) -> "ServerRows":
        """The server runs only for this, and for nobody else: it has a key of its own."""
        key, work = secrets.token_hex(16), server.setup.work
        server = replace(server, command=[*server.command, "--api-key", key])
        end_marked(work)
        handle = server.start()
        try:
            _wait_for(server, handle)
            endpoint = replace(server.endpoint, key=key, model=server.setup.name)
            tokens = np.resize(call(endpoint, "/tokenize", {"content": _PROBE})["tokens"], _PROBE_TOKENS)
            window = Window("check", tokens, np.arange(_PROBE_TOKENS - _PROBE_ROWS, _PROBE_TOKENS) - 1)
            first, second = (CompletionScorer(endpoint, "decode").top_logprobs(window, _TOP) for _ in range(2))
            noise = max(_gap(one, other) for one, other in zip(first, second, strict=True))
        finally:
            server.stop(handle)
        return cls(window, first, noise, LoadLog(server.log(handle)))

    def require_same(self, model: LoadedModel, rows: Array) -> None:
        """`rows` are the library's, of this window."""
        if (ours := model.log.gpu_bytes) != (theirs := self.log.gpu_bytes):
            sizes = (", ".join(f"{size:,} bytes on {name}" for name, size in one.items()) for one in (ours, theirs))
            raise _unlike("it has {} where the server has {}".format(*(one or "nothing on a GPU" for one in sizes)))
        gap = max(_gap(theirs, dict(enumerate(row))) for theirs, row in zip(self.logprobs, rows, strict=True))
        if not gap <= max(_TOLERANCE_NATS, _TIMES_ITS_NOISE * self.noise):
            raise _unlike(f"its log-probs are {gap:.2g} nats off")


def _gap(theirs: dict[int, float], ours: dict[int, float]) -> float:
    """Logits are log-probs but for a constant, which is taken out."""
    gaps = np.array([value - ours[token] for token, value in theirs.items() if token in ours and value > -np.inf])
    return float(np.abs(gaps - gaps.mean()).mean()) if len(gaps) > 1 else np.inf


def _unlike(how: str) -> ArmFailed:
    return ArmFailed(
        f"llama.cpp's library does not give the rows of its server, so none are taken: {how}. Judge this arm by the"
        " text that it generates, with `ec init --generated`, or try another build.",
        "its library does not give the rows of its server",
    )


def _wait_for(server: ProcessServer, handle: Json) -> None:
    deadline = time.monotonic() + server.setup.arm.ready_timeout_s
    while not server.is_ready(handle):
        if reason := server.failure(handle) or ("it was not ready in time" if time.monotonic() > deadline else None):
            lines = [printable(line) for line in server.log(handle).splitlines()[-_LOG_LINES_SHOWN:]]
            message = f"The server of arm {server.setup.name} did not start: {reason}. Its log ends:"
            raise WillNotStart("\n  ".join([message, *lines]), "its server did not start")
        time.sleep(0.02)
