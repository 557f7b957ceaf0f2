"""Sending one round: launching the arms, and giving each its turns."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import groupby

from enginecompare.base.console import hushed
from enginecompare.blocks.throughput.batches import BatchSender
from enginecompare.blocks.throughput.grid import PlannedBatch
from enginecompare.blocks.throughput.plan import BatchPlan
from enginecompare.blocks.throughput.receipt import Batch, GridReceipt
from enginecompare.blocks.throughput.schedule import Round, Schedule, is_launched
from enginecompare.client.attempts import Attempts
from enginecompare.client.connection import Connection, connect
from enginecompare.engines.unstarted import WillNotStart
from enginecompare.prompts.prompt_set import BlockPrompts
from enginecompare.runs.run import Run, data_folder

LeaveOut = Callable[[str, WillNotStart], None]


@dataclass
class Field:
    """What lasts from one round to the next."""

    run: Run
    schedule: Schedule
    plans: Mapping[str, BatchPlan]
    receipts: Mapping[str, GridReceipt]
    prompts: BlockPrompts
    lasting: ExitStack
    """Holds the connections to servers that somebody else runs."""
    connections: dict[str, Connection] = field(default_factory=dict)
    """The latest of each arm."""


class RoundSender:
    def __init__(self, field: Field, round_: Round, arms: Sequence[str]) -> None:
        self._field, self._round, self.arms = field, round_, list(arms)
        self.batches: dict[str, list[Batch]] = {arm: [] for arm in arms}
        self.newly_met = {arm for arm in arms if arm not in field.connections}
        # One count for all arms, so that the requests of a pair have the same nonces on any attempt.
        attempts = Attempts(data_folder(field.run.settings, field.run.uid), "rounds")
        self._attempt = attempts.next(f"T/round/{round_.number}")
        self._launching_s = self._measuring_s = 0.0

    def send(self, leave_out: LeaveOut | None) -> None:
        """Without `leave_out`, an arm that will not start ends the step."""
        schedule = self._field.schedule
        turns = schedule.turns(self._round, self.arms)
        stints = [turns] if schedule.is_side_by_side else [list(own) for _, own in groupby(turns, lambda turn: turn[0])]
        for stint in stints:
            with ExitStack() as launches:
                senders = {}
                for arm in dict.fromkeys(arm for arm, _ in stint):
                    try:
                        senders[arm] = self._launch(arm, launches, [batch for own, batch in stint if own == arm])
                    except WillNotStart as error:
                        if leave_out is None:
                            raise
                        leave_out(arm, error)
                        self.arms.remove(arm)
                for arm, planned in stint:
                    if arm in senders:
                        self._send(arm, planned, senders[arm])

    def _launch(self, arm: str, launches: ExitStack, batches: list[PlannedBatch]) -> BatchSender:
        field, started = self._field, time.monotonic()
        plan, receipt, earlier = field.plans[arm], field.receipts[arm], field.connections.get(arm)
        is_ours = is_launched(field.run.protocol, arm)
        if earlier and not is_ours:
            return BatchSender(plan, earlier, field.prompts)
        beside = [other for other in self.arms if other != arm] if field.schedule.is_side_by_side else []
        with hushed() if earlier else nullcontext():
            connecting = connect(field.run, plan.target, plan.block.extra_body, beside=beside, earlier=earlier)
            connection = field.connections[arm] = (launches if is_ours else field.lasting).enter_context(connecting)
        sender = BatchSender(plan, connection, field.prompts)
        sender.require_room(batches)
        connection.begin(receipt, plan.block.extra_body)
        receipt.round_cap, receipt.max_tokens = field.schedule.rounds.cap, plan.max_tokens
        receipt.cacheable_tokens = field.prompts.cacheable_tokens
        self._launching_s += time.monotonic() - started if is_ours else 0
        return sender

    def _send(self, arm: str, planned: PlannedBatch, sender: BatchSender) -> None:
        receipt, slot, started = self._field.receipts[arm], planned.slot, time.monotonic()
        salt = f"{receipt.nonce_salt}:main:{slot.kind}:{self._attempt}:{slot.key}:{self._place_at_its_server(arm)}"
        batch, failed = sender.send(planned, salt, receipt.build)
        batch.attempt, batch.retried, batch.passes = self._attempt, self._attempt > 1, self._round.passes
        if outage := sender.connection.outage(failed):
            receipt.abandoned.append(batch)
            raise outage
        self.batches[arm].append(batch)
        if slot.kind == "measured":
            self._measuring_s += time.monotonic() - started
        elif slot.kind == "warmup" and is_launched(self._field.run.protocol, arm):
            self._launching_s += time.monotonic() - started

    def _place_at_its_server(self, arm: str) -> int:
        """Arms that are one server share its cache, and so need nonces of their own."""
        connections = self._field.connections
        sharing = [
            name for name in connections if connections[name].attempts.audience == connections[arm].attempts.audience
        ]
        return sharing.index(arm)

    def passes_to_match_launches(self) -> int:
        """Measuring for as long as launching takes costs at most twice the time of the best division."""
        wanted = self._round.passes * self._launching_s / self._measuring_s if self._measuring_s else 1
        return max(1, min(round(wanted), self._field.schedule.rounds.most_passes))
