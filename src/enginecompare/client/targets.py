"""The server that a step talks to: an arm's, or any URL."""

from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint, sha256_bytes
from enginecompare.base.secrets import never_mask
from enginecompare.base.text import resolve_name
from enginecompare.base.urls import parse_server_url
from enginecompare.client.receipt import IDLE_TIMEOUT_KEY
from enginecompare.engines.arms import arm_engine, arm_fingerprint
from enginecompare.protocol.fields import NAME
from enginecompare.protocol.tasks import Sampling
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.run import Run

# The released protocol that every repeat of the study extends. It cannot change, so it cannot say this of itself.
_STUDY_PROTOCOL_SHA256 = "ce09fef54692559004203a01ae1f5e163afd906581e994e81698ac61ce321f37"
_GREEDY = {"temperature": 0.0, "top_p": 1.0, "as_in_study": False}


@dataclass(frozen=True, kw_only=True)
class Target:
    """Who is measured, and the flags that all commands which send requests have."""

    label: str
    base_url: str | None = None
    """Without it, `label` is an arm, whose server is used or started."""
    model: str | None = None
    out: Path | None = None
    max_tokens: int | None = None
    idle_timeout_s: float | None = None
    probe: bool = True
    capture: bool = False
    """Whether its block times it in capture mode."""
    frozen_idle_s: float | None = None
    """What its block allows it, in place of the protocol's idle timeout."""
    greedy: bool = False
    """Whether its block asks for temperature 0, whatever the protocol's sampling."""

    def checked(self, run: Run) -> "Target":
        if self.base_url is None:
            arm = resolve_name("arm", self.label, run.protocol.arms)
            if reason := arm_engine(run, arm).cannot_serve():
                raise InputError(f"Arm {arm} cannot be served: {reason}.")
            return replace(self, label=arm)
        if not NAME.fullmatch(self.label):
            raise InputError(f"The label {self.label!r} may hold only letters, digits and . _ -")
        never_mask([self.label])
        if run.redactor.foreign(self.label) != self.label:
            raise InputError(f"The label {self.label!r} would be published, and looks private. Choose another.")
        return replace(self, base_url=parse_server_url(self.base_url).text)

    def fingerprint(self, run: Run) -> str:
        """Of the arm as it is declared, also where its server is given by URL; a stranger is known by its label."""
        if self.label in run.protocol.arms:
            return arm_fingerprint(run, self.label, capture=self.capture)
        return fingerprint(self.label)

    def request_settings(self, run: Run) -> list[object]:
        """What the fingerprint of any request begins with."""
        sampling = self._frozen_sampling(run).declared("temperature", "top_p", "thinking", "as_in_study")
        return [self.fingerprint(run), sampling, *["in capture mode"] * self.capture]

    def _frozen_sampling(self, run: Run) -> Sampling:
        return run.protocol.sampling.model_copy(update=_GREEDY if self.greedy else {})

    def sampling(self, run: Run) -> Sampling:
        sampling = self._frozen_sampling(run)
        idle_s = self.idle_timeout_s or self.frozen_idle_s or sampling.idle_timeout_s
        extends_study = any(sha256_bytes(file.data) == _STUDY_PROTOCOL_SHA256 for file in run.bundle.chain)
        as_in_study = extends_study if sampling.as_in_study is None else sampling.as_in_study
        return sampling.model_copy(update={"idle_timeout_s": idle_s, "as_in_study": as_in_study})

    def deviations(self, run: Run) -> list[Deviation]:
        frozen = self.frozen_idle_s or run.protocol.sampling.idle_timeout_s
        if self.idle_timeout_s in (None, frozen):
            return []
        return [Deviation(key=IDLE_TIMEOUT_KEY, frozen=frozen, used=self.idle_timeout_s)]

    def receipt_name(self, in_run: str) -> str | Path:
        return self.out.absolute() if self.out else in_run
