"""One verification of a run, as the blocks see it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, strict
from enginecompare.inspection.compare import Comparer
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.outcome import Check, Verification
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import prompt_counts
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.tasks import Content
from enginecompare.runs.artifacts import Artifact, ArtifactT, Place
from enginecompare.runs.run import Run


@dataclass
class Inspection:
    result: Verification
    folder: Folder
    artifacts: Mapping[str, Json]
    """Every JSON file, as the stranger wrote it."""
    run: Run
    """As it stands in the folder, on no machine."""
    covered: set[str] = field(default_factory=set)
    """The files that were recomputed, or that something was recomputed from."""
    comparer: Comparer = field(default_factory=Comparer)

    @property
    def protocol(self) -> Protocol:
        return self.run.protocol

    def most_prompts(self, block: str, contents: Mapping[str, Content]) -> int:
        """Of any content of a block."""
        is_built = self.run.has(PROMPT_INDEX.path(block))
        return max(prompt_counts(self.run, block, contents).values()) if is_built else 0

    def most_labels(self, place: Place[Artifact]) -> int:
        return len(self.protocol.arms) + len(place.paths_in(self.folder.root))

    def check(self, name: str) -> AbstractContextManager[Check]:
        return self.result.check(name)

    def names_of(self, kind: type[Artifact]) -> list[str]:
        return [name for name, document in self.artifacts.items() if document["schema"] == kind.schema_label()]

    def record(self, place: Place[ArtifactT], *names: str) -> ArtifactT:
        name = place.path(*names)
        if name not in self.artifacts:
            raise InputError(f"{name} is missing or unreadable")
        return place.kind.parse(self.artifacts[name], name)

    def compare(self, check: Check, name: str, computed: Artifact, align: Callable[[Json], None] | None = None) -> None:
        """Hold a stored file against what follows from the records. `align` may first rearrange a copy of each."""
        self.covered.add(name)
        if name not in self.names_of(type(computed)):
            check.fail(f"{name}: follows from the records, but is missing or not a {computed.format_name} file")
            return
        with check.on(name):
            stored, fresh = (_body(document) for document in (self.artifacts[name], strict(computed)))
            if align:
                align(stored)
                align(fresh)
            check.fail_each(name, self.comparer.differences(stored, fresh))

    def require_frozen(self, name: str, repeated: Iterable[tuple[str, object, object]]) -> None:
        """`repeated` holds each frozen value that a record repeats: what it is, as frozen, and as used."""
        with self.check("labels") as check, check.on(name):
            origin = self.artifacts[name]["provenance"]
            if origin["deviations"] or origin["protocol_sha256"] != self.run.protocol_sha256:
                return
            for what, frozen, used in repeated:
                if used != frozen:
                    check.fail(f"{name}: {what} is {used}, not the frozen {frozen}, and no deviation is recorded")


def _body(document: Json) -> Json:
    return {key: value for key, value in document.items() if key not in ("schema", "provenance")}
