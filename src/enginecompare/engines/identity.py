"""Who made an observation: which build, started how, serving which model."""

import re

from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Stored
from enginecompare.runs.redaction import short_hash

_IN_WORDS = {
    "version": "the version",
    "build": "the build",
    "program": "the hash of the program",
    "settings": "the hash of the launch settings",
    "address": "the address",
    "model": "the model",
    "answers_as": "the model that its replies name",
    "system_fingerprint": "the system fingerprint of its replies",
}
_OF_THE_BUILD = ("version", "build", "program")
# OpenAI's kind names one of many machines, and changes from one request to the next.
_ONE_OF_MANY = re.compile(r"fp_[0-9a-f]{10}")


class Identity(Stored):
    """An engine, as far as it can be told from another. What is not known is absent, and agrees with anything."""

    version: str | None = None
    build: str | None = None
    """This and the version are as the adapter or the server gives them."""
    program: str | None = None
    """A hash of the program that was launched, with the scripts and settings files among its arguments."""
    settings: str | None = None
    """A hash of all that it was started with, but for its port."""
    streams: int | None = None
    context_tokens: int | None = None
    """This and the streams are what the protocol asked of it, where its launch depended on them."""
    address: str | None = None
    """The address is recorded only for a server that somebody else runs."""
    model: str | None = None
    """The name in requests."""
    says: dict[str, str | int] = {}
    """What the server says of itself at `/v1/models`, `/props` and `/version`."""
    answers_as: str | None = None
    system_fingerprint: str | None = None
    """This and the model that it answers as are those of its replies."""

    @classmethod
    def stated_in(cls, facts: Json) -> "Identity":
        """From what an adapter says of its scorer or its server."""
        return cls().adding(**{name: str(facts[name]) for name in ("version", "build") if facts.get(name)})

    @property
    def digest(self) -> str:
        return short_hash(self.model_dump(exclude_defaults=True))

    @property
    def is_llama_server(self) -> bool:
        return "total_slots" in self.says

    @property
    def is_like_vllm(self) -> bool:
        """SGLang is too."""
        return "max_model_len" in self.says

    def adding(self, **facts: object) -> "Identity":
        return self.model_copy(update={name: value for name, value in facts.items() if value is not None})

    def _facts(self, names: tuple[str, ...]) -> dict[str, object]:
        facts = {_IN_WORDS[name]: getattr(self, name) for name in names}
        if _ONE_OF_MANY.match(self.system_fingerprint or ""):
            facts.pop(_IN_WORDS["system_fingerprint"], None)
        return facts

    def changes(self, later: "Identity") -> list[str]:
        """Each difference in words, with both values."""
        first, second = (
            one._facts(tuple(_IN_WORDS)) | {f"its {name}": value for name, value in one.says.items()}
            for one in (self, later)
        )
        return _changes(first, second)

    def other_build(self, later: "Identity") -> list[str]:
        """The differences that may not lie between two uses of one arm, whose settings may well differ."""
        if bool(self.says or self.program) != bool(later.says or later.program):
            # An adapter may word the version of its server otherwise than that of its scorer.
            versions = [re.sub(r"\d+", "", one.version or "") for one in (self, later)]
            if versions[0] != versions[1]:
                return []
        return _changes(self._facts(_OF_THE_BUILD), later._facts(_OF_THE_BUILD))


def _changes(first: dict[str, object], second: dict[str, object]) -> list[str]:
    return [
        f"{name} was {value} and is {second[name]}"
        for name, value in first.items()
        if value is not None and second.get(name) not in (None, value)
    ]
