"""The cheaper explanations: what else makes a server's text differ from the teacher's, and how each is told."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginecompare.base import figures
from enginecompare.blocks.generated.records import GeneratedReceipt, GeneratedRequest, RepeatCheck, Signs

# Rounding turns a few tokens in a hundred. In replies to open-ended prompts, sampling turns one in three or more.
_SAMPLED_SHARE, _SAMPLED_PROMPTS = 0.3, 0.7
_FEWEST_PASSED_OVER, _PASSED_OVER_SEEN = 5, 0.9
_MISSES_SEEN, _CHANCE = 0.8, 1e-3


@dataclass(frozen=True)
class Cause:
    """Why an arm's regret would say nothing of its precision."""

    name: str
    label: str
    """For a table."""
    evidence: str
    """It follows the arm's name in a sentence."""
    remedy: str


def other_template(requests: Sequence[GeneratedRequest]) -> Cause | None:
    differing = [request for request in requests if request.has_other_prompt]
    if 2 * len(differing) <= len(requests):
        return None
    theirs, ours = differing[0].reported("prompt_tokens"), differing[0].expected_prompt_tokens
    return Cause(
        "template",
        "other template",
        f"uses another chat template, system prompt or tokenizer: it counts {theirs:,} prompt tokens where the model's"
        f" own template gives {ours:,}",
        "Serve the model with its own template",
    )


def is_sampled(repeats: RepeatCheck) -> bool:
    return repeats.parted > max(_SAMPLED_PROMPTS * repeats.prompts, _SAMPLED_SHARE * repeats.tokens)


def ignored_temperature(receipt: GeneratedReceipt) -> Cause | None:
    if receipt.probe and "temperature" in receipt.probe.dialect.rejected_fields:
        sign = "it refuses the field"
    elif receipt.checks and is_sampled(repeats := receipt.checks.repeats):
        sign = (
            f"{repeats.parted} of {repeats.prompts} prompts that were sent twice got two replies, which on average"
            f" parted at token {repeats.tokens / repeats.parted:.0f}"
        )
    else:
        return None
    return Cause(
        "temperature",
        "samples",
        f"does not honour temperature 0: {sign}",
        "Let the server take each request's temperature",
    )


def total(signs: Sequence[Signs]) -> Signs:
    return Signs(**{name: sum(getattr(one, name) for one in signs) for name in Signs.model_fields})


def passes_over_its_own(signs: Signs) -> bool:
    """Whether the server has too often sent another token than its own log-probs favour."""
    return signs.passed_over >= _FEWEST_PASSED_OVER


def penalty(signs: Signs) -> Cause | None:
    """Noise turns near ties, which are mostly between new tokens. A penalty turns only tokens that were seen."""
    if passes_over_its_own(signs) and signs.passed_over_seen >= _PASSED_OVER_SEEN * signs.passed_over:
        sign = (
            f"it passed over its own likeliest token {signs.passed_over:,} times, and {signs.passed_over_seen:,} of"
            " those tokens had occurred before"
        )
    elif signs.misses and signs.misses_seen >= _MISSES_SEEN * signs.misses and _chance_of_so_many(signs) < _CHANCE:
        sign = (
            f"in {signs.misses_seen:,} of its {signs.misses:,} clear misses the teacher's token had occurred before,"
            f" as only {figures.whole_percent(signs.best_seen / signs.tokens)} of all had"
        )
    else:
        return None
    return Cause(
        "penalty", "penalty", f"applies a repetition penalty: {sign}", "Turn it off on the server, or in `extra_body`"
    )


def _chance_of_so_many(signs: Signs) -> float:
    from scipy.special import bdtrc

    return float(bdtrc(signs.misses_seen - 1, signs.misses, signs.best_seen / signs.tokens))
