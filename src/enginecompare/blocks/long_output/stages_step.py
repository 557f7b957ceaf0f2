"""`ec block-l`: long replies in stages, each saved as it ends."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from enginecompare.base.console import note, progress
from enginecompare.base.errors import InputError
from enginecompare.base.gpus import read_gpus
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import timestamp
from enginecompare.base.text import counted, resolve_name
from enginecompare.blocks.long_output.receipt import (
    STAGES_RECEIPT,
    LogStart,
    LongRequest,
    NotStarted,
    StageRecord,
    StageSlot,
    StagesReceipt,
)
from enginecompare.blocks.long_output.reply_judging import analyse_replies
from enginecompare.blocks.long_output.reply_texts import ReplyText, write_reply_text
from enginecompare.blocks.long_output.stages import declared_stages, plan_stage, run_queue, stages_of
from enginecompare.blocks.long_output.stop_reasons import stop_reasons
from enginecompare.blocks.step import Progress, Step
from enginecompare.client.exchange import Exchange
from enginecompare.client.targets import Connection, Target, connect
from enginecompare.engines.arms import awaits_sources
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import BlockPrompts, Prompt, built, load_prompts, prompt_counts
from enginecompare.protocol.stages import StopCondition
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.redo import Redo, refuse_stale
from enginecompare.runs.run import Run


@dataclass(frozen=True)
class StagePlan:
    """What `--dry-run` prints of a stage."""

    stage: str
    cap: int
    workers: int
    gates: Sequence[StopCondition]
    requests: list[StageSlot]


class StagesStep(Step):
    def __init__(self, run: Run, target: Target, stages: Sequence[str] = (), ignore_gates: bool = False) -> None:
        self.run, self.target, self.ignore_gates = run, target.checked(run), ignore_gates
        self.block, label = declared_stages(run.protocol), self.target.label
        self.command = f"block-l {label}"
        self.name = self.target.receipt_name(STAGES_RECEIPT.path(label))
        counts = prompt_counts(run, "l", self.block.contents)
        self.planned = {
            name: StagePlan(
                name, target.max_tokens or spec.cap, spec.workers, spec.gates, plan_stage(self.block, name, counts)
            )
            for name, spec in self.block.stages.items()
            if name in stages_of(self.block, label)
        }
        names = [resolve_name("stage", name, self.planned) for name in stages]
        self.chosen = [plan for plan in self.planned.values() if plan.stage in names or not names]

    @cached_property
    def text_folder(self) -> Path:
        """Replies stay out of the run, which is published. A receipt that is written elsewhere has them beside it."""
        if isinstance(self.name, Path) and not self.name.resolve().is_relative_to(self.run.folder.resolve()):
            return self.name.with_name(f"{self.name.stem}-texts")
        return self.run.data / "replies" / Path(self.name).stem

    @cached_property
    def receipt(self) -> StagesReceipt:
        """As it stands on disk; changed in place from then on."""
        receipt = self.run.read(self.name, StagesReceipt)
        if receipt and receipt.label != self.target.label:
            raise InputError(f"{self.name} is the receipt of {receipt.label}. Choose another file.")
        return receipt or StagesReceipt(label=self.target.label, block="L", stages=[], abandoned=[])

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        index = built(self.run, PROMPT_INDEX, "l")
        prompts = {(entry.content, entry.prompt_index): entry.sha256 for entry in index.prompts}
        common = [*self.target.request_settings(self.run), self.block.extra_body, index.nonce.as_json()]
        return {
            slot.key: fingerprint(common, prompts[slot.content, slot.prompt_index], slot.seed, plan.cap, plan.workers)
            for plan in self.planned.values()
            for slot in plan.requests
        }

    def _held(self, plan: StagePlan) -> list[LongRequest]:
        stage = self.receipt.stage(plan.stage)
        return stage.requests if stage else []

    def _is_stale(self, request: LongRequest) -> bool:
        return request.fingerprint != self._fingerprints.get(request.key)

    def _stale(self) -> list[str]:
        return [request.key for plan in self.chosen for request in self._held(plan) if self._is_stale(request)]

    def _stays(self, request: LongRequest) -> bool:
        return not (self._is_stale(request) or self.target.redo.covers(failed=request.failed))

    def _remaining(self, plan: StagePlan) -> list[StageSlot]:
        done = {request.key for request in self._held(plan) if self._stays(request)}
        return [slot for slot in plan.requests if slot.key not in done]

    def why_stopped(self, up_to: StagePlan | None = None) -> str | None:
        """Why the stages after a closed gate, as far as `up_to`, may not run."""
        for plan in self.planned.values():
            stage = self.receipt.stage(plan.stage)
            if stage and stage.gate_reasons and not self.ignore_gates:
                return f"the gate of stage {plan.stage} is closed: {'; '.join(stage.gate_reasons)}"
            if plan is up_to:
                break
        return None

    def failed_requests(self) -> int:
        return sum(request.failed for plan in self.chosen for request in self._held(plan))

    def failures(self) -> list[str]:
        failed, stopped = self.failed_requests(), self.why_stopped()
        return [f"{self.command}: {stopped or counted(failed, 'failed request')}"] if failed or stopped else []

    def progress(self) -> list[Progress]:
        if awaits_sources(self.run, self.target.label):
            return [Progress(self.command, "to do")]
        total = sum(len(plan.requests) for plan in self.chosen)
        missing = sum(len(self._remaining(plan)) for plan in self.chosen)
        counts = Progress.counting(self.command, "replies", total=total, missing=missing, stale=len(self._stale()))
        if missing and (reason := self.why_stopped()):
            return [Progress(self.command, "blocked", f"{counts.detail}; {reason}")]
        return [counts]

    def work(self) -> Generator[str, None, None]:
        prompts, label, receipt = load_prompts(self.run, "l"), self.target.label, self.receipt
        refuse_stale(self.target.redo, f"Block L of {label}", [f"request {key}" for key in self._stale()])
        todo = [(plan, slots) for plan in self.chosen if (slots := self._remaining(plan))]
        for plan, _ in todo:
            if self.target.redo is not Redo.NONE and (stage := receipt.stage(plan.stage)):
                receipt.abandoned += [
                    request for request in stage.requests if request.failed and not self._stays(request)
                ]
                stage.requests, stage.gate_reasons = list(filter(self._stays, stage.requests)), []

        with self.run.step("block-l"):
            if not todo:
                note(f"Block L of {label}: already measured")
            elif not self.why_stopped(todo[0][0]):
                with connect(self.run, self.target, self.block.extra_body) as connection:
                    connection.begin(receipt, self.run, self.target.redo)
                    receipt.text_dir = str(self.text_folder.absolute())
                    receipt.gates_ignored |= self.ignore_gates
                    for plan, slots in todo:
                        if not self.why_stopped(plan):
                            yield from self._run_stage(plan, slots, prompts, connection)
                            analyse_replies(self.run, self.name, self.text_folder)
            if receipt.stages:
                self._save()
            analyse_replies(self.run, self.name, self.text_folder)

    def analyse_again(self) -> None:
        if not self.receipt.stages:
            raise InputError(f"There are no replies of {self.target.label} to analyse: {self.name} does not exist.")
        with self.run.step("block-l"):
            analyse_replies(self.run, self.name, self.text_folder, again=True)

    def _run_stage(
        self, plan: StagePlan, slots: list[StageSlot], prompts: BlockPrompts, connection: Connection
    ) -> Iterator[str]:
        launch, stage = connection.launch, self.receipt.stage(plan.stage)
        if stage is None:
            stage = StageRecord(
                stage=plan.stage, started=timestamp(), requests=[], telemetry=[], cap=plan.cap, concurrency=plan.workers
            )
            self.receipt.stages.append(stage)
        stage.cap, stage.concurrency, stage.gate, stage.gate_reasons = plan.cap, plan.workers, "pending", []
        # A resumed stage answers for all that its server has logged since the stage first began on it.
        if stage.log_start is None or stage.log_start.launch != launch.state.record:
            stage.log_start = LogStart(
                launch=launch.state.record, characters=len(launch.server.log(launch.state.handle))
            )
        self._save(coming_from=launch.state.record)

        stops = "errors" in plan.gates and not self.ignore_gates
        waiting = deque([] if stops and any(request.failed for request in stage.requests) else slots)
        with connection.telemetry.watching() as watch:
            for request in self._send(plan, waiting, prompts, connection):
                self.run.append(self.name, StagesReceipt, request)
                stage.requests.append(request)
                if stops and request.failed:
                    waiting.clear()
                yield request.key

        log = launch.server.log(launch.state.handle)[stage.log_start.characters :]
        stage.unset("log_start")
        stage.telemetry.append(watch)
        stage.gate_reasons = stop_reasons(plan.gates, stage.requests, log, watch.samples)
        stage.finished, stage.gate = timestamp(), "closed" if stage.gate_reasons else "open"
        stage.gates_checked = [
            name
            for name in plan.gates
            if name == "errors" or launch.server.launches or (name == "memory" and read_gpus())
        ]
        self._save()

    def _send(
        self, plan: StagePlan, waiting: deque[StageSlot], prompts: BlockPrompts, connection: Connection
    ) -> Iterator[LongRequest]:
        label, conversation = self.target.label, connection.conversation
        attempts: dict[str, int] = {}

        def nonce(slot: StageSlot) -> str:
            return prompts.nonces.nonce(f"{self.receipt.nonce_salt}:{plan.stage}:{attempts[slot.key]}", slot.seed)

        def prompt(slot: StageSlot) -> Prompt:
            return prompts.of(slot.content)[slot.prompt_index]

        def prepare(slot: StageSlot) -> Exchange:
            attempts[slot.key] = connection.attempts.next(f"L/{slot.key}")
            return conversation.exchange(prompts.nonces.prepend(nonce(slot), prompt(slot).message), plan.cap, slot.seed)

        with progress(f"Block L, {label}, {plan.stage}", len(waiting) * plan.cap) as advance:
            for slot, reply in run_queue(waiting, prepare, plan.workers, plan.cap, advance):
                request_id, attempt = f"{label}-{slot.key}", attempts[slot.key]
                file = f"{request_id}-a{attempt}.json.gz"
                yield conversation.record(
                    LongRequest,
                    reply,
                    prompt(slot),
                    **slot.model_dump(exclude={"prompt_index"}),
                    request_id=request_id,
                    cap=plan.cap,
                    nonce=nonce(slot),
                    attempt=attempt,
                    text_file=file,
                    text_file_sha256=write_reply_text(self.text_folder / file, request_id, ReplyText.of(reply)),
                    launch=connection.launch.state.record,
                    fingerprint=self._fingerprints[slot.key],
                )

    def _save(self, coming_from: str | None = None) -> None:
        """`coming_from` is the launch of the requests that are about to be appended."""
        receipt, deviations, index = self.receipt, self.target.deviations(self.run), PROMPT_INDEX.path("l")
        receipt.stages = list(filter(None, map(receipt.stage, self.planned)))
        for stage in receipt.stages:
            sent, reason = {request.key for request in stage.requests}, "; ".join(stage.gate_reasons) or "not reached"
            slots = self.planned[stage.stage].requests
            stage.not_started = [NotStarted(**dict(slot), reason=reason) for slot in slots if slot.key not in sent]
            stage.errors = stage.count_errors()
            if stage.cap != (frozen := self.block.stages[stage.stage].cap):
                deviations.append(Deviation(key=f"block_l.stages.{stage.stage}.cap", frozen=frozen, used=stage.cap))
        if receipt.gates_ignored:
            deviations.append(Deviation(key="block_l.stages.gates", frozen="enforced", used="ignored"))
        whole = {stage.stage for stage in receipt.stages if not stage.not_started}
        if all(plan.stage in whole for plan in self.chosen):
            receipt.finish()
        launches = {coming_from, *(request.launch for request in receipt.requests)}
        inputs = self.run.inputs(index, *sorted(filter(None, launches)))
        receipt.index_sha256 = inputs[index]
        self.run.write(self.name, receipt, inputs, deviations)
