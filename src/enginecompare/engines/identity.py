"""Which engine made an observation: its identity, the record of its launch, and whether they agree."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from enginecompare.base.files import inside
from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Stored
from enginecompare.protocol.fields import Scalar
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, RecordPath
from enginecompare.runs.redaction import short_hash
from enginecompare.runs.run import Run

_IN_WORDS = {
    "version": "the version",
    "build": "the build",
    "libraries": "the hash of its libraries",
    "program": "the hash of the program",
    "settings": "the hash of the launch settings",
    "address": "the address",
    "model": "the model",
    "answers_as": "the model that its replies name",
    "system_fingerprint": "the system fingerprint of its replies",
}
_OF_THE_BUILD = ("version", "build", "libraries", "program")
# OpenAI's kind names one of many machines, and changes from one request to the next.
_ONE_OF_MANY = re.compile(r"fp_[0-9a-f]{10}")


class Identity(Stored):
    """An engine, as far as it can be told from another. What is not known is absent, and agrees with anything."""

    version: str | None = None
    build: str | None = None
    """This and the version are as the adapter or the server gives them."""
    libraries: str | None = None
    """A hash of all the shared libraries that the adapter names."""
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
        named = {name: str(facts[name]) for name in ("version", "build") if facts.get(name)}
        return cls().adding(**named, libraries=facts.get("libraries_hash"))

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


class LaunchPlan(Stored):
    """What a server is started with."""

    arm: str
    engine: str
    mode: str
    """`serve` or `capture`."""
    pins: dict[str, dict[str, str]]
    plan: Json
    """What the adapter starts, with every setting."""
    expect: dict[str, Scalar]


class Unexpected(Stored):
    """A setting with which the server runs otherwise than declared."""

    key: str
    declared: object
    found: object


class LaunchRecord(Artifact, LaunchPlan):
    """What a server was started with, and what it turned out to be. One that is given by URL has a record too."""

    format_name = "launch"

    started: str
    ready_s: float
    sources: dict[str, str]
    """This gives the hash of each source that the arm uses."""
    observed: Json
    """What the adapter found out, such as `version` and `settings`."""
    differences: list[Unexpected]
    identity: Identity
    twins: list[str] = []
    """Other arms that are started with the very same command."""


LAUNCH = RecordPath(f"{layout.LAUNCHES}/<arm>-<n>.json", LaunchRecord)


class Origin(NamedTuple):
    """What an observation says of the engine that made it."""

    launch: str | None
    build: str | None
    """The digest of its record's identity at the time."""
    served_model: str | None = None
    system_fingerprint: str | None = None


class Origins:
    """The engine of one record, against which each of its observations is held."""

    def __init__(self, run: Run, declared: Identity | None, observed: Iterable[Origin]) -> None:
        self._run, self._digest = run, declared.digest if declared else None
        self._launches: dict[str | None, LaunchRecord | None] = {None: None}
        self._objections: dict[Origin, list[str]] = {}
        origins = list(observed)
        # A record that declares none goes by its latest launch.
        self.identity = declared or (self._identity_of(origins[-1]) if origins else Identity())
        own = [origin for origin in dict.fromkeys(origins) if origin.build in (None, self._digest)]
        for origin in reversed(own):  # what the first replies said counts
            self.identity = self.identity.adding(
                answers_as=origin.served_model, system_fingerprint=origin.system_fingerprint
            )

    def launch(self, name: str | None) -> LaunchRecord | None:
        if name and name not in self._launches:
            inside(self._run.folder, name)
            self._launches[name] = self._run.read(name, LaunchRecord)
        return self._launches.get(name)

    def _identity_of(self, origin: Origin) -> Identity:
        launch = self.launch(origin.launch)
        return (launch.identity if launch else Identity()).adding(
            answers_as=origin.served_model, system_fingerprint=origin.system_fingerprint
        )

    def objections(self, origin: Origin) -> list[str]:
        """How the engine of an observation differs from the record's."""
        if origin not in self._objections:
            digest = self._digest
            other_build = (
                [f"the build was {digest} and is {origin.build}"] if origin.build not in (None, digest) else []
            )
            self._objections[origin] = self.identity.changes(self._identity_of(origin)) or other_build
        return self._objections[origin]

    def fault(self, origin: Origin, arm: str) -> str | None:
        """What is wrong with the launch that an observation of an arm names."""
        launch = self.launch(origin.launch)
        if origin.launch and launch is None:
            return f"names the launch {origin.launch}, which is missing"
        if launch and launch.arm != arm and arm in self._run.protocol.arms:
            return f"was made by the server of {launch.arm}"
        return None
