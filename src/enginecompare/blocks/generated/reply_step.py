"""`ec generate ARM`: an arm's greedy replies, each saved as it ends."""

from collections import deque
from collections.abc import Generator, Iterator
from datetime import date
from functools import cached_property

from enginecompare.base.console import Advance, note, progress, warn
from enginecompare.blocks.generated.causes import ignored_temperature
from enginecompare.blocks.generated.course import Course
from enginecompare.blocks.generated.findings import template_differences
from enginecompare.blocks.generated.plan import PanelPlan
from enginecompare.blocks.generated.records import ALONE, GENERATED_RECEIPT, GeneratedReceipt, GeneratedRequest, Slot
from enginecompare.blocks.generated.saved import SavedReply, save
from enginecompare.blocks.generated.server_checks import check_server, conversation_for
from enginecompare.blocks.step import Measuring, Use
from enginecompare.blocks.tally import Tally
from enginecompare.client.connection import Connection, connect
from enginecompare.client.exchange import Exchange
from enginecompare.client.reply import Reply
from enginecompare.client.request import failed_requests
from enginecompare.client.targets import Target
from enginecompare.client.workers import run_queue
from enginecompare.engines.arms import require_sources
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import BlockPrompts, Prompt, load_prompts
from enginecompare.protocol.generated import GENERATED
from enginecompare.runs.afresh import Attic
from enginecompare.runs.redo import Redo, refuse_stale


