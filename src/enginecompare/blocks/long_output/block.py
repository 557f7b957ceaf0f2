"""Block L, as the rest of ec meets it."""

from collections.abc import Iterable, Iterator

from enginecompare.base.known_answer import KnownAnswer
from enginecompare.base.text import counted
from enginecompare.blocks.block import Block, Outline, Results, Unable
from enginecompare.blocks.long_output.analysis import sandbox_image
from enginecompare.blocks.long_output.checkers.sandbox import find_sandbox
from enginecompare.blocks.long_output.drafting import StagesDrafter
from enginecompare.blocks.long_output.plan import declared_stages, grades_answers, has_answers
from enginecompare.blocks.long_output.records import ANALYSES, STAGES_RECEIPT
from enginecompare.blocks.long_output.replies import (
    FAILED,
    LENGTHS,
    LOOPED,
    PASSED,
    Length,
    ReplyPairs,
    ReplyRate,
    is_broken_evaluation,
    paired_replies,
    passed_difference,
)
from enginecompare.blocks.long_output.results import LongOutputResults
from enginecompare.blocks.long_output.steps import StagesJob, StagesStep
from enginecompare.blocks.long_output.summary import LONG_OUTPUT_SUMMARY
from enginecompare.blocks.records import Records
from enginecompare.client.targets import Target
from enginecompare.compare.measure import POINTS, RATIO, Difference, Measure, Question, Side
from enginecompare.display.page import Facts, listed, sentences
from enginecompare.engines.adapter import Engine, HostNeed
from enginecompare.engines.arms import able_arms, reason_not_served
from enginecompare.inspection.inspection import MAX_REQUESTS, Inspection, require_within
from enginecompare.prompts.chat_prompts import Wanted
from enginecompare.prompts.index import IndexedPrompt
from enginecompare.prompts.prompt_set import PromptBuild
from enginecompare.prompts.tasks import Task
from enginecompare.protocol.model import Margins, Protocol
from enginecompare.protocol.stages import Stage
from enginecompare.protocol.tasks import NoncePlace, tasks_of
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.step import RunOptions, Step

_Arm = Side[LongOutputResults]
_WHY_NO_DIFFERENCE = {
    LOOPED.metric: "in every pair a reply failed or was too short to loop",
    PASSED.metric: "no reply passed, or no answer could be found in most replies of both arms",
}


class LongOutput(Block):
    name = "l"
    title = "Long output"
    records = (STAGES_RECEIPT, ANALYSES)
    derived = (LONG_OUTPUT_SUMMARY,)
    bulk_data = {"replies": "replies cannot be read, analysed or judged again"}
    drafter = StagesDrafter()

    def measures(self, protocol: Protocol) -> list[Measure]:
        if protocol.block_l is None:
            return []
        # Short answers have no room to loop in, and one that does loop has not passed.
        on_request = LOOPED if grades_answers(protocol) else PASSED
        rates = [_measure(rate, protocol.margins, rate is not on_request) for rate in (PASSED, LOOPED, FAILED)]
        return rates + [_length_measure(length, protocol.margins) for length in LENGTHS]

    def cannot(self, run: Run, part: str, engine: Engine) -> str | None:
        return reason_not_served(engine)

    def host_needs(self, run: Run, has_prompts: bool) -> Iterator[HostNeed]:
        tasks = tasks_of(declared_stages(run.protocol).contents)
        if any(run.protocol.tasks[name].check == "code" for name in tasks):
            sandbox = find_sandbox(sandbox_image(run.protocol))
            remedy = sandbox if isinstance(sandbox, str) else ""
            yield HostNeed("a sandbox for reply code", not remedy, remedy)

    def prompt_settings(self, protocol: Protocol) -> object:
        return protocol.block_l and protocol.block_l.declared("contents")

    def build_prompts(self, build: PromptBuild) -> None:
        protocol, chat, entries = build.protocol, build.chat, []
        for name, content in declared_stages(protocol).contents.items():
            tasks = chat.tasks_of(content.tasks)
            place = content.nonce or ("none" if has_answers(protocol, content) else "start")
            wanted = [_wanted(name, number, task, place) for number, task in enumerate(tasks)]
            for entry, task in zip(chat.add(wanted), tasks, strict=True):
                entry.checker = task.checker.kind
                if task.later_turns:  # the last turn follows replies that are not known yet
                    entry.prompt_tokens = None
                entries.append(entry)
        index = chat.index()
        index.prompts = entries
        build.add_index("l", index)

    def outline(self, run: Run, unable: Unable) -> Outline:
        arms = run.protocol.block_l.arms if run.protocol.block_l else ()
        commands = [Command("block-l", arm) for arm in arms if arm not in unable["l"]]
        return Outline(commands, {"serving": commands})

    def steps(self, run: Run, options: RunOptions) -> list[Step]:
        return [StagesStep(StagesJob(run, Target(label=arm))) for arm in able_arms(run, "l")]

    def read(self, records: Records) -> Results:
        return LongOutputResults(self, records)

    def method(self, protocol: Protocol) -> dict[str, Facts]:
        block = declared_stages(protocol)
        facts = [("Arms, in order", listed(block.arms)), ("Contents", listed(block.contents))]
        facts += [("Temperature", "0, whatever the sampling below")] if block.greedy else []
        return {
            "Long-output stages": facts + [(f"Stage {name}", _in_words(stage)) for name, stage in block.stages.items()]
        }

    def require_small(self, inspection: Inspection) -> None:
        if block := inspection.protocol.block_l:
            prompts = inspection.most_prompts("l", block.contents) * len(block.contents)
            replies = sum(stage.replicates * max(prompts, stage.prompts or 0) for stage in block.stages.values())
            require_within(
                "Block L", "planned requests", inspection.most_labels(STAGES_RECEIPT) * replies, MAX_REQUESTS
            )

    def known_answers(self) -> dict[str, Iterable[KnownAnswer]]:
        from enginecompare.blocks.long_output.known_answers import checks

        return {"checkers": checks()}


