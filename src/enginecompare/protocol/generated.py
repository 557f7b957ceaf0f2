"""Block Q in a protocol: the panel of generated text."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from enginecompare.protocol.fields import Count, Name, Seed
from enginecompare.protocol.part import Load, Names, Needs, Part, unknown_names
from enginecompare.protocol.tasks import MAX_STREAMS
from enginecompare.protocol.toml_file import Problem

GENERATED = "gen"
"""The panel's name, with which its measures begin."""
Condition = Literal["cache", "load", "long", "sampling"]
SAMPLER_METRICS = ("temperature", "tail", "top-p", "penalty")


class Generated(Part):
    """The arms answer the same prompts at temperature 0, and a teacher scores the tokens that they sent."""

    teacher: Name
    """This arm scores the replies. It must give rows, or at least its top 20 log-probs of a prompt."""
    tasks: tuple[Name, ...] = Field(min_length=1)
    """The selections whose tasks are the prompts. They are sent in a seeded random order."""
    prompts: Count | None = None
    """At most this many prompts are sent. By default all are."""
    max_tokens: Count = 128
    """The most tokens that a reply may have."""
    top_logprobs: int = Field(5, ge=0, le=20)
    """How many log-probs to ask for with each token. A server that has none is scored from its text."""
    conditions: tuple[Condition, ...] = ()
    """Send each prompt again in these ways: a second time, which a `cache` can serve; under `load`; or after a `long`
    context. Each arm gets a verdict for each way, against its own replies when the prompt is sent alone. With
    `sampling` it is sent at temperatures 0.7 and 1 and with a top-p, to see if the server samples as it is asked."""
    optional_conditions: tuple[Condition, ...] = ()
    """Those of the conditions that a server need not meet. It may have no cache, or take one request at a time."""
    streams: int = Field(8, ge=2, le=MAX_STREAMS)
    """This many requests are in flight under `load`."""
    long_tokens: Count = 4096
    """The length of a prompt with its `long` context."""
    context: Name | None = None
    """The document that this context is cut from. Default: seeded filler words."""
    stop_early: bool = False
    """Judge after 16, 24, 32, 48, ... prompts, and stop once every verdict is decided. Arms that ec starts are then
    started again for each of these looks, and so is the teacher. It is the default where `ec` starts none of them."""
    seed: Seed = 750_000_000
    """This seeds the order of the prompts."""
    extra_body: dict[str, Any] = {}
    """These fields are added to every request."""

    @property
    def measured_arms(self) -> list[str]:
        return list(dict.fromkeys([self.teacher, *self.arms]))

    @property
    def needs(self) -> Needs:
        is_long = "long" in self.conditions
        return Needs(tasks=self.tasks, documents=[self.context] if self.context else [], frames_tasks=is_long)

    def load(self, arm: str) -> Load:
        tokens = self.long_tokens + self.max_tokens if "long" in self.conditions else 0
        streams = self.streams if "load" in self.conditions and arm in self.arms else 1
        return Load(tokens, streams, full_rows=arm == self.teacher, reply_tokens=self.max_tokens)

    def title(self, name: str) -> str:
        return "the panel of generated text"

    def own_measures(self, name: str) -> list[str]:
        greedy = (one for one in self.conditions if one != "sampling")
        metrics = [f"{metric}-{condition}" for condition in greedy for metric in ("regret", "blunders")]
        return [f"{name}.{metric}" for metric in (*metrics, *SAMPLER_METRICS * ("sampling" in self.conditions))]

    def problems(self, name: str, names: Names) -> Iterator[Problem]:
        yield from unknown_names(("generated", "arms"), "arm", self.arms, names.arms)
        yield from unknown_names(("generated", "teacher"), "arm", [self.teacher], names.arms)
        yield from unknown_names(("generated", "tasks"), "task selection", self.tasks, names.tasks)
        yield from unknown_names(("generated", "context"), "document", [self.context], names.documents)
        yield from unknown_names(("generated", "conditions"), "condition", self.conditions, self.conditions)
        yield from unknown_names(
            ("generated", "optional_conditions"), "condition", self.optional_conditions, self.conditions
        )
        if not names.has_tokenizer:
            yield ("generated",), "Replies are scored with the model's tokenizer and chat template: set `tokenizer`."
