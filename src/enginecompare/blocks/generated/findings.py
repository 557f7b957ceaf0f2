"""What the panel's records show beside the regret."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from enginecompare.base.text import counted
from enginecompare.blocks.generated.records import ALONE, GeneratedRequest, ServerChecks, Slot
from enginecompare.blocks.generated.sample import PromptSample
from enginecompare.blocks.generated.server_checks import passes_over_its_own
from enginecompare.compare.finding import Finding, Findings, NotRun, Subject
from enginecompare.protocol.generated import GENERATED

UNSCORED = {
    "failed": "the request failed",
    "empty": "the reply was empty",
    "other-prompt": "the server counted other prompt tokens than the model's template gives",
    "not-text": "the prompt is not all text",
    "hidden": "the server generated more tokens than it sent, such as hidden reasoning",
    "reasoning": "the reasoning came without its tags and token ids (set `thinking = false` under [sampling])",
    "tool-call": "a tool call came as JSON, and not as the model wrote it",
}


def template_differences(checks: ServerChecks) -> str:
    differing = (one for one in checks.templates if one.differs)
    return "; ".join(f"with {one.case} it counts {one.theirs} tokens, not {one.ours}" for one in differing)


def arm_findings(sample: PromptSample, arm: str) -> Findings:
    checks, found = sample.receipts[arm].checks, sample.causes(arm)
    for cause in found:
        withheld = "That would pass for lost precision, so its regret gets no verdict"
        text = f"{arm} {cause.evidence}. {withheld}. {cause.remedy}."
        yield Finding(f"gen-{cause.name}", Subject.arm(GENERATED, arm), "objection", text, voids=True)
    names = {cause.name for cause in found}
    if checks and "template" not in names:
        yield from _template_findings(arm, checks)
        yield from _unscored(sample, arm)
    if checks and not names:
        yield from _doubts(sample, arm, checks)
    sent = [sample.requests[arm][slot] for slot in sample.plan.slots(sample.size) if slot in sample.requests[arm]]
    yield from _condition_findings(arm, [request for request in sent if not request.failed])


def _template_findings(arm: str, checks: ServerChecks) -> Findings:
    if differences := template_differences(checks):
        text = (
            f"{arm} renders some chats otherwise than the model's own template does: {differences}. Its regret speaks"
            " only for prompts like the panel's."
        )
        yield Finding("gen-awkward-chats", Subject.arm(GENERATED, arm), "caveat", text, metrics=())
    if refused := [one.case for one in checks.templates if one.refused]:
        text = f"{arm} refuses a chat with {', or with '.join(refused)}, which the model's own template takes."
        yield Finding("gen-refused-chats", Subject.arm(GENERATED, arm), "note", text)
    if all(one.theirs is None for one in checks.templates):
        text = f"{arm} reports no prompt tokens, so another chat template would pass for lost precision."
        yield Finding("gen-no-usage", Subject.arm(GENERATED, arm), "caveat", text)


def _unscored(sample: PromptSample, arm: str) -> Findings:
    scores = [score for each in sample.plan.conditions for score in (sample.scores(arm, each) or {}).values()]
    if reasons := Counter(score.unscored for score in scores if score.unscored):
        why = " ".join(f"In {count:,}, {UNSCORED[reason]}." for reason, count in reasons.most_common())
        text = (
            f"{counted(reasons.total(), 'reply', 'replies')} of {len(scores):,} from {arm} could not be scored. {why}"
        )
        yield Finding("gen-unscored", Subject.arm(GENERATED, arm), "caveat", text, {"replies": reasons.total()})
    if loops := sum(score.loop_onset is not None for score in scores):
        text = f"{counted(loops, 'reply', 'replies')} from {arm} ended in a loop. Each is scored up to its onset."
        yield Finding("gen-loops", Subject.arm(GENERATED, arm), "note", text, {"replies": loops})


def _doubts(sample: PromptSample, arm: str, checks: ServerChecks) -> Findings:
    repeats, signs = checks.repeats, sample.signs(arm)
    if repeats.parted:
        text = (
            f"{arm} gave two different replies to {repeats.parted} of {repeats.prompts} prompts that were sent twice."
            " Rounding does that, but so does a temperature a little above 0, which would count as regret."
        )
        yield Finding("gen-unsteady", Subject.arm(GENERATED, arm), "caveat", text, {"parted": repeats.parted})
    if passes_over_its_own(signs):
        text = (
            f"In {signs.passed_over:,} of {signs.tokens:,} tokens, {arm} sent another token than its own log-probs"
            " favour. Look at its sampler and its drafts, not at its weights."
        )
        yield Finding("gen-passed-over", Subject.arm(GENERATED, arm), "caveat", text, {"tokens": signs.passed_over})


def _is_hit(request: GeneratedRequest) -> bool:
    return 2 * (request.cached_tokens or 0) > (request.prompt_tokens or 0)


def _condition_findings(arm: str, requests: Sequence[GeneratedRequest]) -> Findings:
    """A condition that was not met would pass for lossless."""
    by_slot = {request.slot: request for request in requests}
    if again := [request for request in requests if request.condition == "cache"]:
        firsts = [by_slot.get(Slot(ALONE, request.prompt_index)) for request in again]
        gains = sum(
            _is_hit(request) and (request.cached_tokens or 0) > ((first and first.cached_tokens) or 0)
            for request, first in zip(again, firsts, strict=True)
        )
        if all(request.cached_tokens is None for request in again):
            yield NotRun(
                "gen-cache",
                Subject.arm(GENERATED, arm),
                "the server reports no cached tokens, so a cache hit is not confirmed",
            )
        elif 2 * gains <= len(again):
            text = (
                f"Only {gains} of {len(again)} prompts that {arm} was sent again came from its cache when the first had"
                " not, so a cache hit was hardly tried."
            )
            yield Finding(
                "gen-cache",
                Subject.arm(GENERATED, arm),
                "objection",
                text,
                {"hits": gains},
                metrics=("regret-cache", "blunders-cache"),
            )
    spans = sorted(request.span for request in requests if request.condition == "load")
    overlapping = sum(later[0] < earlier[1] for earlier, later in pairwise(spans))
    if 4 * overlapping < len(spans) - 1:
        text = (
            f"Under load, {arm} streamed its replies one after another, so they may never have shared a batch. Give it"
            " room for more requests at once."
        )
        yield Finding(
            "gen-load",
            Subject.arm(GENERATED, arm),
            "objection",
            text,
            {"overlapping": overlapping},
            metrics=("regret-load", "blunders-load"),
        )
