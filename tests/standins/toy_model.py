"""A language model of made-up words that needs no weights, as a teacher and behind the chat API."""

import itertools
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from jinja2 import Template
from scripted_server import ScriptedServer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from enginecompare.engines.adapter import Engine, Scorer
from enginecompare.engines.processes import ProcessServer

TEMPLATE = (
    "{% if messages[0].role != 'system' %}<s>Be kind.{% endif %}{% for tool in tools or [] %}<s>{{ tool.function"
    ".description }}{% endfor %}{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
_WORDS = ["".join(letters) for letters in itertools.product("bdklmnst", "aeiou", "lmnrs")]


@cache
def toy_tokenizer():
    """Each word is a token. So are one line break and two, and a model may well write two as one and one."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = sorted(pre_tokenizers.ByteLevel.alphabet()), ["<s>", "<u>", "<a>", "<t>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([f" {word}\n\n" for word in _WORDS], trainer)
    return tokenizer


def write_tokenizer(folder):
    folder.mkdir(parents=True)
    toy_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {toy_tokenizer().token_to_id("<t>")}}}')


@cache
def _tables():
    tokenizer, generator = toy_tokenizer(), np.random.default_rng(7)
    size = tokenizer.get_vocab_size()
    bias = np.full(size, -30.0)
    bias[[tokenizer.token_to_id(f"Ġ{word}") for word in _WORDS]] = 0
    by_token, line_break = generator.normal(scale=2.5, size=(size, size)), tokenizer.token_to_id("Ċ")
    np.fill_diagonal(by_token, -30)
    bias[line_break], by_token[line_break, line_break] = 4, 4
    return bias, by_token, generator.normal(scale=2.5, size=(1009, size))


def logits_after(tokens):
    """They depend on the last token, and a little on all before it."""
    bias, by_token, by_sum = _tables()
    row = bias + by_token[tokens[-1]] + by_sum[(sum(tokens) + len(tokens)) % len(by_sum)]
    row[tokens[-1]] -= 30 * (tokens[-2:-1] == tokens[-1:])
    return row


def log_softmax(row):
    return row - np.logaddexp.reduce(row)


@dataclass
class _Scorer(Scorer):
    noise: float = 0.0

    def facts(self):
        return {"version": os.environ.get("TOY_VERSION", "toy 1")}

    def rows(self, window):
        tokens = window.tokens.tolist()
        rows = np.array([logits_after(tokens[: row + 1]) for row in window.rows])
        yield (rows + self.noise * np.random.default_rng(tokens).normal(size=rows.shape)).astype(np.float32)


class ToyModelEngine(Engine):
    def scorer(self, endpoint):
        return nullcontext(_Scorer())


class _PortableServer(ProcessServer):
    """It is the same engine on every machine, so that a stored run can be resumed on it."""

    def plan(self):
        return super().plan() | {"command": self.command[2:]}

    def program_files(self):
        return []


class ServedToyModelEngine(Engine):
    """Gives rows and serves, with the settings `noise` and `gap_s`."""

    def scorer(self, endpoint):
        return nullcontext(_Scorer(self.setup.arm.settings.get("noise", 0.0)))

    def server(self, capture):
        settings = (self.setup.arm.settings.get(name, 0) for name in ("noise", "gap_s"))
        command = [sys.executable, __file__, *map(str, (self.setup.machine.port, *settings))]
        return _PortableServer(setup=self.setup, command=command, describe=lambda _: {"version": "toy 1"})


def drawn_order(logits, generator, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0):
    """The token that is drawn comes first. As in llama.cpp, the cuts are made before the temperature is applied."""
    order = np.argsort(-logits)
    chances = np.exp(log_softmax(logits[order]))
    is_kept = (np.cumsum(chances) - chances < top_p) & (chances >= min_p * chances[0])
    order = order[is_kept][: top_k or None] if temperature else order
    return order[np.argsort(-(logits[order] + temperature * generator.gumbel(size=len(order))))]


@dataclass
class ToyChat:
    """A script for the scripted server, which answers as llama-server does."""

    noise: float = 0.0
    """Of each logit. It is the same for the same context, as rounding is."""
    seed: int = 0
    gives: str = "ids"
    """`ids`, `log-probs`, `chunks` or `text`."""
    template: str = TEMPLATE
    overrides: dict = field(default_factory=dict)
    """Sampler settings that are used whatever a request asks for."""
    penalty: float = 0.0
    ends_at: str = ""
    """A word that it takes for its end token."""
    spoils_logprobs: object = None
    wrong_drafts: float = 0.0
    """The share of tokens that are the runner-up."""
    noise_when: dict = field(default_factory=dict)
    """More noise on a `cache` hit, under `load` or after a `long` prompt."""
    gap_s: float = 0.0
    hidden_tokens: int = 0
    seen: set = field(default_factory=set)
    running: set = field(default_factory=set)

    def generate(self, prompt, count, seed=0, noise=0.0, sampling=None):
        """Each token, with the raw log-probs that it was chosen from."""
        tokens, sampler = list(prompt), np.random.default_rng(seed)
        for _ in range(count):
            own = np.random.default_rng([self.seed, len(tokens), sum(tokens)])
            raw = logits_after(tokens)
            raw = raw + (self.noise + noise) * own.normal(size=len(raw))
            row = raw.copy()
            row[list(set(tokens))] -= self.penalty
            row = drawn_order(row, sampler, **(sampling or {}) | self.overrides)
            tokens.append(int(row[int(own.random() < self.wrong_drafts)]))
            yield tokens[-1], log_softmax(raw)

    def _entry(self, token, logprobs):
        text = toy_tokenizer().decode([token])
        entry = {"token": text, "bytes": list(text.encode()), "logprob": logprobs[token]}
        return entry | ({"id": token} if self.gives == "ids" else {})

    def __call__(self, call):
        body, tokenizer = call.body, toy_tokenizer()
        text = body.get("prompt") or Template(self.template).render(
            **{"tools": None} | body, add_generation_prompt=True
        )
        prompt, count, texts = tuple(tokenizer.encode(text).ids), body["max_tokens"], []
        self.running.add(call)
        time.sleep(10 * self.gap_s)
        met = {"cache": prompt in self.seen, "load": len(self.running) > 1, "long": len(prompt) > 200}
        noise = sum(more for condition, more in self.noise_when.items() if met[condition])
        sampling, reason = {name: body[name] for name in ("temperature", "top_p") if name in body}, "length"
        for token, logprobs in self.generate(prompt, count, body.get("seed", 0), noise, sampling):
            if texts and self.ends_at and self.ends_at in tokenizer.decode([token]):
                count, reason = len(texts) + 1, "stop"
                break
            texts.append(tokenizer.decode([token]))
            choice = {"index": 0, "delta": {"content": texts[-1]}}
            if body.get("logprobs") and self.gives in ("ids", "log-probs"):
                best = np.argsort(-logprobs)[: body["top_logprobs"]]
                shown = self.spoils_logprobs(logprobs, best) if self.spoils_logprobs else logprobs
                top = [self._entry(int(one), shown) for one in best]
                choice["logprobs"] = {"content": [self._entry(token, shown) | {"top_logprobs": top}]}
            if self.gives != "text":
                time.sleep(self.gap_s)
                call.event({"choices": [choice]})
        if self.gives == "text":
            call.delta(content="".join(texts))
        self.seen.add(prompt)
        self.running.discard(call)
        cached = {"cached_tokens": (len(prompt) - 1) * met["cache"]}
        generated = count + self.hidden_tokens
        call.finish_reply(reason, prompt_tokens=len(prompt), completion_tokens=generated, prompt_tokens_details=cached)


if __name__ == "__main__":
    port, noise, gap_s = sys.argv[1:]
    ScriptedServer(ToyChat(noise=float(noise), gap_s=float(gap_s)), int(port)).serve_forever()
