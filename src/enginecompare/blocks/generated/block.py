"""The panel of generated text, as the rest of ec meets it."""

from enginecompare.blocks.block import Block, Outline, Results, Unable
from enginecompare.blocks.generated.drafting import GeneratedDrafter
from enginecompare.blocks.generated.measures import contrasts
from enginecompare.blocks.generated.plan import (
    GeneratedPlan,
    build_panel_prompts,
    declared_panel,
    part_command,
    ways_of,
)
from enginecompare.blocks.generated.records import CONDITIONS, FOLDER, GENERATED_RECEIPT, SCORES
from enginecompare.blocks.generated.results import GeneratedResults
from enginecompare.blocks.generated.sampler import sampler_checks
from enginecompare.blocks.generated.steps import TEACHER_TOP_K, PanelStep
from enginecompare.blocks.records import Records
from enginecompare.compare.measure import Measure
from enginecompare.display.page import Facts, listed
from enginecompare.engines.adapter import Engine
from enginecompare.engines.arms import reason_not_served
from enginecompare.inspection.inspection import MAX_REQUESTS, Inspection, require_within
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import PromptBuild
from enginecompare.protocol.generated import GENERATED
from enginecompare.protocol.model import Protocol
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.step import RunOptions, Step


class GeneratedText(Block):
    name = GENERATED
    title = "Generated text"
    records = (GENERATED_RECEIPT, SCORES)
    bulk_data = {FOLDER: "generated replies cannot be shown, scored again or set beside those of a new arm"}
    drafter = GeneratedDrafter()
    letter = "q"

    def parts(self, protocol: Protocol) -> list[str]:
        return [GENERATED] if protocol.generated else []

    def measures(self, protocol: Protocol) -> list[Measure]:
        panel = protocol.generated
        if panel is None:
            return []
        of_sampler = sampler_checks(protocol.margins) if "sampling" in panel.conditions else []
        return [*(one.measure(protocol.margins) for one in contrasts(panel)), *(one.measure for one in of_sampler)]

    def cannot(self, run: Run, part: str, engine: Engine) -> str | None:
        panel, arm = declared_panel(run.protocol), engine.setup.name
        if arm == panel.teacher and (reason := engine.cannot_capture(TEACHER_TOP_K)):
            raise run.bundle.error(("generated", "teacher"), f"Arm {arm} cannot be the teacher: {reason}.")
        return reason_not_served(engine) if arm in panel.arms else None

    def prompt_settings(self, protocol: Protocol) -> object:
        if (panel := protocol.generated) is None:
            return None
        return panel.declared("tasks", "prompts", "seed", "long_tokens", "context"), "long" in panel.conditions

    def build_prompts(self, build: PromptBuild) -> None:
        build_panel_prompts(build, declared_panel(build.protocol))

    def outline(self, run: Run, unable: Unable) -> Outline:
        if (panel := run.protocol.generated) is None:
            return Outline()
        arms = [arm for arm in panel.arms if arm not in unable[GENERATED]]
        commands = [Command("generate")] if panel.stop_early else list(map(part_command, [*arms, None]))
        return Outline(commands, {"generating": commands})

    def steps(self, run: Run, options: RunOptions) -> list[Step]:
        plan = GeneratedPlan(run)
        if plan.panel.stop_early:
            return [PanelStep.whole(plan)]
        return [PanelStep.part(plan, arm) for arm in (*plan.arms, None)]

    def read(self, records: Records) -> Results:
        return GeneratedResults(self, records)

    def method(self, protocol: Protocol) -> dict[str, Facts]:
        panel = declared_panel(protocol)
        ways = {"load": f" ({panel.streams} at once)", "long": f" ({panel.long_tokens:,} tokens)"}
        conditions = listed(CONDITIONS.get(name, "sampled") + ways.get(name, "") for name in panel.conditions)
        facts = [
            ("Arms", f"{listed(panel.arms)}, scored by {panel.teacher}"),
            ("Replies", f"Temperature 0, no penalties, and at most {panel.max_tokens:,} tokens"),
            ("Also sent", conditions),
            ("Stopping", "At the first planned look that decides every verdict" if panel.stop_early else ""),
            ("Margins", f"Regret {protocol.margins.kl:g} nats, blunders {100 * protocol.margins.blunders:g} points"),
        ]
        return {self.title: facts}

    def require_small(self, inspection: Inspection) -> None:
        if (panel := inspection.protocol.generated) and (index := inspection.run.find(PROMPT_INDEX, GENERATED)):
            replies = len(index.prompts) * len(panel.arms) * len(ways_of(panel.conditions))
            require_within(self.title, "planned requests", replies, MAX_REQUESTS)
