"""The cheaper explanations: what else makes a server's text differ from the teacher's, and the checks that tell."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date

from enginecompare.base import figures
from enginecompare.base.chats import Chat
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.blocks.generated.records import (
    ALONE,
    Gaps,
    GeneratedReceipt,
    GeneratedRequest,
    RepeatCheck,
    ReplyScore,
    ServerChecks,
    Signs,
    TemplateCheck,
)
from enginecompare.blocks.generated.regret import shared_tokens
from enginecompare.client.connection import Connection
from enginecompare.client.conversation import Conversation
from enginecompare.client.reply import CONTENT, REASONING, Reply
from enginecompare.prompts.probes import AWKWARD_CHATS
from enginecompare.protocol.generated import Generated

# Rounding turns a few tokens in a hundred. In replies to open-ended prompts, sampling turns one in three or more.
_SAMPLED_SHARE, _SAMPLED_PROMPTS = 0.3, 0.7
_FEWEST_PASSED_OVER, _PASSED_OVER_SEEN = 5, 0.9
_MISSES_SEEN, _CHANCE = 0.8, 1e-3
# Of a noisy arm's blunders, far fewer than this share are an end token that is off by 4 nats.
_FEWEST_WRONG_ENDS, _EARLY_SHARE = 3, 0.05
_FEWEST_OPEN_ROWS, _ALIKE, _RESCALED = 8, 0.95, 0.08


@dataclass(frozen=True)
class Cause:
    """Why an arm's regret would say nothing of its precision."""

    name: str
    label: str
    """For a table."""
    evidence: str
    """It follows the arm's name in a sentence."""
    remedy: str


def other_template(requests: Sequence[GeneratedRequest]) -> Cause | None:
    differing = [request for request in requests if request.has_other_prompt]
    if 2 * len(differing) <= len(requests):
        return None
    theirs, ours = differing[0].reported("prompt_tokens"), differing[0].expected_prompt_tokens
    return Cause(
        "template",
        "other template",
        f"uses another chat template, system prompt or tokenizer: it counts {theirs:,} prompt tokens where the model's"
        f" own template gives {ours:,}",
        "Serve the model with its own template, or with a route for raw completions",
    )


def is_sampled(repeats: RepeatCheck) -> bool:
    return repeats.parted > max(_SAMPLED_PROMPTS * repeats.prompts, _SAMPLED_SHARE * repeats.tokens)


def ignored_temperature(receipt: GeneratedReceipt) -> Cause | None:
    if receipt.probe and "temperature" in receipt.probe.dialect.rejected_fields:
        sign = "it refuses the field"
    elif receipt.checks and is_sampled(repeats := receipt.checks.repeats):
        sign = (
            f"{repeats.parted} of {repeats.prompts} prompts that were sent twice got two replies, which on average"
            f" parted at token {repeats.tokens / repeats.parted:.0f}"
        )
    else:
        return None
    return Cause(
        "temperature",
        "samples",
        f"does not honour temperature 0: {sign}",
        "Let the server take each request's temperature",
    )


def total(signs: Sequence[Signs]) -> Signs:
    return Signs(**{name: sum(getattr(one, name) for one in signs) for name in Signs.model_fields})


def passes_over_its_own(signs: Signs) -> bool:
    """Whether the server has too often sent another token than its own log-probs favour."""
    return signs.passed_over >= _FEWEST_PASSED_OVER


def penalty(signs: Signs) -> Cause | None:
    """Noise turns near ties, which are mostly between new tokens. A penalty turns only tokens that were seen."""
    if passes_over_its_own(signs) and signs.passed_over_seen >= _PASSED_OVER_SEEN * signs.passed_over:
        sign = (
            f"it passed over its own likeliest token {signs.passed_over:,} times, and {signs.passed_over_seen:,} of"
            " those tokens had occurred before"
        )
    elif (
        signs.misses
        and signs.misses_seen >= _MISSES_SEEN * signs.misses
        and _is_beyond_chance(signs.misses_seen, signs.misses, signs.best_seen / signs.tokens)
    ):
        sign = (
            f"in {signs.misses_seen:,} of its {signs.misses:,} clear misses the teacher's token had occurred before,"
            f" as only {figures.whole_percent(signs.best_seen / signs.tokens)} of all had"
        )
    else:
        return None
    return Cause(
        "penalty", "penalty", f"applies a repetition penalty: {sign}", "Turn it off on the server, or in `extra_body`"
    )


def _is_beyond_chance(count: int, tries: int, rate: float) -> bool:
    from scipy.special import bdtrc

    return bool(bdtrc(count - 1, tries, rate) < _CHANCE)


def wrong_ends(scores: Sequence[ReplyScore]) -> str | None:
    """Where replies end, if more of them end wrongly than the arm's blunders elsewhere would explain."""
    sums = [own for score in scores if (own := score.known or score.from_text)]
    for how, what in (("early", "ends where the model would go on"), ("late", "goes on where the model would end")):
        if (count := sum(score.wrong_end == how for score in scores)) >= _FEWEST_WRONG_ENDS:
            others, tokens = sum(one.blunders for one in sums) - count, sum(one.tokens for one in sums)
            # A reply has one right end, but may be ended wrongly at any token.
            rate = (others + 1) / tokens * (_EARLY_SHARE if how == "early" else 1)
            if _is_beyond_chance(count, tokens if how == "early" else len(sums), min(1, rate)):
                return f"the end token: {count} of {len(sums)} times it {what}"
    return None


