"""What the panel's records show beside the regret."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from enginecompare.base.text import counted
from enginecompare.blocks.generated.records import CONDITIONS, GeneratedRequest, ServerChecks
from enginecompare.blocks.generated.sample import PromptSample
from enginecompare.blocks.generated.sampler import sampler_checks
from enginecompare.blocks.generated.server_checks import passes_over_its_own
from enginecompare.compare.decision import LOSSES, outcome_of
from enginecompare.compare.finding import Finding, Findings, Subject, objection_if
from enginecompare.compare.intervals import LEVEL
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


_OF_GREEDY = ("regret", "blunders", "top-kl")
_MOST_UNSCORED = 0.1


def arm_findings(sample: PromptSample, arm: str) -> Findings:
    checks, found, subject = sample.receipts[arm].checks, sample.causes(arm), Subject.arm(GENERATED, arm)
    for cause in found:
        withheld = "That would pass for lost precision, so its regret gets no verdict"
        text = f"{arm} {cause.evidence}. {withheld}. {cause.remedy}."
        metrics = None if cause.name == "template" else _OF_GREEDY
        yield Finding(f"gen-{cause.name}", subject, "objection", text, metrics=metrics, voids=True)
    names = {cause.name for cause in found}
    if checks and "template" not in names:
        yield from _template_findings(arm, checks)
        yield from _unscored(sample, arm)
    if checks and not names:
        yield from _doubts(sample, arm, checks)
    if reason := sample.why_not_raw(arm):
        text = f"The log-probs of {arm} are left out, since they are not raw: {reason}."
        yield Finding("gen-not-raw", subject, "objection", text, metrics=("top-kl",), voids=True)
    yield from _condition_findings(sample, arm)
    for condition in sample.plan.conditions:
        if garbage := sum(request.is_garbage for request in sample.sent(arm, condition)):
            replies = f"{garbage} of {sample.size} replies that {arm} gave {CONDITIONS[condition]}"
            text = f"{replies} are garbage, such as one character over and over."
            yield Finding(f"gen-garbage-{condition}", subject, "notice", text, {"replies": garbage})
    drawn, level = sample.drawn(arm), sample.plan.pace.level(sample.size, LEVEL)
    for check in sampler_checks(sample.plan.run.protocol.margins):
        if (gap := check.difference(drawn, level)) and outcome_of(check.measure, gap) in LOSSES:
            text = f"{arm} does not sample as it is asked to: {gap.remarks[0]}."
            yield Finding(f"gen-sampler-{check.measure.metric}", subject, "notice", text)


_ROUTES = {
    "raw": "it was sent the model's own prompts as raw completions",
    "rendered": "the teacher read each prompt as the server renders it",
}


def _template_findings(arm: str, checks: ServerChecks) -> Findings:
    subject = Subject.arm(GENERATED, arm)
    if checks.route in _ROUTES:
        text = f"{arm} has another chat template than the model. To judge its weights, {_ROUTES[checks.route]}."
        yield Finding("gen-route", subject, "notice", text)
    elif differing := [one for one in checks.templates if one.differs]:
        counts = "; ".join(f"with {one.case} it counts {one.theirs} tokens, not {one.ours}" for one in differing)
        text = f"{arm} renders some chats otherwise than the model's own template does: {counts}."
        yield Finding("gen-awkward-chats", subject, "note", text)
    if refused := [one.case for one in checks.templates if one.refused]:
        text = f"{arm} refuses a chat with {', or with '.join(refused)}, which the model's own template takes."
        yield Finding("gen-refused-chats", subject, "note", text)
    if all(one.theirs is None for one in checks.templates):
        text = f"{arm} reports no prompt tokens, so another chat template would show as lost precision."
        yield Finding("gen-no-usage", subject, "note", text)


def _unscored(sample: PromptSample, arm: str) -> Findings:
    scores = [score for each in sample.plan.conditions for score in (sample.scores(arm, each) or {}).values()]
    if reasons := Counter(score.unscored for score in scores if score.unscored):
        why = " ".join(f"In {count:,}, {UNSCORED[reason]}." for reason, count in reasons.most_common())
        text = (
            f"{counted(reasons.total(), 'reply', 'replies')} of {len(scores):,} from {arm} could not be scored. {why}"
        )
        severity = objection_if(reasons.total() - reasons["not-text"] > _MOST_UNSCORED * len(scores))
        yield Finding("gen-unscored", Subject.arm(GENERATED, arm), severity, text, {"replies": reasons.total()})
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
        yield Finding("gen-unsteady", Subject.arm(GENERATED, arm), "note", text, {"parted": repeats.parted})
    if passes_over_its_own(signs):
        text = (
            f"In {signs.passed_over:,} of {signs.tokens:,} tokens, {arm} sent another token than its own log-probs"
            " favour. Look at its sampler and its drafts, not at its weights."
        )
        yield Finding("gen-passed-over", Subject.arm(GENERATED, arm), "notice", text, {"tokens": signs.passed_over})


def is_batched(requests: Sequence[GeneratedRequest]) -> bool:
    spans = sorted(request.span for request in requests)
    return 4 * sum(later[0] < earlier[1] for earlier, later in pairwise(spans)) >= len(spans) - 1


def _condition_findings(sample: PromptSample, arm: str) -> Findings:
    """A condition that was not met would pass for lossless."""
    subject, optional = Subject.arm(GENERATED, arm), sample.plan.panel.optional_conditions
    if (again := sample.sent(arm, "cache")) and not sample.has_cache(arm):
        text = f"{arm} reports no cached tokens, so a cache hit is not confirmed."
        if (hits := sample.cache_hits(arm)) is not None:
            text = (
                f"Only {hits} of {len(again)} prompts that {arm} was sent again came from its cache when the first had"
                " not, so a cache hit was hardly tried."
            )
        severity = objection_if("cache" not in optional)
        yield Finding("gen-cache", subject, severity, text, metrics=("regret-cache", "blunders-cache"))
    if not is_batched(sample.sent(arm, "load")):
        text = (
            f"Under load, {arm} streamed its replies one after another, so they may never have shared a batch. Give it"
            " room for more requests at once."
        )
        severity = objection_if("load" not in optional)
        yield Finding("gen-load", subject, severity, text, metrics=("regret-load", "blunders-load"))
