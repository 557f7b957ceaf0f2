"""What an Ollama does to requests without saying so, whether ec launched it or not."""

import re
from collections.abc import Sequence
from contextlib import suppress

from enginecompare.base.chats import Chat
from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Stored
from enginecompare.base.text import counted, listing
from enginecompare.client.conversation import Conversation
from enginecompare.client.exchange import CHAT_ROUTE
from enginecompare.client.request import Request
from enginecompare.compare.finding import Finding, Findings, Subject, objection_if
from enginecompare.engines.http import call
from enginecompare.engines.ollama import api

_LOAD_S = 600.0
_MESSAGE = "MESSAGE0MARKER"
_NEUTRAL = {"top_k": 0, "min_p": 0, "typical_p": 1, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_ONLY_WHEN_SAMPLING = ("top_k", "min_p", "typical_p")
_DEFAULT_TOP_K, _DEFAULT_PENALTY, _NO_PENALTY_FROM = 40.0, 1.1, [0, 32, 10]
_OF_THE_TEXT = ("loops", "passed", "length", "reasoning")
_BEARS_ON = {
    "context": None,
    "samplers": ("decode", "aggregate", *_OF_THE_TEXT),
    "template": _OF_THE_TEXT,
    "unloads": ("ttft", "prefill", "aggregate", "goodput"),
    "ignored": ("aggregate", "goodput", *_OF_THE_TEXT),
}
_IGNORED_FIELDS = """
    ignore_eos min_tokens logit_bias max_completion_tokens n top_k min_p repeat_penalty repetition_penalty options
    num_ctx chat_template_kwargs
""".split()  # noqa: SIM905


class OllamaFacts(Stored):
    """How an Ollama was found to treat its model."""

    samplers: dict[str, float] | None
    """Those that are on, which no request can change. Null if it did not say."""
    has_model_template: bool | None
    """Whether it frames a message as the protocol's tokenizer does. Null if the two could not be compared."""
    context_tokens: int | None
    """Beyond this it cuts a prompt, or forgets the start of a reply's context."""
    unloads: bool
    """Whether the model left memory as soon as it was idle."""
    ignored_fields: list[str]
    """Ollama ignores these fields of `extra_body`."""

    def warnings(self) -> dict[str, str]:
        """By a word for each. They follow the arm's name."""
        texts = {}
        if self.samplers is None:
            texts["samplers"] = "does not say which samplers it applies. Its defaults include a top-k."
        elif self.samplers:
            texts["samplers"] = (
                f"samples with {listing(f'{name} = {value:g}' for name, value in self.samplers.items())}, which no"
                " request can turn off. To sample as other arms do, set `top_k` to 0 and `repeat_penalty` to 1 among"
                " the model's parameters, as the `ollama` adapter does by default."
            )
        if self.has_model_template is None:
            texts["template"] = "may not use the model's chat template, and its own could not be compared with that."
        elif not self.has_model_template:
            texts["template"] = (
                "frames a message otherwise than the model's chat template does, so it answers another prompt than"
                " other arms. `ollama show --template` prints its own."
            )
        if self.unloads:
            texts["unloads"] = (
                "unloads the model when idle, so first-token times include loading. Set OLLAMA_KEEP_ALIVE."
            )
        if self.ignored_fields:
            texts["ignored"] = (
                f"ignores {listing(self.ignored_fields)} in `extra_body`. It cannot be made to write a given length,"
                " and takes samplers and the context size only from the model's parameters."
            )
        return texts

    def findings(self, block: str, label: str, requests: Sequence[Request]) -> Findings:
        subject = f"Block {block}, {label}: Ollama"
        texts, context = self.warnings(), self.context_tokens
        if context is None:
            texts["context"] = "does not say its context size. It cuts a longer prompt, and reports no error."
        elif beyond := [request for request in requests if _prompt_tokens(request) + _reply_tokens(request) > context]:
            cut = sum(_prompt_tokens(request) >= context for request in beyond)
            texts["context"] = (
                f"has a context of {context:,} tokens, which {len(beyond):,} of {counted(len(requests), 'request')}"
                f" outgrew. It cut the prompt of {cut:,}, and went on with the others by dropping earlier tokens."
                " Their speeds and texts are those of a shorter context. Raise `num_ctx`, and measure again."
            )
        is_known = {"context": context, "samplers": self.samplers, "template": self.has_model_template is not None}
        for word, text in texts.items():
            check, arm = f"{block.lower()}-ollama-{word}", Subject.arm(block.lower(), label)
            severity, is_fair = objection_if(bool(is_known.get(word, True))), word == "context"
            yield Finding(
                check, arm, severity, f"{subject} {text}", metrics=_BEARS_ON[word], cuts_both_ways=not is_fair
            )


def _prompt_tokens(request: Request) -> int:
    """Ollama counts a prompt after it has cut it."""
    return max(request.prompt_tokens or 0, request.expected_prompt_tokens or 0)


def _reply_tokens(request: Request) -> int:
    """Those that enter the context, which the last does not."""
    return (request.completion_tokens or request.chunks) - 1


def inspect_ollama(conversation: Conversation, version: str) -> OllamaFacts:
    """This also loads the model, so that no timed request has to."""
    endpoint, model = conversation.endpoint, conversation.model
    rendered = rendered_by(conversation, Chat.of(_MESSAGE))
    shown, entry = api.show(endpoint, model), api.loaded(endpoint, model)
    context = (entry or {}).get("context_length") or api.parameters_in(shown).get("num_ctx")
    return OllamaFacts(
        samplers=_samplers(shown, version, conversation) if shown else None,
        has_model_template=None if rendered is None else _is_the_models(rendered, conversation),
        context_tokens=int(context) if isinstance(context, int | float) else None,
        unloads=rendered is not None and entry == {},
        ignored_fields=[name for name in _IGNORED_FIELDS if name in conversation.extra_body],
    )


def _samplers(shown: Json, version: str, conversation: Conversation) -> dict[str, float]:
    is_early = [int(number) for number in re.findall(r"\d+", version)] < _NO_PENALTY_FROM
    values = {"top_k": _DEFAULT_TOP_K, "repeat_penalty": _DEFAULT_PENALTY if is_early else 1} | api.parameters_in(shown)
    idle = _ONLY_WHEN_SAMPLING if conversation.sampling.temperature == 0 else ()
    return {name: values[name] for name, off in _NEUTRAL.items() if values.get(name, off) != off and name not in idle}


def rendered_by(conversation: Conversation, chat: Chat) -> str | None:
    """The prompt that it makes of a chat."""
    body = conversation.body(chat, 1, 1) | {"stream": False, "_debug_render_only": True}
    with suppress(MachineError, LookupError, TypeError):
        return str(call(conversation.endpoint, CHAT_ROUTE, body, _LOAD_S)["_debug_info"]["rendered_template"])
    return None


def _is_the_models(rendered: str, conversation: Conversation) -> bool | None:
    tokenizer = conversation.tokenizer
    if not tokenizer.has_template:
        return None
    own = _MESSAGE.join(tokenizer.chat_frame(conversation.sampling.thinking))
    # Its runner adds the token that opens every text.
    lacking = own.removesuffix(rendered)
    return own.endswith(rendered) and (not lacking or tuple(tokenizer.encode(lacking).ids) == tokenizer.opening)
