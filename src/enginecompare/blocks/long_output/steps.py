"""`ec block-l`: long replies in stages, and the check between two stages."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from enginecompare.base.chats import Chat
from enginecompare.base.console import Advance
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import timestamp
from enginecompare.base.text import counted, resolve_name, strip_colours
from enginecompare.blocks.long_output.analysis import analyse_replies
from enginecompare.blocks.long_output.checkers.judge import call_status
from enginecompare.blocks.long_output.plan import StagePlan, StagesPlan, declared_stages, nonce_of
from enginecompare.blocks.long_output.records import (
    STAGES_RECEIPT,
    Analyses,
    LogStart,
    LongRequest,
    NotStarted,
    ReplyText,
    StageRecord,
    StageSlot,
    StagesReceipt,
    analyses_beside,
    write_reply_text,
)
from enginecompare.blocks.receipts import ReceiptJob
from enginecompare.client.connection import Connection
from enginecompare.client.conversation import Conversation, Dialogue
from enginecompare.client.reply import Reply
from enginecompare.client.request import Request
from enginecompare.client.streams import Sendable, run_queue
from enginecompare.client.targets import Target
from enginecompare.client.telemetry import Sample
from enginecompare.engines.arms import awaits_sources
from enginecompare.prompts.grading import Checker
from enginecompare.prompts.prompt_set import BlockPrompts, Prompt
from enginecompare.protocol.stages import StopCondition
from enginecompare.runs.afresh import Attic
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Run
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.step import Items, Step, Turn

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|\bOOM\b|oom-kill|failed to allocate|std::bad_alloc", re.IGNORECASE
)
# Levels as loggers print them; the bare word "error" turns up in healthy logs.
_ERROR = re.compile(
    r"(?:^|[\s\[])(?:ERROR|CRITICAL|FATAL)(?:[\s:\]]|$)|panicked|Traceback \(most recent call last\)|CUDA error"
)
# Engines fill a card on purpose, to a fraction such as 0.97. This much leaves no room for anything.
_FULL_GPU_SHARE = 0.995


def stop_reasons(
    conditions: Collection[StopCondition],
    requests: Sequence[Request],
    log: str,
    samples: Sequence[Sample],
    set_aside: Callable[[str], object] = lambda lines: "its log",
) -> list[str]:
    """Why later stages should not run, from what was logged and sampled since the stage began.

    A line of a log may quote a prompt, so `set_aside` keeps the lines and says where.
    """
    reasons = []
    if "errors" in conditions and (errors := [request.failure for request in requests if request.failed]):
        reasons.append(f"{counted(len(errors), 'request')} failed, the first with {errors[0]}")
    lines = strip_colours(log).splitlines()
    memory = [line for line in lines if _OUT_OF_MEMORY.search(line)] if {"log", "memory"} & set(conditions) else []
    other = [line for line in lines if _ERROR.search(line) and line not in memory] if "log" in conditions else []
    for what, logged in (("out-of-memory line", memory), ("error line", other)):
        if logged:
            place = set_aside("".join(f"{line}\n" for line in logged))
            reasons.append(f"the engine logged {counted(len(logged), what)}, in {place}")
    full = {
        gpu.index
        for sample in samples
        for gpu in sample.gpus
        if gpu.own and gpu.total_mib and (gpu.used_mib or 0) > _FULL_GPU_SHARE * gpu.total_mib
    }
    if "memory" in conditions and full:
        reasons.append(
            f"the memory of GPU {', '.join(map(str, sorted(full)))} was more than {_FULL_GPU_SHARE:.1%} full"
        )
    return reasons


def host_reasons(conditions: Collection[StopCondition], samples: Sequence[Sample], least_gib: float) -> list[str]:
    """An engine that leaks ends by taking the host down, so this also stops the stage that is running."""
    if "host" not in conditions:
        return []
    known = [sample.host_available_mib / 1024 for sample in samples if sample.host_available_mib is not None]
    if known and min(known) < least_gib:
        return [f"the host had only {min(known):.1f} GiB of memory available, under the {least_gib:g} GiB required"]
    return []


def _tokens_at_once(plan: StagePlan, slots: list[StageSlot], prompts: BlockPrompts) -> int:
    lengths = sorted(prompts.of(slot.content)[slot.prompt_index].entry.prompt_tokens or 0 for slot in slots)
    return sum(length + plan.cap for length in lengths[-plan.workers :])


def _may_be_the_stream(request: LongRequest, reply: Reply, checker: Checker, conversation: Conversation) -> bool:
    """Whether a tool call is wrong in a way that the server's parser of streams may have caused."""
    if checker.kind != "tools" or request.failed or request.was_cut:
        return False
    status = call_status(reply.tool_calls, checker)
    # With sampling, a second reply could be right by chance.
    return status == "broken_arguments" or (status != "correct" and conversation.sampling.temperature == 0)


