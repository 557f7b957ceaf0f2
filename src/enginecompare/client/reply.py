"""What one streamed request brought back."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, TypeVar

from enginecompare.base.jsonio import Json
from enginecompare.base.reasoning import THINK_CLOSE, split_reasoning
from enginecompare.base.secrets import mask
from enginecompare.client.request import Request

REASONING, CONTENT = "r", "c"

RequestT = TypeVar("RequestT", bound=Request)
_MAX_ERROR_CHARS = 500
_FAILED_FINISHES = ("error", "abort")


@dataclass
class Reply:
    """Times are monotonic seconds. Errors are recorded, never raised."""

    t_send: float = 0.0
    t_end: float = 0.0
    wall_send: float = 0.0
    connect_s: float = 0.0
    http_status: int | None = None
    error: str | None = None
    finish_reason: str | None = None
    stop_reason: object = None
    usage: Json | None = None
    server_timings: Json | None = None
    done: bool = False
    chunks: int = 0
    pieces: list[tuple[float, str, str]] = field(default_factory=list)
    """When, of which kind, and what. A chunk with both kinds makes two, reasoning first."""

    def fail(self, kind: str, detail: str) -> None:
        self.error = f"{kind}: {mask(detail)[:_MAX_ERROR_CHARS].strip()}"

    def take(self, payload: bytes, now: float) -> None:
        """Take in one event."""
        if payload.strip() == b"[DONE]":
            self.done = True
            return
        event = json.loads(payload.decode(errors="replace")) if payload.strip() else {}
        if error := event.get("error") or (event.get("object") == "error" and event):
            self.fail("stream error", error if isinstance(error, str) else json.dumps(error, ensure_ascii=False))
            return
        if usage := event.get("usage"):
            self.usage = dict(usage)
        if timings := event.get("timings"):
            self.server_timings = timings
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning_content") or delta.get("reasoning")
            content = delta.get("content") or choice.get("text")
            if reasoning:
                self.pieces.append((now, REASONING, "" + reasoning))  # anything but text fails here, as an error
            if content:
                self.pieces.append((now, CONTENT, "" + content))
            if reasoning or content:
                self.chunks += 1
            if choice.get("finish_reason"):
                self.finish_reason, self.stop_reason = str(choice["finish_reason"]), choice.get("stop_reason")
                if self.finish_reason in _FAILED_FINISHES:
                    self.fail("stream error", f"the finish reason is {self.finish_reason}")

    def text(self, kind: str) -> str:
        return "".join(text for _, its_kind, text in self.pieces if its_kind == kind)

    def _answer_time(self, content: str) -> float | None:
        """When the answer began, also where the reasoning came as content."""
        reasoning, answer = split_reasoning(content)
        characters_before = len(content) - len(answer.lstrip()) if reasoning else 0
        for when, kind, text in self.pieces:
            if kind == CONTENT:
                characters_before -= len(text)
                if characters_before < 0:
                    return when
        return None

    def record(self, kind: type[RequestT], **more: Any) -> RequestT:
        """What was observed, without the text, and with `more` fields."""
        content = self.text(CONTENT)
        times = list(dict.fromkeys(when for when, _, _ in self.pieces))
        gaps = [later - earlier for earlier, later in pairwise(times)]
        request = kind(
            finish_reason=self.finish_reason,
            usage=self.usage,
            chunks=self.chunks,
            content_chars=len(content),
            reasoning_chars=len(self.text(REASONING)),
            content_has_think_close=THINK_CLOSE in content,
            http_status=self.http_status,
            error=self.error,
            connect_s=self.connect_s,
            wall_send=self.wall_send,
            t_send=self.t_send,
            t_first=times[0] if times else None,
            t_answer=self._answer_time(content),
            t_last=times[-1] if times else None,
            t_end=self.t_end,
            chunk_gap_median_s=median(gaps) if gaps else None,
            chunk_gap_max_s=max(gaps, default=None),
            **more,
        )
        if self.stop_reason is not None:
            request.stop_reason = self.stop_reason
        if self.server_timings:
            request.server_timings = self.server_timings
        return request
