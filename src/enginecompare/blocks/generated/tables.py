"""The panel's tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from enginecompare.base import figures
from enginecompare.blocks.generated.measures import BLUNDERS, REGRET, TOP_KL, Quantity
from enginecompare.blocks.generated.records import CONDITIONS, HOT, WARM, GeneratedRequest, ReplyScore, Slot
from enginecompare.blocks.generated.sample import PromptSample
from enginecompare.blocks.generated.sampler import RANKS, summed, temperature_used
from enginecompare.compare.intervals import LEVEL
from enginecompare.display.table import NOT_AVAILABLE, NOT_DECLARED, Cell, Table, count, figure


def rows_of(sample: PromptSample) -> Iterator[tuple[str, str, list[ReplyScore]]]:
    """Each arm under each condition, with its scores."""
    for arm in sample.participants:
        for condition in sample.plan.conditions:
            if scores := sample.scores(arm, condition):
                yield arm, condition, list(scores.values())


def own_cell(sample: PromptSample, quantity: Quantity, arm: str, condition: str, *, with_interval: bool = True) -> Cell:
    if causes := sample.causes(arm):
        return Cell(causes[0].label if quantity is REGRET else "")
    if (own := sample.own(quantity, arm, condition)) is None:
        return NOT_AVAILABLE
    return figure(own.estimate, quantity.spell, own.bounds if with_interval and own.low < own.high else None)


def is_from_text(sample: PromptSample) -> bool:
    """Whether most prompts have a reply whose tokens had to be found by a search."""
    rows = (sample.scores(arm, condition) or {} for arm, condition, _ in rows_of(sample))
    searched = {prompt for scores in rows for prompt, score in scores.items() if score.evidence == "text"}
    return 2 * len(searched) > sample.size


def regret_table(sample: PromptSample) -> Table:
    note = (
        f"Regret is how much less likely the teacher, {sample.plan.panel.teacher}, finds a token than its own best"
        " one. A blunder is a token with a regret above 1 nat. Where any arm's tokens had to be found in its text, all"
        " arms' are, and regret leaves out the blunders. Intervals are by prompt, as in the verdicts."
    )
    columns = ["Arm", "Sent", "Tokens", "Regret, nats", "Blunders", "Top-k KL, nats", "Tokens known by"]
    table = Table("gen-regret", "Regret of generated text", columns, note)
    for arm, condition, scores in rows_of(sample):
        evidence = Counter(score.evidence for score in scores if score.evidence)
        table.add(
            arm,
            CONDITIONS[condition],
            count(sum(sums.tokens for score in scores if (sums := score.known or score.from_text))),
            own_cell(sample, REGRET, arm, condition),
            *(own_cell(sample, quantity, arm, condition, with_interval=False) for quantity in (BLUNDERS, TOP_KL)),
            ", ".join(f"{name} ({times})" if len(evidence) > 1 else name for name, times in evidence.most_common()),
        )
    return table


def sampler_table(sample: PromptSample) -> Table:
    note = (
        "The temperature is fitted to the tokens that were sent, less what the arm's own noise adds. Far tokens lie"
        f" beyond the teacher's first {RANKS[-1]}, and faint ones have a small part of the first one's chance."
    )
    columns = ["Arm", "Asked for 0.7", "Asked for 1", "Far tokens, of those due", "Faint tokens, of those due"]
    table, level = Table("gen-sampler", "The sampler", columns, note), sample.plan.pace.level(sample.size, LEVEL)
    for arm in sample.participants:
        if (drawn := sample.drawn(arm)).keys() >= {WARM, HOT}:
            used = [temperature_used(drawn, way, level) for way in (WARM, HOT)]
            tails = summed(one.by_rank[-1] for one in drawn[HOT]), summed(one.faint for one in drawn[HOT])
            table.add(
                arm,
                *(figure(one.estimate, figures.fixed(2), one.bounds) for one in used),
                *(Cell(f"{one.sent:,} of {one.due:,.0f}", {"value": one.sent, "due": one.due}) for one in tails),
            )
    return table


def _drafts(requests: Sequence[GeneratedRequest]) -> Cell:
    timings = [request.server_timings for request in requests if isinstance(request.server_timings, dict)]
    drafted, accepted = (sum(one.get(name) or 0 for one in timings) for name in ("draft_n", "draft_n_accepted"))
    return figure(accepted / drafted, figures.whole_percent) if drafted else NOT_DECLARED


def replies_table(sample: PromptSample) -> Table:
    note = (
        f"A reply that was sent alone is set beside that of {sample.plan.arms[0]}, and any other beside the arm's own."
        " Rounding alone makes replies part. The decode rate is a median with no verdict: Block T gives one."
    )
    columns = ["Arm", "Sent", "Same reply", "Others part at token", "Decode, tok/s", "Drafts accepted"]
    table = Table("gen-replies", "Where replies part", columns, note)
    for arm, condition, scores in rows_of(sample):
        found = (sample.requests[arm].get(Slot(condition, index)) for index in range(sample.size))
        requests, same = list(filter(None, found)), [one.is_same for one in scores if one.is_same is not None]
        partings = [score.parts_at for score in scores if score.parts_at]
        rates = [request.decode_tok_s for request in requests if request.decode_tok_s]
        table.add(
            arm,
            CONDITIONS[condition],
            Cell(f"{sum(same)} of {len(same)}", {"value": sum(same) / len(same)}) if same else NOT_DECLARED,
            figure(median(partings), figures.fixed(0)) if partings else NOT_DECLARED,
            figure(median(rates), figures.fixed(1)) if rates else NOT_AVAILABLE,
            _drafts(requests),
        )
    return table


def template_table(sample: PromptSample) -> Table:
    checks = {arm: receipt.checks.templates for arm, receipt in sample.receipts.items() if receipt.checks}
    note = "The prompt tokens of each awkward chat: by the model's own template, and as each server counts them."
    table = Table("gen-templates", "Chat templates", ["Chat with", "The model's own", *checks], note, detail=True)
    for case, ours in {one.case: one.ours for own in checks.values() for one in own}.items():
        found = (next((one for one in own if one.case == case), None) for own in checks.values())
        cells = (
            count(one.theirs) if one and one.theirs else Cell("refused") if one and one.refused else NOT_AVAILABLE
            for one in found
        )
        table.add(case, count(ours), *cells)
    return table