def _wanted(content: str, number: int, task: Task, place: NoncePlace) -> Wanted:
    entry = IndexedPrompt(id=f"L-{content}-p{number}", content=content, prompt_index=number)
    if place != "start":
        entry.nonce_place = place
    if task.depth is not None:
        entry.depth = task.depth
    details = {"checker": task.checker, "item": task.item} | (
        {"later_turns": task.later_turns} if task.later_turns else {}
    )
    return Wanted(f"L/{content}/p{number}.json", entry, task.chat, details)


def _pairs(baseline: _Arm, candidate: _Arm) -> ReplyPairs:
    return paired_replies(baseline.results.replies[baseline.arm], candidate.results.replies[candidate.arm])


def _length_measure(length: Length, margins: Margins) -> Measure:
    return Measure(
        part="l",
        metric=length.metric,
        title=f"{length.title} in Block L",
        short_title=length.title,
        scale=RATIO,
        higher_is_better=False,
        tolerance=margins.length,
        compare=lambda baseline, candidate, question: length.difference(_pairs(baseline, candidate), question.level),
        why_no_difference=f"no pair of replies has a {length.title}",
        gating="by name",
    )


def _measure(rate: ReplyRate, margins: Margins, is_default: bool) -> Measure:
    def compare(baseline: _Arm, candidate: _Arm, question: Question) -> Difference | None:
        pairs = _pairs(baseline, candidate)
        if rate is PASSED:
            return None if is_broken_evaluation(pairs) else passed_difference(pairs, question.level)
        return rate.difference(pairs, question.level)

    def figure(side: _Arm) -> str | None:
        share = side.results.summary.shared.runs[side.arm].rates[rate.metric]
        return f"{share.count} of {counted(share.n, 'reply', 'replies')}" if share else None

    return Measure(
        part="l",
        metric=rate.metric,
        title=f"{rate.title} in Block L",
        short_title=rate.title.removeprefix("share of "),
        scale=POINTS,
        higher_is_better=rate.higher_is_better,
        tolerance=getattr(margins, rate.metric),
        compare=compare,
        figure=figure,
        why_no_difference=_WHY_NO_DIFFERENCE.get(rate.metric, ""),
        gating="by default" if is_default else "on request",
    )


def _in_words(stage: Stage) -> str:
    return sentences(
        f"Up to {counted(stage.cap, 'token')} a reply, {stage.workers} at a time,"
        f" {counted(stage.replicates, 'request')} a prompt",
        f"Only {counted(stage.prompts, 'prompt')} of each content" if stage.prompts else "",
        f"Only {listed(stage.arms)}" if stage.arms else "",
        f"Gates: {listed(stage.gates)}" if stage.gates else "",
    )
