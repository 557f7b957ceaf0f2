"""What Block L's records should hold, and what they do."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.blocks.long_output.records import LongRequest, ReplyAnalysis, StageSlot, StagesReceipt
from enginecompare.client.targets import Target
from enginecompare.engines.arms import is_sized_otherwise
from enginecompare.prompts.index import PROMPT_INDEX, IndexedPrompt, PromptIndex
from enginecompare.prompts.nonces import Nonces
from enginecompare.prompts.prompt_set import built, prompt_counts
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.stages import BlockL, StopCondition
from enginecompare.protocol.tasks import Content
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage


def declared_stages(protocol: Protocol) -> BlockL:
    if protocol.block_l is None:
        raise InputError("This protocol has no Block L.")
    return protocol.block_l


def grades_answers(protocol: Protocol) -> bool:
    """Whether every prompt of the block has an answer to grade by."""
    return has_answers(protocol, *declared_stages(protocol).contents.values())


def has_answers(protocol: Protocol, *contents: Content) -> bool:
    """Whether all their tasks are graded as short answers."""
    return all(protocol.tasks[name].has_answers for content in contents for name in content.tasks)


def stages_of(block: BlockL, arm: str) -> list[str]:
    """An arm that the protocol does not know runs every stage."""
    return [name for name, stage in block.stages.items() if arm in (stage.arms or [arm]) or arm not in block.arms]


def plan_stage(block: BlockL, name: str, prompts: Mapping[str, int]) -> list[StageSlot]:
    stage, seed = block.stages[name], block.seed + 10**6 * list(block.stages).index(name)
    return [
        StageSlot(
            stage=name, content=content, prompt_index=index, rep=rep, seed=seed + 10**5 * place + 1000 * index + rep
        )
        for rep in range(stage.first_replicate, stage.first_replicate + stage.replicates)
        for index in range(stage.prompts or max(prompts.values()))
        for place, content in enumerate(block.contents)
        if index < prompts[content]
    ]


@dataclass(frozen=True)
class StagePlan:
    """What `--dry-run` prints of a stage."""

    stage: str
    cap: int
    workers: int
    gates: Sequence[StopCondition]
    requests: list[StageSlot]


def nonce_of(
    nonces: Nonces, receipt: StagesReceipt, slot: StageSlot, attempt: int, prompt: IndexedPrompt
) -> str | None:
    if prompt.nonce_place == "none":
        return None
    return nonces.nonce(f"{receipt.nonce_salt}:{slot.stage}:{attempt}", slot.seed)


class StagesPlan:
    """One label's stages."""

    def __init__(self, run: Run, target: Target, caps: dict[str, int] | None = None) -> None:
        """`caps` holds those that deviate from the protocol."""
        self.run, self.block = run, declared_stages(run.protocol)
        self.target = replace(target, greedy=self.block.greedy)
        self.command = Command("block-l", target.label)
        counts = prompt_counts(run, "l", self.block.contents)
        self.stages = {
            name: StagePlan(
                name,
                (caps or {}).get(name) or target.max_tokens or spec.cap,
                spec.workers,
                spec.gates,
                plan_stage(self.block, name, counts),
            )
            for name, spec in self.block.stages.items()
            if name in stages_of(self.block, target.label)
        }

    @cached_property
    def _index(self) -> PromptIndex:
        return built(self.run, PROMPT_INDEX, "l")

    @cached_property
    def _prompts(self) -> dict[tuple[str, int], IndexedPrompt]:
        return {(entry.content, entry.prompt_index): entry for entry in self._index.prompts}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        common = [*self.target.request_settings(self.run), self.block.extra_body, self._index.nonce.as_json()]
        return {
            slot.key: fingerprint(
                common, self._prompts[slot.content, slot.prompt_index].sha256, slot.seed, plan.cap, plan.workers
            )
            for plan in self.stages.values()
            for slot in plan.requests
        }

    def closed_gate(self, receipt: StagesReceipt, up_to: str | None = None) -> str | None:
        """Why the stages after a closed gate, as far as `up_to`, may not run."""
        for name in self.stages:
            if (stage := receipt.stage(name)) and stage.gate_reasons:
                return f"the gate of stage {name} is closed: {'; '.join(stage.gate_reasons)}"
            if name == up_to:
                break
        return None

    def coverage(self, receipt: StagesReceipt | None, analyses: Sequence[ReplyAnalysis] | None = None) -> Coverage:
        """With `analyses`, a reply that has none counts as missing."""
        label, slots = self.target.label, {slot.key: slot for plan in self.stages.values() for slot in plan.requests}
        coverage = Coverage(
            part="l", arm=label, subject=f"Block L of {label}", command=self.command, items="replies", planned=[*slots]
        )
        if receipt is None or not receipt.requests:
            coverage.missing = list(slots)
            return coverage
        engine = receipt.engine(self.run)
        is_current = not is_sized_otherwise(self.run.protocol, label, engine.identity)
        is_fresh = {}
        for stage in receipt.stages:
            for request in (request for request in stage.requests if request.key in slots):
                is_fresh[request.key] = is_current and request.fingerprint == self.fingerprints[request.key]
                faults = self._faults(receipt, stage.stage, request, slots[request.key])
                if is_fresh[request.key] and (fault := next(faults, None)):
                    coverage.faults[request.key] = fault
        coverage.count([request.key for request in receipt.requests], is_fresh)
        coverage.hold_to_one_engine(engine, receipt.origins)
        coverage.failed = sum(request.failed for request in receipt.requests)
        coverage.obstacle = (coverage.missing and self.closed_gate(receipt)) or ""
        if analyses is not None:
            _count_analyses(coverage, receipt, analyses)
        return coverage

    def _faults(self, receipt: StagesReceipt, stage: str, request: LongRequest, slot: StageSlot) -> Iterator[str]:
        if request.stage != stage:
            yield f"stands in stage {stage}"
        planned = f"{receipt.label}-{slot.key}", slot.seed, self.stages[slot.stage].cap
        if (request.request_id, request.seed, request.cap) != planned:
            yield "has another name, seed or cap than is planned"
        prompt = self._prompts[slot.content, slot.prompt_index]
        nonce = nonce_of(self._index.nonce.nonces, receipt, slot, request.attempt, prompt)
        if (request.prompt_sha256, request.nonce) != (prompt.sha256, nonce):
            yield "has the prompt or nonce of another request"


def _count_analyses(coverage: Coverage, receipt: StagesReceipt, analyses: Sequence[ReplyAnalysis]) -> None:
    keys = {(request.request_id, request.text_file_sha256): request.key for request in receipt.requests}
    times = Counter((analysis.request_id, analysis.text_file_sha256) for analysis in analyses)
    coverage.missing += [key for text, key in keys.items() if text not in times]
    coverage.surplus += [f"the analysis of {text[0]}" for text in times if text not in keys]
    coverage.faults |= {keys[text]: "is analysed twice" for text in keys if times[text] > 1}
