"""Checks of long replies."""

import math
from collections.abc import Sequence

from enginecompare.base.console import format_duration
from enginecompare.base.text import counted
from enginecompare.blocks.long_output.records import StagesReceipt
from enginecompare.blocks.long_output.replies import LongReply
from enginecompare.client.findings import reply_server_findings
from enginecompare.compare.finding import Finding, Findings, Severity, Subject, objection_if

_REPLY_TEXTS = {
    "restated": (
        "would be flagged by the n-gram loop detector, though the answer only restates the reasoning. None is counted"
        " as a loop."
    ),
    "output-limit": (
        "ended for length below the cap: the server has a lower limit or a short context. Raise it, and measure again."
    ),
    "think-tags": (
        "had the reasoning in the content. It was split at the closing tag; give the server its reasoning parser."
    ),
    "unchecked": "could not be judged. Provide what the analysis names, and run `ec block-l {label} --analyse`.",
    "failed": "failed, counting those that were sent again. The reasons are in the receipt.",
}
# From this share of the replies on, each is an objection.
_MATERIAL_FROM = {"output-limit": 0.0, "unchecked": 0.1, "failed": 0.1}
# A reply that is cut short has less chance to loop.
_METRICS = {
    "output-limit": ("loops", "length", "reasoning"),
    "unchecked": ("passed",),
    "failed": ("loops", "length", "reasoning"),
}


def reply_findings(label: str, replies: Sequence[LongReply], abandoned: int) -> Findings:
    requests = [reply.request for reply in replies]
    flags = filter(None, (reply.analysis.study_detector for reply in replies if reply.analysis))
    counts = {
        "restated": sum(flag.restated for flag in flags),
        "output-limit": sum(
            r.finish_reason == "length" and r.token_source == "usage" and not r.hit_cap for r in requests
        ),
        "think-tags": sum(request.content_has_think_close for request in requests),
        "unchecked": sum(reply.outcome == "unchecked" for reply in replies),
        "failed": sum(request.failed for request in requests) + abandoned,
    }
    for check, number in counts.items():
        if number:
            subject = f"Block L, {label}: {counted(number, 'reply', 'replies')} of {len(replies)}"
            text = f"{subject} {_REPLY_TEXTS[check].format(label=label)}"
            yield Finding(
                f"l-{check}",
                Subject.arm("l", label),
                objection_if(number > _MATERIAL_FROM.get(check, math.inf) * len(replies)),
                text,
                {"count": number},
                metrics=_METRICS.get(check),
            )


def answer_findings(label: str, replies: Sequence[LongReply]) -> Findings:
    """What makes a score say less about the arm than it seems to."""
    graded = [reply for reply in replies if reply.passed is not None]
    subject = f"Block L, {label}"
    if lacking := sum(reply.lacks_answer and reply.outcome == "wrong" for reply in graded):
        text = (
            f"{subject}: no answer could be found in {lacking:,} of {len(graded):,} graded replies,"
            " and they count as wrong. `ec show` prints them; ask in the prompt for the form that the checker reads."
        )
        yield Finding(
            "l-no-answer",
            Subject.arm("l", label),
            "notice" if 10 * lacking > len(graded) else "note",
            text,
            {"count": lacking},
            metrics=("passed",),
        )
    if cut := [reply for reply in graded if reply.outcome == "truncated"]:
        right = sum(bool(reply.analysis and reply.analysis.check.passed) for reply in cut)
        text = (
            f"{subject}: the cap cut {len(cut):,} of {len(graded):,} graded replies short, {right:,} of them with the"
            " right answer so far. They have not passed, and the interval allows that they might have."
        )
        severity: Severity = "notice" if 20 * len(cut) > len(graded) else "note"
        yield Finding("l-cut", Subject.arm("l", label), severity, text, {"count": len(cut)}, metrics=("passed",))
    if mended := sum(bool(reply.request.is_right_unstreamed) for reply in replies):
        text = (
            f"{subject}: {counted(mended, 'tool call')} came wrong in the stream, and right when asked for without"
            " streaming. Look at the server's parser of streamed calls, and not at the model."
        )
        yield Finding(
            "l-streamed-calls", Subject.arm("l", label), "notice", text, {"count": mended}, metrics=("passed",)
        )
    known = [r.request for r in replies if r.request.expected_prompt_tokens and r.request.reported("prompt_tokens")]
    if other := [request for request in known if not request.prompt_count_agrees]:
        text = (
            f"{subject}: the server read {len(other):,} of {counted(len(known), 'prompt')} otherwise than the model's"
            f" chat template gives them, such as {other[0].reported('prompt_tokens'):,} tokens for"
            f" {other[0].expected_prompt_tokens:,}. Check its template before you blame the weights."
        )
        yield Finding("l-prompt-tokens", Subject.arm("l", label), "notice", text, {"count": len(other)})


def server_findings(label: str, receipt: StagesReceipt) -> Findings:
    yield from reply_server_findings(label, receipt, [request for request in receipt.requests if not request.failed])
    if waits := [seconds for stage in receipt.stages for seconds in stage.waits_s]:
        text = (
            f"Block L, {label}: {counted(len(waits), 'wait')} for its rate limit took {format_duration(sum(waits))}. No"
            " reply's time includes them, but fewer replies than declared may have run at once."
        )
        yield Finding(
            "l-rate-limit", Subject.arm("l", label), "note", text, {"waits": len(waits), "seconds": sum(waits)}
        )


def pairing_findings(a: str, b: str, pairs: Sequence[tuple[LongReply, LongReply]]) -> Findings:
    def sent(reply: LongReply) -> tuple[object, ...]:
        return reply.request.nonce, reply.request.prompt_sha256, reply.request.cap

    if unlike := sum(sent(first) != sent(second) for first, second in pairs):
        text = (
            f"Block L, {b} against {a}: {unlike} of {len(pairs)} paired requests differ in nonce, prompt or cap."
            " Compare rates, not single replies."
        )
        yield Finding("l-pairing", Subject.pair("l", a, b), "note", text, {"count": unlike})