class ReplyStep(Measuring):
    def __init__(self, plan: PanelPlan, arm: str, redo: Redo) -> None:
        self.run, self.plan, self.arm, self._name = plan.run, plan, arm, GENERATED_RECEIPT.path(arm)
        self.command, self.uses = f"generate {arm}", Use(arm)
        self._target = Target(label=arm, redo=redo, greedy=True)
        self._connection: Connection | None = None

    @cached_property
    def receipt(self) -> GeneratedReceipt:
        """As it stands on disk; changed in place from then on."""
        return self.run.find(GENERATED_RECEIPT, self.arm) or GeneratedReceipt(label=self.arm, block="Q", replies=[])

    @cached_property
    def _prompts(self) -> BlockPrompts:
        return load_prompts(self.run, GENERATED)

    def tallies(self) -> list[Tally]:
        return [Course.on_disk(self.plan).reply_tally(self.arm)]

    def failed(self) -> list[GeneratedRequest]:
        return [request for request in self.receipt.replies if request.failed]

    def failures(self) -> list[str]:
        return failed_requests(self.command, self.failed())

    @property
    def chosen_items(self) -> list[str]:
        return [self.plan.fingerprint(self.arm, slot) for slot in self.plan.slots(self.plan.cap)]

    def discard(self, attic: Attic) -> None:
        attic.take(filter(self.run.has, [self._name]))

    def work(self) -> Generator[str, None, None]:
        self.drop_outdated()
        yield from self.send(self.plan.cap)

    def drop_outdated(self) -> None:
        """Take out what `--redo` asks to have sent again."""
        require_sources(self.run, self.arm)
        receipt, redo, tally = self.receipt, self._target.redo, self.plan.tally(self.arm, self.receipt, 0)
        outdated = {*tally.unusable, *tally.surplus}
        refuse_stale(redo, f"The generated text of {self.arm}", [f"reply {key}" for key in sorted(outdated)])
        if outdated := outdated | {one.slot.key for one in receipt.replies if redo.covers(failed=one.failed)}:
            receipt.replies = receipt.without(outdated).replies
            with self.run.step("generate"):
                self._save()

    def send(self, size: int) -> Iterator[str]:
        """Whatever is missing of the first so many prompts."""
        receipt, panel = self.receipt, self.plan.panel
        done = {request.slot for request in receipt.replies}
        todo = [slot for slot in self.plan.slots(size) if slot not in done]
        if not todo:
            if not panel.stop_early:
                note(f"The generated text of {self.arm}: already measured")
            return
        with (
            self.run.step("generate"),
            connect(self.run, self._target, panel.extra_body, earlier=self._connection) as connection,
        ):
            self._connection = connection
            connection.begin(receipt, panel.extra_body)
            if not receipt.replies:
                self._check(connection)
            self._save(coming_from=connection.launch.state.record)
            # A prompt is sent again at once, since some servers keep only the last one.
            phases = [
                (1, [slot for slot in sorted(todo, key=_by_prompt) if slot.condition in (ALONE, "cache")]),
                (panel.streams, [slot for slot in todo if slot.condition == "load"]),
                (1, [slot for slot in todo if slot.condition == "long"]),
            ]
            with progress(f"Generating, {self.arm}", len(todo) * panel.max_tokens) as advance:
                for workers, slots in phases:
                    yield from self._send_each(connection, slots, workers, advance)
            receipt.finish()
            self._save()

    def _check(self, connection: Connection) -> None:
        self.receipt.checks = checks = check_server(connection, self.plan.panel)
        if differences := template_differences(checks):
            warn(
                f"{self.arm} does not render a chat as the model's own template does: {differences}.", cause=differences
            )
        if cause := ignored_temperature(self.receipt):
            warn(f"{self.arm} {cause.evidence}.")

    def _prompt(self, slot: Slot) -> Prompt:
        return self._prompts.of(slot.content)[slot.prompt_index]

    def _exchange(self, connection: Connection, slot: Slot) -> Exchange:
        assert self.receipt.checks
        chat, panel = self._prompt(slot).chat, self.plan.panel
        conversation = conversation_for(connection, self.receipt.checks.fields, chat, slot.condition)
        return conversation.exchange(chat, panel.max_tokens, panel.seed + slot.prompt_index)

    def _send_each(self, connection: Connection, slots: list[Slot], workers: int, advance: Advance) -> Iterator[str]:
        waiting, outage, last_prompt = deque(slots), None, None

        def prepare(slot: Slot) -> Exchange:
            if slot.condition == "cache" and slot.prompt_index != last_prompt:  # after an interruption
                connection.patiently(lambda: self._exchange(connection, slot))
            return self._exchange(connection, slot)

        for slot, reply, others_stream in run_queue(waiting, prepare, workers, self.plan.panel.max_tokens, advance):
            if not outage and connection.wait_out([reply]) is not None:
                waiting.appendleft(slot)
            elif reply.error and (outage := outage or connection.outage([reply], others_stream)):
                waiting.clear()
            else:
                request, last_prompt = self._record(connection, slot, reply), slot.prompt_index
                self.run.append(self._name, GeneratedReceipt, request)
                self.receipt.replies.append(request)
                yield f"{self.arm}/{slot.key}"
        if outage:
            raise outage

    def _record(self, connection: Connection, slot: Slot, reply: Reply) -> GeneratedRequest:
        prompt, day, conversation = self._prompt(slot), date.fromtimestamp(reply.wall_send), connection.conversation
        request = connection.record(
            GeneratedRequest,
            reply,
            prompt,
            condition=slot.condition,
            seed=self.plan.panel.seed + slot.prompt_index,
            reply_sha256=save(self.run, SavedReply.of(reply, day)),
            launch=connection.launch.state.record,
            build=self.receipt.build,
            fingerprint=self.plan.fingerprint(self.arm, slot),
        )
        if prompt.chat.is_text:  # the prompt was counted for another day, and a template may print the date
            tokenizer, thinking = conversation.tokenizer, conversation.sampling.thinking
            request.expected_prompt_tokens = tokenizer.count(tokenizer.render(prompt.chat, thinking, day=day))
        return request

    def _save(self, coming_from: str | None = None) -> None:
        """`coming_from` is the launch of the requests that are about to be appended."""
        index = PROMPT_INDEX.path(GENERATED)
        launches = {coming_from, *(request.launch for request in self.receipt.replies)}
        inputs = self.run.inputs(index, *sorted(filter(None, launches)))
        self.receipt.index_sha256 = inputs[index]
        self.run.write(self._name, self.receipt, inputs)


def _by_prompt(slot: Slot) -> tuple[int, bool]:
    return slot.prompt_index, slot.condition != ALONE
