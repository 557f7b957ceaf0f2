"""Finds the registered prompts in each step and hands them their logits. No failure here reaches vLLM."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .batches import Chunk, LogitsFunction, RunnerStep
from .dump import Dump
from .exchange import EVENTS_FILE, TicketFiles, append_line, entry_path, prompt_sha256


class Recorder:
    def __init__(self, registry: Path, out: Path) -> None:
        self.registry, self.out = registry, out
        self._dumps: dict[str, Dump | None] = {}
        """By request, until its final chunk; None for a request that is not captured."""

    def announce(self, event: str, detail: str, **facts: Any) -> None:
        """To the server's log and to the driver."""
        with suppress(OSError, ValueError):
            print(f"ec_capture: {event} {detail}", file=sys.stderr, flush=True)
        with suppress(OSError):
            append_line(self.out / EVENTS_FILE, {"event": event, "detail": detail, "pid": os.getpid(), **facts})

    @contextmanager
    def guarded(self, dump: Dump | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            self.announce("error", message)
            if dump:
                with suppress(OSError):
                    dump.fail(message)

    def begin(self, step: RunnerStep) -> "Recording | None":
        """None if the step holds nothing to capture."""
        captured = []
        for chunk in step.chunks:
            if chunk.request not in self._dumps:
                self._dumps[chunk.request] = None
                with self.guarded():
                    self._dumps[chunk.request] = self._open(chunk, step)
            if dump := self._dumps[chunk.request]:
                captured.append((chunk, dump))
                with self.guarded(dump):
                    dump.begin_chunk(chunk, len(step.requests))
        for chunk in step.chunks:
            if chunk.is_final:
                self._dumps.pop(chunk.request, None)
        return Recording(self, step, captured) if captured else None

    def _open(self, chunk: Chunk, step: RunnerStep) -> Dump | None:
        # By content, since vLLM rewrites the ids that a client gives its requests.
        sha256 = prompt_sha256(chunk.read_prompt())
        try:
            entry = json.loads(entry_path(self.registry, sha256).read_text())
        except FileNotFoundError:
            return None
        files = TicketFiles(self.out, entry["ticket"])
        earlier = next((dump for dump in self._dumps.values() if dump and dump.sha256 == sha256), None)
        if files.receipt.exists():
            problem = "the window was sent again after it had been captured"
        elif earlier and earlier.request in step.requests:
            problem = "the same window is twice in one batch"
        elif chunk.start > 0:
            problem = f"the first chunk seen starts at token {chunk.start}: a cache hit or a missed step"
        else:
            if earlier:  # aborted
                self._dumps[earlier.request] = None
                earlier.files.rows.unlink(missing_ok=True)
            return Dump(files, sha256, np.array(entry["rows"], np.int64), chunk.request)
        append_line(files.errors, {"request": chunk.request, "error": problem})
        return None


class Recording:
    """One step that holds registered prompts."""

    def __init__(self, recorder: Recorder, step: RunnerStep, captured: list[tuple[Chunk, Dump]]) -> None:
        self.recorder, self.step, self.captured = recorder, step, captured
        self.rows_seen = 0

    def tap(self, compute_logits: LogitsFunction) -> LogitsFunction:
        """A function that returns the same logits, untouched."""

        def compute_and_copy(*arguments: Any, **keywords: Any) -> Any:
            logits = compute_logits(*arguments, **keywords)
            for chunk, dump in self.captured:
                with self.recorder.guarded(dump):
                    if not dump.failed:
                        dump.take(chunk, logits, self.rows_seen)
            with self.recorder.guarded():
                self.rows_seen += len(logits)
            return logits

        return compute_and_copy

    def end(self, hook: str) -> None:
        for chunk, dump in self.captured:
            with self.recorder.guarded(dump):
                if self.rows_seen != self.step.logits_rows:
                    dump.fail(f"a step computed {self.rows_seen} rows of logits, not {self.step.logits_rows}")
                if chunk.is_final:
                    dump.finish(chunk, hook)
