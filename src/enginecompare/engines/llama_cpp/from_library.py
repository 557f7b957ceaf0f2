"""Full rows from the library that llama-server runs on."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import CaptureJob, Scorer
from enginecompare.engines.forward_steps import forward_steps
from enginecompare.libllama.rows import DecodeStep, LoadedModel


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
