"""One verification of a stranger's folder: its files, read within limits; what was checked; and what has failed."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from enginecompare.base.errors import EcError, InputError
from enginecompare.base.files import format_bytes, is_litter
from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, sha256_file
from enginecompare.base.jsonio import Json, read_object, strict
from enginecompare.base.text import counted
from enginecompare.inspection.tolerance import Comparer
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import prompt_counts
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.tasks import Content
from enginecompare.runs.artifacts import Artifact, ArtifactT, RecordPath
from enginecompare.runs.run import Run

MAX_ENTRIES = 256
MAX_REQUESTS = 5_000_000
MAX_DRAWS = 200_000_000


def require_within(where: str, what: str, amount: float, limit: int) -> None:
    if not 0 <= amount <= limit:
        raise InputError(f"{where}: {amount:,} {what}; the limit of ec verify is {limit:,}.")


_LISTED_FOR_A_FILE = 20


@dataclass
class Check:
    name: str
    detail: str = ""
    """What was covered, with counts."""
    failures: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._counts: dict[str, int] = {}

    def count(self, more: int, noun: str) -> None:
        """Add to what was covered, in a check that several blocks take part in."""
        self._counts[noun] = self._counts.get(noun, 0) + more
        self.detail = ", ".join(counted(count, noun) for noun, count in self._counts.items())

    def fail(self, message: str) -> None:
        self.failures.append(message)

    def fail_each(self, name: str, problems: Iterable[str]) -> None:
        """One changed record can move thousands of figures of a file: past the first few they are counted."""
        remaining = iter(problems)
        self.failures += [f"{name}: {problem}" for problem in islice(remaining, _LISTED_FOR_A_FILE)]
        if more := sum(1 for _ in remaining):
            self.fail(f"{name}: and {more:,} more")

    @contextmanager
    def on(self, subject: str) -> Iterator[None]:
        """A file that cannot be read or worked through is a failure of that file, and the other checks go on."""
        try:
            yield
        except EcError as error:
            self.fail(str(error) if subject in str(error) else f"{subject}: {error}")
        except Exception as error:  # the folder is a stranger's, so no shape of it may crash us
            self.fail(f"{subject}: malformed ({type(error).__name__}: {str(error)[:300]})")


@dataclass
class Verification:
    """The result of `verify`."""

    layout: str
    """`ec` for a run, `study` for a checkout in the published study's layout."""
    digest: str | None = None
    """One hash for the whole folder, to quote."""
    checks: list[Check] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    reservations: list[str] = field(default_factory=list)
    """Why a folder in which nothing failed still cannot be taken as it stands, such as that a part of it is missing."""
    answer: list[str] = field(default_factory=list)
    """The run's headline and verdicts, as lines of text that were worked out from its records."""
    needs_summary: bool = False
    """Whether its summary is missing or out of date."""
    evidence_digest: str | None = None
    """One hash for a run's protocol, plan and records. Summarising it again does not change this one."""
    differences: list[str] = field(default_factory=list)
    """Where the answer that another release stored is not today's."""

    @property
    def failures(self) -> list[str]:
        return [failure for check in self.checks for failure in check.failures]

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def closing_line(self) -> str:
        if not self.ok:
            return counted(len(self.failures), "failure")
        if self.reservations:
            return f"OK with reservations, digest {self.digest}: {'; '.join(self.reservations)}"
        return f"OK, digest {self.digest}"

    @contextmanager
    def check(self, name: str) -> Iterator[Check]:
        """The check of this name, which is begun if it is new."""
        check = next((check for check in self.checks if check.name == name), None)
        if check is None:
            self.checks.append(check := Check(name))
        with check.on(name):
            yield check

    def as_json(self) -> dict[str, object]:
        checks = [asdict(check) for check in self.checks]
        return {
            "ok": self.ok,
            "layout": self.layout,
            "digest": self.digest,
            "evidence_digest": self.evidence_digest,
            "checks": checks,
            "not_checked": self.not_checked,
            "reservations": self.reservations,
            "answer": self.answer,
            "differences": self.differences,
            "failures": self.failures,
        }


