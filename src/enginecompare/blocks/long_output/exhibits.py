"""Block L in `ec show`: the replies that flipped, looped or failed, beside those of the other arms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.jsonio import MAX_JSON_BYTES
from enginecompare.base.text import read_text
from enginecompare.blocks.long_output.answer_tables import Replies, compared
from enginecompare.blocks.long_output.changes import Flips
from enginecompare.blocks.long_output.receipt import StagesReceipt
from enginecompare.blocks.long_output.replies import LongReply
from enginecompare.blocks.long_output.reply_texts import in_data_folder, read_reply_text
from enginecompare.display.exhibits import Case, Choice, Exhibits, Kind, ShownReply
from enginecompare.prompts.prompt_set import load_prompts
from enginecompare.protocol.model import Pair
from enginecompare.runs.run import Run


class _Found(NamedTuple):
    kind: Kind
    what: str
    replies: Sequence[tuple[str, LongReply]]


def _flipped(replies: Replies, pairs: Sequence[Pair]) -> Iterator[_Found]:
    for (a, b), paired in compared(replies, pairs):
        flips, where = Flips.of(paired), "in its own repeat" if a == b else f"from {a} to {b}"
        for way, flipped in (("right to wrong", flips.to_wrong), ("wrong to right", flips.to_right)):
            yield from (_Found("flipped", f"{way}, {where}", [(a, first), (b, second)]) for first, second in flipped)


def _by_outcome(replies: Replies) -> Iterator[_Found]:
    by_slot: dict[str, list[tuple[str, LongReply]]] = {}
    for arm, own in replies.items():
        for reply in own:
            by_slot.setdefault(reply.request.key, []).append((arm, reply))
    seen: set[tuple[Kind, object]] = set()
    for together in sorted(by_slot.values(), key=lambda together: together[0][1].request.seed):
        outcomes, prompt = {reply.outcome for _, reply in together}, together[0][1].prompt
        kinds: list[Kind] = [kind for kind in ("looped", "failed") if kind in outcomes]
        if not kinds and len(together) == len(replies) and all(reply.passed is False for _, reply in together):
            kinds = ["wrong"]
        yield from (_Found(kind, "", together) for kind in kinds if (kind, prompt) not in seen)
        seen |= {(kind, prompt) for kind in kinds}


def _shown(run: Run, receipt: StagesReceipt, reply: LongReply) -> ShownReply:
    request, analysis = reply.request, reply.analysis
    folder = in_data_folder(run.data, receipt.text_dir)
    saved = read_reply_text(inside(folder, request.text_file), request.text_file_sha256)
    parts = [saved.reasoning and f"(reasoning) {saved.reasoning}", saved.content]
    parts += [call.in_words() for call in saved.tool_calls]
    if request.error_file and (words := in_data_folder(run.data, request.error_file)).is_file():
        parts.append(f"(the server said) {read_text(words, MAX_JSON_BYTES)}")
    detail = request.failure or ""
    if analysis and analysis.loop and not detail:
        detail = f"from token {analysis.loop.onset:,}"
    elif analysis and reply.outcome == "wrong" and analysis.check.status != "wrong":
        detail = analysis.check.status.replace("_", " ")
    outcome = ": ".join(filter(None, [reply.outcome, detail]))
    return ShownReply(receipt.label, outcome, "\n".join(filter(None, parts)), reply.outcome in ("correct", "finished"))


def reply_exhibits(
    run: Run, receipts: Mapping[str, StagesReceipt], replies: Replies, pairs: Sequence[Pair], choice: Choice
) -> Exhibits:
    exhibits, chosen = Exhibits(), []
    for found in (*_flipped(replies, pairs), *_by_outcome(replies)):
        concerned = [arm for arm, reply in found.replies if found.kind in ("flipped", "wrong", reply.outcome)]
        if found.kind in choice.kinds and any(arm in choice.arms for arm in concerned):
            exhibits.totals[found.kind] = exhibits.totals.get(found.kind, 0) + 1
            chosen += [found] if exhibits.totals[found.kind] <= choice.limit else []
    try:
        prompts = {prompt.entry.id: prompt for prompt in load_prompts(run, "l").prompts} if chosen else {}
        for kind, what, together in chosen:
            prompt = prompts[together[0][1].request.prompt_id]
            asked = "\n".join([prompt.chat.in_words(), *(f"then: {turn}" for turn in prompt.later_turns)])
            shown = [_shown(run, receipts[arm], reply) for arm, reply in together]
            title = ": ".join(filter(None, [prompt.entry.id, what]))
            exhibits.cases.append(Case(kind, title, asked, prompt.checker.in_words() if prompt.checker else "", shown))
    except InputError as error:
        exhibits.notes.append(f"Block L's replies cannot be shown: {error}")
    return exhibits
