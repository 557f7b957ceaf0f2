"""What any block's requests show of their server: rates that are absent or in doubt, and samplers left on."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from enginecompare.base.text import counted
from enginecompare.client.delivery import NO_RATE_REASONS
from enginecompare.client.receipt import Receipt
from enginecompare.client.request import Request
from enginecompare.compare.finding import Finding, Findings, Subject, objection_if

DECODING = ("decode", "aggregate", "goodput")
"""The metrics that rest on the rate of decoding."""
TIMED = (*DECODING, "ttft", "prefill")
_NOTABLE, _MATERIAL = 0.02, 0.05


def reply_server_findings(label: str, receipt: Receipt, requests: Sequence[Request]) -> Findings:
    """`requests` are those that enter figures."""
    block, subject = receipt.block.lower(), f"Block {receipt.block}, {label}"
    corrected = [request for request in requests if request.delivery and not request.by_study_formula]

    def some(number: int) -> str:
        return f"{number:,} of {counted(len(requests), 'reply', 'replies')}"

    if reasons := Counter(request.no_rate for request in corrected if request.no_rate):
        why = " ".join(f"In {n:,}, {NO_RATE_REASONS.get(reason, reason)}." for reason, n in reasons.most_common())
        text = f"{subject}: there is no decode rate for {some(reasons.total())}. {why}"
        yield Finding(
            f"{block}-no-rate",
            Subject.arm(block, label),
            objection_if(2 * reasons.total() > len(requests)),
            text,
            {"requests": reasons.total()},
            metrics=DECODING,
        )
    if hidden := [request.hidden_tokens for request in corrected if request.hidden_tokens]:
        text = (
            f"{subject}: in {some(len(hidden))}, up to {max(hidden):,} tokens were generated and never streamed."
            " Decode rates leave them out, and first-token time and prefill rate are unknown. Compare the time to"
            " the answer, or the aggregate rate."
        )
        yield Finding(
            f"{block}-hidden-tokens",
            Subject.arm(block, label),
            "objection",
            text,
            {"requests": len(hidden)},
            metrics=("length", "reasoning"),
        )
    if late := sum(bool(request.opens_late and not request.no_rate) for request in corrected):
        text = (
            f"{subject}: in {some(late)}, the first text came as a bundle of tokens. Decode rates count from the end"
            " of it, first-token time includes the wait for it, and the prefill rate is unknown."
        )
        yield Finding(f"{block}-bundled", Subject.arm(block, label), "note", text, {"requests": late})
    if differing := [request for request in requests if request.by_study_formula and _differs(request)]:
        yield _beside_the_study(Subject.arm(block, label), f"{subject}: in {some(len(differing))}", differing)
    if doubtful := sum(_looks_inflated(request) for request in requests if not request.delivery):
        text = (
            f"{subject}: in {some(doubtful)}, tokens were bundled or hidden, and the record is too old to allow for"
            " that. Their decode rates are probably too high. Measure again with `--redo all`."
        )
        yield Finding(
            f"{block}-doubtful-rate",
            Subject.arm(block, label),
            "objection",
            text,
            {"requests": doubtful},
            metrics=("decode",),
        )
    if loops := sum(request.was_cut_as_loop for request in requests):
        text = (
            f"{subject}: the server broke off {some(loops)} because one token kept repeating, as Ollama does. They are"
            " no failures, and Block L counts them as loops. Another engine would have gone on, and might have"
            " recovered."
        )
        yield Finding(f"{block}-repeat-limit", Subject.arm(block, label), "note", text, {"requests": loops})
    if requests and receipt.ollama:
        yield from receipt.ollama.findings(receipt.block, label, requests)
    elif requests and receipt.samplers_known is False:
        sent = "was sent neutral values, but may ignore them" if receipt.neutral_sampling else "was sent no values"
        text = (
            f"{subject}: it is not known whether the server applies a top-k, min-p or repetition penalty of its own;"
            f" it {sent}. Turn them off on the server, or set `top_k` and the others in `extra_body`."
        )
        yield Finding(f"{block}-samplers", Subject.arm(block, label), "note", text)


def _differs(request: Request) -> bool:
    study, true = request.decode_tok_s, request.corrected_decode_tok_s
    return bool(study and (request.no_rate or (true and abs(study / true - 1) > _NOTABLE)))


def _beside_the_study(subject: Subject, opening: str, requests: Sequence[Request]) -> Finding:
    both = [(r.decode_tok_s, r.corrected_decode_tok_s) for r in requests if r.decode_tok_s and r.corrected_decode_tok_s]
    text = f"{opening}, the published study's formula, which the tables use, counts tokens that its time span does not"
    text += " cover."
    numbers: dict[str, float] = {"requests": len(requests)}
    if both:
        study, true = map(median, zip(*both, strict=True))
        numbers |= {"study": study, "corrected": true}
        text += f" Their median decode rate is {study:.1f} tokens/s by that formula, and {true:.1f} corrected."
    if unknown := len(requests) - len(both):
        text += f" For {unknown:,}, no true rate can be had."
    severity = objection_if(not both or abs(numbers["study"] / numbers["corrected"] - 1) > _MATERIAL)
    return Finding(f"{subject.part}-study-formula", subject, severity, text, numbers, metrics=("decode",))


def _looks_inflated(request: Request) -> bool:
    tokens = request.completion_tokens or 0
    if not (request.decode_tok_s and request.chunks):
        return False
    is_hidden = request.reasoning_tokens and not (request.reasoning_chars or request.content_has_think_close)
    # Were all chunks of one size, this many tokens would have come with the first, and been counted all the same.
    uncovered = request.reasoning_tokens if is_hidden else tokens // request.chunks - 1
    return uncovered > _NOTABLE * tokens or tokens > request.content_chars + request.reasoning_chars + request.chunks
