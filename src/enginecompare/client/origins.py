"""Whether the observations of a record were all made by one engine."""

from collections.abc import Iterable
from typing import NamedTuple

from enginecompare.base.files import inside
from enginecompare.engines.identity import Identity
from enginecompare.engines.launch_record import LaunchRecord
from enginecompare.runs.run import Run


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
