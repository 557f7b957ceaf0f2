"""What Block T's records should hold, and what they do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import isclose
from typing import NamedTuple

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.blocks.throughput.grid import CACHE_PROBE_TEXT, PlannedBatch, Subset, declared_grid
from enginecompare.blocks.throughput.records import Batch, CacheProbeRecord, GridReceipt
from enginecompare.client.targets import Target
from enginecompare.engines.arms import is_sized_otherwise
from enginecompare.engines.identity import Origins
from enginecompare.prompts.index import PROMPT_INDEX, PROMPTS_MANIFEST, PromptIndex
from enginecompare.prompts.nonces import Nonces
from enginecompare.prompts.prompt_set import built, prompt_counts
from enginecompare.protocol.grid import BlockT
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage

PROBING = "cache-probe"
_SUBJECTS = {"main": "Block T", "drift": "the drift repeat", "drift-at-once": "the first drift repeat"}


class Phase(NamedTuple):
    arm: str
    name: str
    """One of `PHASES`, or `PROBING`."""

    @property
    def command(self) -> Command:
        return Command("block-t", self.arm, () if self.name == "main" else (f"--{self.name}",))


def phases(block: BlockT, arms: list[str]) -> list[Phase]:
    """Each arm's grid, then the repeats of the drift cells that wait for all of them, then the probes.

    Rounds are a step of all arms together, and leave only the probes.
    """
    drift, probe, order = block.drift, block.cache_probe, []
    for arm in () if block.rounds else arms:
        order += [Phase(arm, "main"), *([Phase(arm, "drift-at-once")] if drift and arm in drift.at_once else [])]
    order += [Phase(arm, "drift") for arm in arms if drift and arm in (drift.arms or arms)]
    return order + [Phase(arm, PROBING) for arm in arms if probe and arm in probe.arms]


def in_declared_mode(run: Run, target: Target) -> Target:
    return replace(target, capture=declared_grid(run.protocol).launch == "capture")


def nonce_of(nonces: Nonces, salt: str, kind: str, seed: int, renewals: int = 0) -> str:
    return nonces.nonce(f"{salt}:{renewals}" if renewals else salt, "cached-cell" if kind == "cached" else seed)


class BatchPlan:
    """What one label's batches must be."""

    def __init__(self, run: Run, target: Target, *, phase: str = "main", order: Sequence[object] = ()) -> None:
        """`order` holds the settings of its rounds, if it is measured in rounds."""
        self.run, self.target, self.block = run, in_declared_mode(run, target), declared_grid(run.protocol)
        self.phase, self.command, self._order = phase, Phase(target.label, phase).command, order
        self.max_tokens = target.max_tokens or self.block.max_tokens

    @cached_property
    def _index(self) -> PromptIndex:
        return built(self.run, PROMPT_INDEX, "t")

    @cached_property
    def settings_fingerprint(self) -> str:
        settings = *self.target.request_settings(self.run), *self._order
        return fingerprint(*settings, self.block.extra_body, self.max_tokens, self._index.nonce.as_json())

    @cached_property
    def _prompts(self) -> dict[tuple[str, int | None], list[str]]:
        """The hash of each prompt, by content and length."""
        prompts: dict[tuple[str, int | None], list[str]] = {}
        for entry in self._index.cells:
            prompts.setdefault((entry.content, entry.input_length), []).append(entry.sha256)
        return prompts

    def fingerprint(self, batch: PlannedBatch) -> str:
        prompts, window = self._prompts[batch.slot.content, batch.slot.length], [batch.seconds] if batch.due_s else []
        return fingerprint(self.settings_fingerprint, prompts, batch.seeds, *window)

    def held_against(
        self,
        wanted: Sequence[PlannedBatch],
        allowed: Sequence[PlannedBatch],
        receipt: GridReceipt | None,
        first: GridReceipt | None = None,
    ) -> Coverage:
        """A drift repeat must come from the engine that made the `first` measurement."""
        label, planned = self.target.label, {batch.slot.key: batch for batch in (*allowed, *wanted)}
        coverage = Coverage(
            part="t",
            arm=label,
            subject=f"{_SUBJECTS[self.phase]} of {label}",
            command=self.command,
            items="batches",
            planned=[batch.slot.key for batch in wanted if batch.slot.kind != "warmup"],
        )
        if receipt is None or not receipt.batches:
            coverage.missing = list(coverage.planned)
            return coverage
        engine = receipt.engine(self.run)
        is_current = not is_sized_otherwise(self.run.protocol, label, engine.identity)
        is_current &= not (first and first.engine(self.run).identity.changes(engine.identity))
        is_fresh = {}
        for batch in receipt.batches:
            # Also beyond the plan: the batches of one receipt must be of one kind.
            if not is_current or batch.settings_fingerprint != self.settings_fingerprint:
                is_fresh[batch.key] = False
            elif plan := planned.get(batch.key):
                is_fresh[batch.key] = batch.fingerprint == self.fingerprint(plan)
                if is_fresh[batch.key] and (fault := next(self._faults(batch, plan), None)):
                    coverage.faults[batch.key] = fault
        coverage.count([batch.key for batch in receipt.batches], is_fresh)
        coverage.missing += [
            one.slot.key for one in wanted if one.slot.kind == "warmup" and not receipt.of_kind("warmup")
        ]
        coverage.hold_to_one_engine(engine, receipt.origins)
        coverage.failed, coverage.deviates = len(receipt.failures), receipt.deviates
        return coverage

    def _faults(self, batch: Batch, plan: PlannedBatch) -> Iterator[str]:
        groups = [batch.primer, *batch.groups] if batch.kind == "cached" or batch.primer else batch.groups
        sent = [[(one.prompt_index, one.stream, one.seed) for one in group] for group in groups]
        if sent != [[(one.prompt_index, one.stream, one.seed) for one in group] for group in plan.groups]:
            yield f"holds {sum(map(len, sent))} requests, which are not the {len(plan.seeds)} that are planned"
        if f":{self.phase}:{batch.kind}:" not in batch.nonce_salt:
            yield "was sent in another phase"
        if plan.due_s and not _came_as_planned(batch, plan):
            yield "holds requests that were due at other times than are planned"
        prompts, nonces = self._prompts[batch.content, batch.length], self._index.nonce.nonces
        for request in (request for group in groups for request in group):
            nonce = nonce_of(nonces, batch.nonce_salt, batch.kind, request.seed, request.renewals)
            if (request.prompt_sha256, request.nonce) != (prompts[request.prompt_index], nonce):
                yield f"holds a request (seed {request.seed}) whose prompt or nonce is that of another"