def why_not_raw(gaps: Sequence[Gaps]) -> str | None:
    """Noise scatters log-probs, while a sampler moves them all alike."""
    sums = Gaps(**{name: sum(getattr(one, name) for one in gaps) for name in Gaps.model_fields})
    if sums.open_rows >= _FEWEST_OPEN_ROWS and 2 * sums.closed_rows > sums.open_rows:
        return "they are renormalised to add up to 1"
    if sums.both > 0 and sums.both**2 > _ALIKE * sums.ours * sums.theirs:
        temperature = math.sqrt(sums.ours / sums.theirs)
        return f"they are at a temperature of {temperature:.2f}" if abs(math.log(temperature)) > _RESCALED else None
    return None


_TOKENS = 16  # some APIs refuse to give fewer
_SALT = secrets.token_hex(8)
_LOGPROB_FIELDS = ("logprobs", "top_logprobs")
# Their replies can begin in very many ways.
_OPEN_ENDED = [
    f"Begin at once, with no introduction: {wish}."
    for wish in (
        "a line from an odd poem",
        "a strange sentence about a cat",
        "the middle of a ghost story",
        "a sailor's diary",
        "a silly riddle",
        "gossip from a village",
        "a dream, told by a child",
        "a villain's boast",
    )
]


def conversation_for(connection: Connection, fields: Json, chat: Chat, condition: str) -> Conversation:
    """`fields` are those that the server takes. Any for its prompt cache keep that out of all conditions but one."""
    occasion = ALONE if condition == "cache" else condition
    own = {"cache_prompt": condition == "cache", "cache_salt": f"{_SALT}-{connection.target.label}-{occasion}"}
    # llama-server refuses to stream log-probs with tools.
    sent = (name for name in fields if not (chat.tools and name in _LOGPROB_FIELDS))
    return connection.conversation.adding({name: own.get(name, fields[name]) for name in sent})


def _wishes(connection: Connection, panel: Generated) -> Iterator[Json]:
    """Fields that a server may refuse, in groups that go together."""
    yield {"presence_penalty": 0, "frequency_penalty": 0}
    if panel.top_logprobs:
        yield dict(zip(_LOGPROB_FIELDS, (True, panel.top_logprobs), strict=True))
    if connection.identity.is_llama_server:
        yield {"dry_multiplier": 0, "xtc_probability": 0, "reasoning_format": "none"}
        yield {"cache_prompt": False}
    if connection.identity.is_like_vllm:
        yield {"return_token_ids": True}
        yield {"cache_salt": "new for each condition"}


def check_server(connection: Connection, panel: Generated) -> ServerChecks:
    def ask(fields: Json, chat: Chat, seed: int = 1) -> Reply:
        conversation = conversation_for(connection, fields, chat, "checks")
        return connection.patiently(lambda: conversation.exchange(chat, _TOKENS, seed, 3 * _TOKENS))

    wishes, plain = list(_wishes(connection, panel)), Chat.model_validate(AWKWARD_CHATS["one message"])
    fields = {name: value for wish in wishes for name, value in wish.items()}
    if ask(fields, plain).error:
        fields = {name: value for wish in wishes if not ask(wish, plain).error for name, value in wish.items()}
    sober = {name: value for name, value in fields.items() if name not in _LOGPROB_FIELDS}

    templates = []
    for case, chat, ours in _awkward_chats(connection):
        reply = ask(sober, chat)
        theirs = (reply.usage or {}).get("prompt_tokens") or None
        templates.append(TemplateCheck(case=case, ours=ours, theirs=theirs, refused=bool(reply.error)))

    repeats = _repeats(connection, lambda chat, seed: ask(sober, chat, seed))
    checks = ServerChecks(fields=fields, templates=templates, repeats=repeats)
    if connection.ollama:
        if connection.ollama.has_model_template is False:
            checks.route = "rendered"
    elif any(one.differs for one in templates[:1]):
        raw = replace(conversation_for(connection, sober, plain, "checks"), is_raw=True)
        reply = connection.patiently(lambda: raw.exchange(plain, _TOKENS, 1, 3 * _TOKENS))
        if reply.chunks and (reply.usage or {}).get("prompt_tokens") == templates[0].ours:
            checks.route, checks.fields = "raw", sober  # its log-probs have another form
    return checks


def _repeats(connection: Connection, ask: Callable[[Chat, int], Reply]) -> RepeatCheck:
    def text(chat: Chat, seed: int) -> str | None:
        return None if (reply := ask(chat, seed)).error else reply.text(REASONING) + reply.text(CONTENT)

    repeats = RepeatCheck(prompts=0, parted=0, tokens=0)
    for number, chat in enumerate(map(Chat.of, _OPEN_ENDED)):
        first, second = text(chat, 3 * number + 1), text(chat, 3 * number + 2)
        if first != second:  # only the second can have been a cache hit, and a faulty cache is no sampler
            first = text(chat, 3 * number + 3)
        if first is not None and second is not None:
            repeats.prompts += 1
            repeats.parted += first != second
            repeats.tokens += shared_tokens(connection.conversation.tokenizer, first, second) + (first != second)
        if repeats.prompts == len(_OPEN_ENDED) // 2 and not repeats.parted:  # the rest could not make it a sampler
            break
    return repeats


def _awkward_chats(connection: Connection) -> Iterator[tuple[str, Chat, int]]:
    """Those that the model's own template has a form for, each with its tokens."""
    tokenizer, thinking = connection.conversation.tokenizer, connection.conversation.sampling.thinking
    for case, content in AWKWARD_CHATS.items():
        chat = Chat.model_validate(content)
        try:
            text = tokenizer.render(chat, thinking, day=date.today())
        except InputError:
            continue
        if not chat.tools or "The weather in a city" in text:
            yield case, chat, tokenizer.count(text)
