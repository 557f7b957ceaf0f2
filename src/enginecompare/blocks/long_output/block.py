"""Block L, as the rest of ec meets it."""

from collections.abc import Iterable, Iterator

from enginecompare.base.known_answer import KnownAnswer
from enginecompare.base.text import counted
from enginecompare.blocks.block import Block, Outline, Unable
from enginecompare.blocks.long_output.analysis_record import ANALYSES
from enginecompare.blocks.long_output.checkers.sandbox_choice import find_sandbox
from enginecompare.blocks.long_output.drafting import StagesDrafter
from enginecompare.blocks.long_output.loose import summarize_stage_files
from enginecompare.blocks.long_output.receipt import STAGES_RECEIPT
from enginecompare.blocks.long_output.replies import FAILED, LOOPED, PASSED, ReplyRate, paired_replies
from enginecompare.blocks.long_output.reply_judging import sandbox_image
from enginecompare.blocks.long_output.results import LongOutputResults
from enginecompare.blocks.long_output.stages import declared_stages
from enginecompare.blocks.long_output.stages_step import StagesStep
from enginecompare.blocks.long_output.summary import LONG_OUTPUT_SUMMARY
from enginecompare.blocks.loose import FileSummary, LooseFiles
from enginecompare.blocks.records import Records
from enginecompare.blocks.results import Results
from enginecompare.blocks.step import RunOptions, Step
from enginecompare.client.targets import Target
from enginecompare.display.page import Facts, listed, sentences
from enginecompare.engines.adapter import Engine, HostNeed
from enginecompare.engines.arms import able_arms, reason_not_served
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.limits import MAX_REQUESTS, require_within
from enginecompare.prompts.building import PromptBuild
from enginecompare.prompts.chat_prompts import Wanted
from enginecompare.prompts.index import IndexedPrompt
from enginecompare.protocol.model import Margins, Protocol
from enginecompare.protocol.stages import Stage
from enginecompare.protocol.tasks import tasks_of
from enginecompare.runs.run import Run
from enginecompare.stats.difference import Difference
from enginecompare.stats.measure import POINTS, Measure, Question, Side

_Arm = Side[LongOutputResults]


class LongOutput(Block):
    name = "l"
    title = "Long output"
    records = (STAGES_RECEIPT, ANALYSES)
    derived = (LONG_OUTPUT_SUMMARY,)
    bulk_data = {"replies": "replies cannot be read, analysed or judged again"}
    drafter = StagesDrafter()

    def measures(self, protocol: Protocol) -> list[Measure]:
        return [_measure(rate, protocol.margins) for rate in (PASSED, LOOPED, FAILED)] if protocol.block_l else []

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
        chat, entries = build.chat, []
        for name, content in declared_stages(build.protocol).contents.items():
            tasks, wanted = chat.tasks_of(content.tasks), []
            for number, task in enumerate(tasks):
                entry = IndexedPrompt(id=f"L-{name}-p{number}", content=name, prompt_index=number)
                wanted.append(
                    Wanted(f"L/{name}/p{number}.json", entry, task.chat, {"checker": task.checker, "item": task.item})
                )
            for entry, task in zip(chat.add(wanted), tasks, strict=True):
                entry.checker = task.checker.kind
                entries.append(entry)
        index = chat.index()
        index.prompts = entries
        build.add_index("l", index)

    def outline(self, run: Run, unable: Unable) -> Outline:
        arms = run.protocol.block_l.arms if run.protocol.block_l else ()
        commands = [f"block-l {arm}" for arm in arms if arm not in unable["l"]]
        return Outline(commands, {"serving": commands})

    def steps(self, run: Run, options: RunOptions) -> list[Step]:
        return [StagesStep(run, Target(label=arm, redo=options.redo)) for arm in able_arms(run, "l")]

    def read(self, records: Records) -> Results:
        return LongOutputResults(self, records)

    def method(self, protocol: Protocol) -> dict[str, Facts]:
        block = declared_stages(protocol)
        facts = [("Arms, in order", listed(block.arms)), ("Contents", listed(block.contents))]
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

    def summarize_files(self, files: LooseFiles, summary: FileSummary) -> None:
        summarize_stage_files(files, summary)

    def known_answers(self) -> dict[str, Iterable[KnownAnswer]]:
        from enginecompare.blocks.long_output.known_answers import checks

        return {"checkers": checks()}


def _measure(rate: ReplyRate, margins: Margins) -> Measure:
    def compare(baseline: _Arm, candidate: _Arm, question: Question) -> Difference | None:
        first, second = (side.results.replies[side.arm] for side in (baseline, candidate))
        return rate.difference(
            paired_replies(first, second), question.level, is_strict=candidate.results.records.is_strict
        )

    def figure(side: _Arm) -> str | None:
        share = side.results.summary.side_by_side[side.arm].rates[rate.metric]
        return f"{share.count} of {counted(share.n, 'reply', 'replies')}" if share else None

    return Measure(
        part="l",
        metric=rate.metric,
        title=f"{rate.title} in Block L",
        scale=POINTS,
        higher_is_better=rate.higher_is_better,
        tolerance=getattr(margins, rate.metric),
        compare=compare,
        figure=figure,
        why_no_difference="in every pair a reply failed or was too short to loop" if rate is LOOPED else "",
        gating="on request" if rate is PASSED else "by default",
    )


def _in_words(stage: Stage) -> str:
    return sentences(
        f"Up to {counted(stage.cap, 'token')} a reply, {stage.workers} at a time,"
        f" {counted(stage.replicates, 'request')} a prompt",
        f"Only {counted(stage.prompts, 'prompt')} of each content" if stage.prompts else "",
        f"Only {listed(stage.arms)}" if stage.arms else "",
        f"Gates: {listed(stage.gates)}" if stage.gates else "",
    )