MAX_FILES = 100_000
MAX_DEPTH = 32
MAX_FILE_BYTES = 256_000_000
MAX_TOTAL_BYTES = 4_000_000_000


@dataclass
class Folder:
    root: Path
    sizes: dict[str, int]
    """Of each regular file, by its path."""
    irregular: list[str]
    """Links, devices, pipes and sockets."""
    folders: set[str]
    litter: list[str] = field(default_factory=list)
    """What file managers have left, which is no part of it."""

    @classmethod
    def survey(cls, root: Path, skipped: Collection[str] = ()) -> "Folder":
        """List the folder, and refuse one beyond the limits before it is read.

        `skipped` names are left out at every level. Without them only the root's .git is, so that no name which a
        record gives can reach a link that was not seen.
        """
        folder, waiting, entries = cls(root, {}, [], set()), [""], 0
        while waiting:
            prefix = waiting.pop()
            with os.scandir(root / prefix) as listing:
                listed = list(islice(listing, MAX_FILES + 1))
            for entry in sorted(listed, key=lambda entry: entry.name):
                name, entries = prefix + entry.name, entries + 1
                if entries > MAX_FILES or name.count("/") > MAX_DEPTH:
                    raise InputError(
                        f"{root} has more than {MAX_FILES:,} files or {MAX_DEPTH} levels, the limits of ec verify."
                    )
                if name == ".git" or entry.name in skipped:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folder.folders.add(name)
                    waiting.append(f"{name}/")
                elif is_litter(Path(entry.path)):
                    folder.litter.append(name)
                elif entry.is_file(follow_symlinks=False):
                    folder.sizes[name] = entry.stat().st_size
                else:
                    folder.irregular.append(name)
        if large := [name for name, size in folder.sizes.items() if size > MAX_FILE_BYTES]:
            raise InputError(
                f"{root / large[0]} is larger than {format_bytes(MAX_FILE_BYTES)}, the limit of ec verify."
            )
        if sum(folder.sizes.values()) > MAX_TOTAL_BYTES:
            raise InputError(f"{root} is larger than {format_bytes(MAX_TOTAL_BYTES)}, the limit of ec verify.")
        return folder

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {name: sha256_file(self.root / name) for name in self.sizes}

    def path(self, name: str) -> Path:
        if name not in self.sizes:
            raise InputError(f"{name}: missing")
        return self.root / name

    def bytes(self, name: str) -> bytes:
        return self.path(name).read_bytes()

    def text(self, name: str) -> str:
        return self.bytes(name).decode(errors="replace")

    def below(self, prefix: str) -> list[str]:
        return [name for name in self.sizes if name.startswith(prefix)]

    def holds(self, name: str) -> bool:
        return name in self.sizes or name.rstrip("/") in self.folders

    def json(self, name: str) -> Json:
        return read_object(self.path(name))

    def check_listed(
        self, check: Check, listed: dict[str, str], prefix: str, exempt: tuple[str, ...], manifest: str
    ) -> None:
        """Every listed file below `prefix` has its hash, and there is no other."""
        for name, expected in listed.items():
            actual = self.hashes.get(prefix + name)
            if actual is None and prefix + name in self.litter:
                continue
            if actual is None:
                check.fail(f"{prefix}{name}: listed in {manifest}, but missing")
            elif actual != expected:
                converted = differs_by_line_ends(self.bytes(prefix + name), expected)
                check.fail(
                    f"{prefix}{name}: " + (LINE_ENDS_ADVICE if converted else f"its hash is not the one in {manifest}")
                )
        for name in self.below(prefix):
            if (own := name.removeprefix(prefix)) not in listed and own not in exempt:
                check.fail(f"{name}: not listed in {manifest}")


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

    def most_labels(self, place: RecordPath[Artifact]) -> int:
        return len(self.protocol.arms) + len(place.paths_in(self.folder.root))

    def check(self, name: str) -> AbstractContextManager[Check]:
        return self.result.check(name)

    def names_of(self, kind: type[Artifact]) -> list[str]:
        return [name for name, document in self.artifacts.items() if document["schema"] == kind.schema_label()]

    def record(self, place: RecordPath[ArtifactT], *names: str) -> ArtifactT:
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
