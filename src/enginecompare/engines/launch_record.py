"""What is recorded of a server: in the run what it was, and in the data folder how to find it again."""

from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Format, Stored
from enginecompare.engines.identity import Identity
from enginecompare.protocol.fields import Scalar
from enginecompare.protocol.model import Arm
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, Place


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


LAUNCH = Place(f"{layout.LAUNCHES}/<arm>-<n>.json", LaunchRecord)


class ServerState(Format):
    """A server that has been started and not stopped."""

    format_name = "server"

    arm: str
    capture: bool = False
    fingerprint: str = ""
    port: int | None = None
    handle: Json = {}
    """The adapter's own means to find it again."""
    kept: bool = True
    """Whether it outlives the step that uses it."""
    record: str | None = None
    """Its launch record, once it is ready."""
    pid: int | None = None
    made_up: Arm | None = None
    """The arm itself, if a search made it up and so no protocol has it."""