class StagesJob(ReceiptJob[StagesReceipt, StagePlan]):
    """Each stage is a turn."""

    def __init__(self, run: Run, target: Target, stages: Sequence[str] = (), ignore_gates: bool = False) -> None:
        self.ignore_gates, self.block, target = ignore_gates, declared_stages(run.protocol), target.checked(run)
        self.plan = StagesPlan(run, replace(target, frozen_idle_s=self.block.idle_timeout_s.get(target.label)))
        name, subject = STAGES_RECEIPT.path(target.label), f"Block L of {target.label}"
        super().__init__(run, "l", self.plan.target, self.block.extra_body, name, subject)
        names = [resolve_name("stage", name, self.plan.stages) for name in stages]
        self.chosen = [plan for plan in self.plan.stages.values() if plan.stage in names or not names]

    @cached_property
    def text_folder(self) -> Path:
        """Replies stay out of the run, which is published. A receipt that is written elsewhere has them beside it."""
        if isinstance(self.name, Path) and not self.name.resolve().is_relative_to(self.run.folder.resolve()):
            return self.name.with_name(f"{self.name.stem}-texts")
        return self.run.data / "replies" / Path(self.name).stem

    def new_receipt(self) -> StagesReceipt:
        return StagesReceipt(label=self.arm, block="L", stages=[], abandoned=[])

    def coverages(self) -> list[Coverage]:
        if awaits_sources(self.run, self.arm):
            return [self.plan.coverage(None)]
        analyses = self.run.read(analyses_beside(Path(self.name)), Analyses)
        # While a stage runs, its replies count: they are analysed when it ends.
        is_running = any(stage.gate == "pending" for stage in self.record.stages)
        return [self.plan.coverage(self.record, None if is_running else analyses.results if analyses else [])]

    @property
    def chosen_items(self) -> list[str]:
        return [str(self.name), *(self.plan.fingerprints[slot.key] for plan in self.chosen for slot in plan.requests)]

    def discard(self, attic: Attic) -> None:
        receipt, chosen = self.record, {plan.stage for plan in self.chosen}
        if receipt.stages:
            attic.keep_copy(self.name)
            receipt.stages = [stage for stage in receipt.stages if stage.stage not in chosen]
            receipt.abandoned = [request for request in receipt.abandoned if request.stage not in chosen]
            receipt.gates_ignored &= bool(receipt.stages)
            self.save()
            analyse_replies(self.run, self.name, self.text_folder)

    def _chosen_stages(self) -> Iterator[tuple[StagePlan, StageRecord]]:
        return ((plan, stage) for plan in self.chosen if (stage := self.record.stage(plan.stage)))

    def stale(self) -> list[str]:
        """Also in a stage that the plan no longer has, whichever are chosen, since any save leaves that out."""
        outdated = self.plan.coverage(self.record).outdated
        spared = self.plan.stages.keys() - {plan.stage for plan in self.chosen}
        return [f"request {one.key}" for one in self.record.requests if one.key in outdated and one.stage not in spared]

    def drop(self, redo: Redo) -> None:
        receipt, outdated = self.record, self.plan.coverage(self.record).outdated
        for plan, stage in self._chosen_stages():
            # A log or a full GPU speaks against the whole stage, so only all of it can open that gate.
            reasons_of_requests = stop_reasons(plan.gates, stage.requests, "", [])
            is_suspect = len(stage.gate_reasons) > len(reasons_of_requests)
            kept = [
                request
                for request in stage.requests
                if request.key not in outdated and not redo.covers(failed=request.failed or is_suspect)
            ]
            if len(kept) < len(stage.requests) or (not kept and redo.covers(failed=is_suspect)):
                staying = {request.key for request in kept}
                receipt.abandoned += [one for one in stage.requests if one.failed and one.key not in staying]
                stage.requests, stage.gate_reasons = kept, []

    def _remaining(self, plan: StagePlan) -> list[StageSlot]:
        stage = self.record.stage(plan.stage)
        done = {request.key for request in stage.requests} if stage else set()
        return [slot for slot in plan.requests if slot.key not in done]

    def why_stopped(self, up_to: StagePlan | None = None) -> str | None:
        return None if self.ignore_gates else self.plan.closed_gate(self.record, up_to.stage if up_to else None)

    def failed(self) -> list[LongRequest]:
        return [request for _, stage in self._chosen_stages() for request in stage.requests if request.failed]

    def due(self, size: int) -> Iterator[Turn[StagePlan]]:
        for plan in self.chosen:
            # A stage that was killed after its last reply has yet to be held against its gates.
            stage, slots = self.record.stage(plan.stage), self._remaining(plan)
            if (slots or (stage and stage.gate == "pending")) and not self.why_stopped(plan):
                yield Turn(f"Block L, {self.arm}, {plan.stage}", plan, len(slots) * plan.cap)
                analyse_replies(self.run, self.name, self.text_folder)

    def finish(self) -> None:
        if self.record.stages:
            self.save()
        analyse_replies(self.run, self.name, self.text_folder)

    def analyse_again(self) -> None:
        if not self.record.stages:
            raise InputError(f"There are no replies of {self.arm} to analyse: {self.name} does not exist.")
        with self.run.step("block-l"):
            analyse_replies(self.run, self.name, self.text_folder, again=True)

    def begin(self, session: Connection, work: StagePlan) -> None:
        for plan in self.chosen:
            session.require_room(_tokens_at_once(plan, self._remaining(plan), self.prompts), f"stage {plan.stage}")
        super().begin(session, work)
        self.record.text_dir = str(self.text_folder.absolute())
        self.record.gates_ignored |= self.ignore_gates
        plan, launch, stage = work, session.launch, self.record.stage(work.stage)
        if stage is None:
            stage = StageRecord(
                stage=plan.stage, started=timestamp(), requests=[], telemetry=[], cap=plan.cap, concurrency=plan.workers
            )
            self.record.stages.append(stage)
        stage.cap, stage.concurrency, stage.gate, stage.gate_reasons = plan.cap, plan.workers, "pending", []
        # A resumed stage answers for all that its server has logged since the stage first began on it.
        if stage.log_start is None or stage.log_start.launch != launch.state.record:
            stage.log_start = LogStart(
                launch=launch.state.record, characters=len(launch.server.log(launch.state.handle))
            )
        self.save()

    def measure(self, session: Connection, work: StagePlan, advance: Advance) -> Items:
        connection, plan, stage, slots = session, work, self.record.stage(work.stage), self._remaining(work)
        assert stage

        stops = "errors" in plan.gates and not self.ignore_gates
        waiting = deque([] if stops and any(request.failed for request in stage.requests) else slots)
        outage, is_halted = None, False
        with connection.telemetry.watching() as watch:

            def host_is_short() -> list[str]:
                return host_reasons(plan.gates, watch.samples, self.block.min_host_memory_gib)

            if host_is_short() and not self.ignore_gates:
                waiting.clear()
            for slot, reply, others_stream, record in self._send(plan, waiting, connection, advance):
                if reply.is_rate_limited:
                    outage = outage or (None if is_halted else self._wait(stage, reply, others_stream, connection))
                    if outage or is_halted:
                        waiting.clear()
                    else:
                        waiting.appendleft(slot)
                    continue
                connection.wait_out([reply])  # the limit has let one through
                request = record()
                if request.failed and not outage and (outage := connection.outage([reply], others_stream)):
                    waiting.clear()
                if request.failed and outage:
                    self.record.abandoned.append(request)
                    continue
                if (stops and request.failed) or (host_is_short() and not self.ignore_gates):
                    waiting.clear()
                    is_halted = True
                yield request

        if outage:
            self.save()
            raise outage
        stage.telemetry.append(watch)

    def end(self, session: Connection, work: StagePlan) -> None:
        """Hold the stage against its gates."""
        plan, launch, stage = work, session.launch, self.record.stage(work.stage)
        assert stage and stage.log_start
        log, watch = launch.server.log(launch.state.handle)[stage.log_start.characters :], stage.telemetry[-1]
        stage.unset("log_start")
        stage.gate_reasons = stop_reasons(plan.gates, stage.requests, log, watch.samples, self.run.set_aside)
        stage.gate_reasons += host_reasons(plan.gates, watch.samples, self.block.min_host_memory_gib)
        stage.finished, stage.gate = timestamp(), "closed" if stage.gate_reasons else "open"
        is_here = watch.samples[0].host_available_mib is not None
        can_check = {"errors": True, "log": launch.server.launches, "memory": launch.server.launches, "host": is_here}
        stage.gates_checked = [name for name in plan.gates if can_check[name]]

    def _wait(
        self, stage: StageRecord, reply: Reply, others_stream: Callable[[], bool], connection: Connection
    ) -> MachineError | None:
        """Wait out the rate limit that refused a request. Gives the error with which to stop, if that cannot help."""
        try:
            if seconds := connection.wait_out([reply]):
                stage.waits_s = [*stage.waits_s, seconds]
        except MachineError as error:
            return error
        if others_stream():  # a limit on requests at once has room again when one of them ends, however late
            connection.wait_out([])
        return None

    def _send(
        self, plan: StagePlan, waiting: deque[StageSlot], connection: Connection, advance: Advance
    ) -> Iterator[tuple[StageSlot, Reply, Callable[[], bool], Callable[[], LongRequest]]]:
        """What `run_queue` gives, and the means to record the reply."""
        label, conversation, prompts = self.arm, connection.conversation, self.prompts
        attempts: dict[str, int] = {}

        def nonce(slot: StageSlot) -> str | None:
            return nonce_of(prompts.nonces, self.record, slot, attempts[slot.key], prompt(slot).entry)

        def prompt(slot: StageSlot) -> Prompt:
            return prompts.of(slot.content)[slot.prompt_index]

        def chat(slot: StageSlot) -> Chat:
            return prompt(slot).with_nonce(prompts.nonces, nonce(slot))

        def prepare(slot: StageSlot) -> Sendable:
            if slot.key not in attempts:  # what a rate limit refused never reached the model, and keeps its nonce
                attempts[slot.key] = connection.attempts.next(f"L/{slot.key}")
            exchange = partial(conversation.exchange, max_tokens=plan.cap, seed=slot.seed)
            later_turns = prompt(slot).later_turns
            return Dialogue(chat(slot), later_turns, exchange) if later_turns else exchange(chat(slot))

        def record(slot: StageSlot, reply: Reply) -> LongRequest:
            request_id, attempt = f"{label}-{slot.key}", attempts[slot.key]
            request = connection.record(
                LongRequest,
                reply,
                prompt(slot),
                **slot.model_dump(exclude={"prompt_index"}),
                request_id=request_id,
                cap=plan.cap,
                nonce=nonce(slot),
                attempt=attempt,
                text_file=f"{request_id}-a{attempt}.json.gz",
                launch=connection.launch.state.record,
                build=self.record.build,
                fingerprint=self.plan.fingerprints[slot.key],
            )
            if (checker := prompt(slot).checker) and _may_be_the_stream(request, reply, checker, conversation):
                calls = conversation.unstreamed_calls(chat(slot), plan.cap, slot.seed)
                request.is_right_unstreamed = None if calls is None else call_status(calls, checker) == "correct"
            text = ReplyText.of(reply, request)
            request.text_file_sha256 = write_reply_text(self.text_folder / request.text_file, request_id, text)
            return request

        for slot, reply, others_stream in run_queue(waiting, prepare, plan.workers, plan.cap, advance):
            yield slot, reply, others_stream, partial(record, slot, reply)

    def deviations(self) -> list[Deviation]:
        deviations = super().deviations()
        for stage in self.record.stages:
            if stage.cap != (frozen := self.block.stages[stage.stage].cap):
                deviations.append(Deviation(key=f"block_l.stages.{stage.stage}.cap", frozen=frozen, used=stage.cap))
        if self.record.gates_ignored:
            deviations.append(Deviation(key="block_l.stages.gates", frozen="enforced", used="ignored"))
        return deviations

    def write(self) -> None:
        receipt = self.record
        receipt.stages = list(filter(None, map(receipt.stage, self.plan.stages)))
        for stage in receipt.stages:
            reason = "; ".join(stage.gate_reasons) or "not reached"
            stage.not_started = [
                NotStarted(**dict(slot), reason=reason) for slot in self._remaining(self.plan.stages[stage.stage])
            ]
        if {stage.stage for stage in receipt.stages if not stage.not_started} == self.plan.stages.keys():
            receipt.finish()
        else:
            receipt.unset("finished", "gpu_after")
        super().write()


class StagesStep(Step):
    def __init__(self, job: StagesJob) -> None:
        super().__init__(job.run, job.plan.command, [job])
        self._job = job

    def failures(self) -> list[str]:
        return [f"{self.command}: {stopped}"] if (stopped := self._job.why_stopped()) else super().failures()
