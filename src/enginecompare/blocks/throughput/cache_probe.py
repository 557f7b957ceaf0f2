"""From what length does the prefix cache work? The same raw prompt, sent several times."""

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.blocks.throughput.receipt import ProbedLength, ProbeSend
from enginecompare.client.connection import Connection
from enginecompare.client.exchange import Exchange
from enginecompare.client.telemetry import rise
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.grid import CacheProbe

_ROUTE = "/v1/completions"
_TRIAL_S = 120.0


def probe_length(connection: Connection, spec: CacheProbe, text: str, length: int) -> ProbedLength:
    """`text` opens with a nonce of its own, so that no other length can have warmed the cache for it."""
    conversation, telemetry = connection.conversation, connection.telemetry
    ids, as_text = _first_tokens(conversation.tokenizer, text, length)
    body = {"model": conversation.model, "max_tokens": spec.max_tokens, "temperature": 0}
    # Ids leave no doubt about the length, but not every server takes them.
    takes_ids = _takes_ids(connection, body | {"prompt": ids[-2:], "max_tokens": 1})
    body |= {"prompt": ids if takes_ids else as_text, "stream": True, "stream_options": {"include_usage": True}}
    sends: list[ProbeSend] = []
    while len(sends) < spec.sends:
        before = telemetry.counters()
        exchange = Exchange(
            conversation.endpoint, _ROUTE, conversation.dialect.spell(body), conversation.sampling.idle_timeout_s
        )
        if connection.wait_out([exchange.send()]) is not None:  # a refused prompt has warmed no cache
            continue
        request = exchange.reply.record(ProbeSend, connection.run)
        if outage := connection.outage([exchange.reply] if request.failed else []):
            raise outage
        connection.hear(request)
        request.derive()
        request.counters = {
            name: value for name, value in rise(before, telemetry.counters()).items() if "cache" in name
        }
        sends.append(request)
    return ProbedLength(length=length, sent_as="ids" if takes_ids else "text", sends=sends)


def _takes_ids(connection: Connection, body: Json) -> bool:
    endpoint = connection.conversation.endpoint
    return connection.patiently(lambda: Exchange(endpoint, _ROUTE, body, _TRIAL_S)).http_status == 200


def _first_tokens(tokenizer: Tokenizer, text: str, length: int) -> tuple[list[int], str]:
    encoding = tokenizer.encode(text)
    if len(encoding.ids) < length:
        raise InputError(f"The cache probe needs {length:,} tokens, and its document has {len(encoding.ids):,}.")
    return encoding.ids[:length].tolist(), text[: encoding.ends[length - 1]]
