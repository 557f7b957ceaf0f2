"""What the receipts of all blocks that send requests have in common."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

from typing_extensions import Self

from enginecompare.base.gpus import Gpu, read_gpus
from enginecompare.base.jsonio import Json, expecting_layout, timestamp
from enginecompare.base.stored import Stored
from enginecompare.client.ollama import OllamaFacts
from enginecompare.client.probe import ProbeRecord
from enginecompare.client.request import Request
from enginecompare.engines.identity import Identity, Origin, Origins
from enginecompare.runs.artifacts import Appendable, with_journal
from enginecompare.runs.run import Run

IDLE_TIMEOUT_KEY = "sampling.idle_timeout_s"
_SENT_SETTINGS = ("max_tokens", "temperature", "top_p", "extra_body")


class GpuState(Stored):
    """The GPUs at one moment. The published study's receipts have a line of text for each."""

    gpus: list[Gpu | str] = []

    @classmethod
    def now(cls) -> "GpuState":
        return cls(gpus=[*read_gpus()])


class Receipt(Appendable):
    label: str
    """An arm, or the name given to a URL."""
    block: str
    base_url: str = ""
    model: str | None = None
    identity: Identity | None = None
    """The server with which it was begun. Every observation in it must come from the same."""
    index_sha256: str = ""
    temperature: float | None = None
    top_p: float | None = None
    extra_body: Json = {}
    neutral_sampling: Json | None = None
    """What was sent to turn off the server's own samplers."""
    samplers_known: bool | None = None
    """Whether they are known to be off, or as `extra_body` sets them."""
    nonce_salt: str = ""
    nonce_rule: str = ""
    api_key: str = ""
    """`given` or `none`."""
    probe: ProbeRecord | None = None
    ollama: OllamaFacts | None = None
    started: str | None = None
    gpu_before: GpuState | None = None
    finished: str | None = None
    """Absent until all that its last command asked for has been measured. Only the plan says whether that is all."""
    gpu_after: GpuState | None = None

    @property
    def is_complete(self) -> bool:
        return self.finished is not None

    @property
    def build(self) -> str | None:
        return self.identity.digest if self.identity else None

    @property
    def deviates(self) -> bool:
        """Whether flags chose something else than the plan, and all of that was measured."""
        return self.is_complete and any(one.key != IDLE_TIMEOUT_KEY for one in self.provenance.deviations)

    @property
    @abstractmethod
    def requests(self) -> Sequence[Request]:
        """All that the receipt counts."""

    @property
    @abstractmethod
    def origins(self) -> Mapping[str, Sequence[Origin]]:
        """By the key of each batch or reply."""

    @abstractmethod
    def without(self, keys: Collection[str]) -> Self:
        """A copy that lacks some batches or replies."""

    def engine(self, run: Run) -> Origins:
        return Origins(run, self.identity, chain.from_iterable(self.origins.values()))

    @abstractmethod
    def recompute(self) -> list[str]:
        """Put what follows from the observations in place of what is stored, and say where the two disagree."""

    def begin(self) -> None:
        self.started, self.gpu_before = self.started or timestamp(), self.gpu_before or GpuState.now()
        self.unset("finished", "gpu_after")

    def finish(self) -> None:
        if not self.is_complete:
            self.finished, self.gpu_after = timestamp(), GpuState.now()

    def other_settings(self, other: "Receipt") -> dict[str, tuple[object, object]]:
        """The settings that were sent otherwise in the other receipt, each with both values."""
        values = {name: (getattr(self, name, None), getattr(other, name, None)) for name in _SENT_SETTINGS}
        return {name: (first, second) for name, (first, second) in values.items() if (first or 0) != (second or 0)}

    def unlike(self, later: Self) -> str | None:
        """Why a later receipt may not be compared with this one, if it may not."""
        changes = [f"{name} was {old} and is {new}" for name, (old, new) in self.other_settings(later).items()]
        return ", ".join(changes) or None


ReceiptT = TypeVar("ReceiptT", bound=Receipt)


def receipts_in(content: Json, path: Path, block: str, kind: type[ReceiptT]) -> list[ReceiptT]:
    """Those of one block in a file, ours or the study's, which holds one receipt or several under `runs`."""
    with expecting_layout(path, "a receipt"):
        stored = content["runs"].values() if "block" not in content and "runs" in content else [content]
        chosen = [one for one in stored if one.get("block") == block]
    return [with_journal(kind.parse(one, path, needs_schema=False), path) for one in chosen]