def _came_as_planned(batch: Batch, plan: PlannedBatch) -> bool:
    arrivals = batch.arrivals
    return (
        arrivals is not None
        and arrivals.seconds == plan.seconds
        and all(
            isclose(request.t_due or 0, arrivals.t_start + due_s, abs_tol=1e-5, rel_tol=0)
            and (request.t_due or 0) <= request.t_send
            for request, due_s in zip(batch.requests, plan.due_s, strict=False)
        )
    )


class GridPlan(BatchPlan):
    """One label's grid, or its repeat of the drift cells, where arms are measured one after another."""

    def __init__(self, run: Run, target: Target, subset: Subset | None = None, *, phase: str = "main") -> None:
        super().__init__(run, target, phase=phase)
        counts, repeated = prompt_counts(run, "t", self.block.contents), None if phase == "main" else self.block.drift
        self.frozen = Subset().plan(self.block, target.label, counts, repeated)
        self.chosen = subset.plan(self.block, target.label, counts, repeated) if subset else self.frozen

    def coverage(self, receipt: GridReceipt | None, first: GridReceipt | None = None) -> Coverage:
        return self.held_against(self.chosen, self.frozen, receipt, first)


class ProbePlan:
    """One label's cache probe."""

    def __init__(self, run: Run, target: Target) -> None:
        if (spec := declared_grid(run.protocol).cache_probe) is None:
            raise InputError("This protocol declares no cache probe: add [block_t.cache_probe].")
        self.run, self.target, self.spec = run, in_declared_mode(run, target), spec
        self.command = Phase(target.label, PROBING).command

    @property
    def text_sha256(self) -> str:
        return built(self.run, PROMPTS_MANIFEST).files[CACHE_PROBE_TEXT]

    @property
    def fingerprint(self) -> str:
        settings = self.spec.declared("lengths", "sends", "max_tokens")
        return fingerprint(self.target.fingerprint(self.run), settings, self.text_sha256)

    def coverage(self, record: CacheProbeRecord | None) -> Coverage:
        label, planned = self.target.label, [f"length {length}" for length in dict.fromkeys(self.spec.lengths)]
        coverage = Coverage(
            part="t",
            arm=label,
            subject=f"the cache probe of {label}",
            command=self.command,
            items="lengths",
            planned=planned,
            missing=planned,
            bears_on_measures=False,
        )
        if record is None:
            return coverage
        origins = list(dict.fromkeys(send.origin(record.launch, None) for send in record.requests))
        engine = Origins(self.run, record.identity, origins)
        is_fresh = record.fingerprint == self.fingerprint
        is_fresh &= not is_sized_otherwise(self.run.protocol, label, engine.identity)
        held = list(dict.fromkeys(f"length {probed.length}" for probed in record.lengths))
        coverage.count(held, dict.fromkeys(planned if is_fresh else held, is_fresh))
        sends = [(probed.length, len(probed.sends)) for probed in record.lengths]
        if is_fresh and not coverage.missing and sends != [(length, self.spec.sends) for length in self.spec.lengths]:
            coverage.faults[held[0]] = "holds other sends than are planned"
        coverage.hold_to_one_engine(engine, dict.fromkeys(held, origins))
        coverage.failed = sum(send.failed for send in record.requests)
        return coverage
