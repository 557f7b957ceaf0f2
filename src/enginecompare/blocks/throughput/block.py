"""Block T, as the rest of ec meets it."""

from enginecompare.base.text import counted
from enginecompare.blocks.block import Block, Outline, Results, Unable
from enginecompare.blocks.records import Records
from enginecompare.blocks.throughput.drafting import GridDrafter
from enginecompare.blocks.throughput.grid import build_grid_prompts, declared_grid, grid_cells
from enginecompare.blocks.throughput.measures import throughput_measures
from enginecompare.blocks.throughput.plan import PROBING, phases
from enginecompare.blocks.throughput.records import CACHE_PROBE, GRID_RECEIPT, PHASES
from enginecompare.blocks.throughput.results import ThroughputResults
from enginecompare.blocks.throughput.rounds import ROUNDS_COMMAND
from enginecompare.blocks.throughput.steps import CacheProbeJob, GridJob, GridRounds
from enginecompare.blocks.throughput.summary import THROUGHPUT_SUMMARY
from enginecompare.blocks.throughput.sustained import limits_in_words
from enginecompare.client.targets import Target
from enginecompare.compare.measure import Measure
from enginecompare.display.page import Facts, listed, listed_settings
from enginecompare.engines.adapter import Engine
from enginecompare.engines.arms import able_arms, reason_not_served
from enginecompare.inspection.inspection import MAX_REQUESTS, Inspection, require_within
from enginecompare.prompts.prompt_set import PromptBuild
from enginecompare.protocol.grid import OWN_LENGTH, Cells
from enginecompare.protocol.model import Protocol
from enginecompare.runs.run import Run
from enginecompare.schedule.step import RunOptions, Step


class Throughput(Block):
    name = "t"
    title = "Throughput"
    records = (*PHASES.values(), CACHE_PROBE)
    derived = (THROUGHPUT_SUMMARY,)
    drafter = GridDrafter()

    def measures(self, protocol: Protocol) -> list[Measure]:
        return throughput_measures(protocol) if protocol.block_t else []

    def cannot(self, run: Run, part: str, engine: Engine) -> str | None:
        return reason_not_served(engine) or engine.cannot_be_timed()

    def prompt_settings(self, protocol: Protocol) -> object:
        return protocol.block_t and protocol.block_t.declared("lengths", "contents", "cache_probe")

    def build_prompts(self, build: PromptBuild) -> None:
        build_grid_prompts(build, declared_grid(build.protocol))

    def outline(self, run: Run, unable: Unable) -> Outline:
        block = run.protocol.block_t
        order = phases(block, [arm for arm in block.arms if arm not in unable["t"]]) if block else []
        commands = [*([ROUNDS_COMMAND] if block and block.rounds else []), *(phase.command for phase in order)]
        return Outline(commands, {"serving": commands})

    def steps(self, run: Run, options: RunOptions) -> list[Step]:
        block, arms = declared_grid(run.protocol), able_arms(run, "t")
        jobs = (
            CacheProbeJob(run, Target(label=arm)) if name == PROBING else GridJob(run, Target(label=arm), phase=name)
            for arm, name in phases(block, arms)
        )
        rounds = [GridRounds(run, Target(label=""))] if block.rounds and arms else []
        return [*rounds, *(job.as_step() for job in jobs)]

    def read(self, records: Records) -> Results:
        return ThroughputResults(self, records)

    def method(self, protocol: Protocol) -> dict[str, Facts]:
        block = declared_grid(protocol)
        rounds, load = block.rounds, block.sustained
        times = f"in up to {rounds.cap} rounds" if rounds else f"{counted(block.replicates, 'replicate')} of each"
        lengths = " / ".join(f"{length:,}" for length in block.lengths)
        facts = [
            ("Arms, in shuffled order" if rounds else "Arms, in order", listed(block.arms)),
            ("Prompt lengths", "Their own" if OWN_LENGTH in block.lengths else f"{lengths} tokens"),
            ("Contents", listed(block.contents)),
            ("Streams", listed(block.levels)),
            ("Size", f"{counted(len(grid_cells(block)), 'cell')}, {times}"),
            ("Replies", f"Up to {counted(block.max_tokens, 'token')}"),
            ("Added to requests", listed_settings(block.extra_body)),
            ("Measured again", f"For the noise band: {_in_words(block.drift)}" if block.drift else ""),
            ("Also at once, in the same launch", listed(block.drift.at_once) if block.drift else ""),
            ("Launched", "In capture mode, so these are not the speeds of serving" * (block.launch == "capture")),
            *(("Skipped", f"{_in_words(skip)}. Reason: {skip.reason}") for skip in block.skips),
        ]
        if load:
            rates = f"{listed([f'{rate:g}' for rate in load.rates])} requests a second, for {load.seconds:g} s each"
            facts.append(("Sustained load", f"{rates}. Limits: {limits_in_words(load)}"))
        return {"Throughput grid": facts}

    def require_small(self, inspection: Inspection) -> None:
        if block := inspection.protocol.block_t:
            prompts = inspection.most_prompts("t", block.contents)
            streams = sum(max(cell.level, prompts) for cell in grid_cells(block))
            of_an_arm = float(block.replicates * streams)
            if rounds := block.rounds:
                arrivals = block.sustained.seconds * sum(block.sustained.rates) if block.sustained else 0
                of_an_arm += rounds.cap * (
                    rounds.most_passes * sum(cell.level for cell in grid_cells(block)) + arrivals
                )
            requests = inspection.most_labels(GRID_RECEIPT) * round(of_an_arm)
            require_within("Block T", "planned requests", requests, MAX_REQUESTS)


def _in_words(cells: Cells) -> str:
    chosen = {"arms": cells.arms, "lengths": cells.lengths, "contents": cells.contents, "streams": cells.levels}
    return "; ".join(f"{name} {listed(values)}" for name, values in chosen.items() if values) or "every cell"
