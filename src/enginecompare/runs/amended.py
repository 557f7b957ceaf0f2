"""What was changed in a run's protocol after measuring had begun. The freeze has only the hashes of what was before."""

from collections.abc import Iterator, Mapping

from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.model import Comparison, Margins
from enginecompare.runs.artifacts import Artifact, RecordPath
from enginecompare.runs.run import Run

# The first two are kept whole, and the others decide nothing.
_NOT_COMPARED = {"margins", "comparisons", "title", "format"}


class Amended(Artifact):
    """The protocol's questions when measuring began, and what has been changed since."""

    format_name = "amended"

    first_sha256: str
    """The protocol's hash at that time."""
    margins: Margins
    comparisons: list[Comparison]
    """These and the margins are as they were then."""
    added_arms: list[str]
    changed: list[str]
    """The other keys and files that were changed. Their values are not kept, since an amendment may have removed a
    secret."""


AMENDED = RecordPath("amended.json", Amended)


def note_amendment(run: Run, before: Bundle) -> None:
    """`run` has the amended protocol."""
    old, new = before.protocol, run.protocol
    record = run.find(AMENDED) or Amended(
        first_sha256=before.sha256, margins=old.margins, comparisons=list(old.comparisons), added_arms=[], changed=[]
    )
    added = [arm for arm in new.arms if arm not in old.arms]
    sources = {key for key in new.sources if key not in old.sources}
    leaves = [
        dict(_leaves(one.model_dump(mode="json", exclude=_NOT_COMPARED), {*added, *sources})) for one in (old, new)
    ]
    keys = [key for key in leaves[0] | leaves[1] if leaves[0].get(key) != leaves[1].get(key)]
    files = [name for name, value in before.hashes.items() if run.bundle.hashes.get(name, value) != value]
    keys += [name for name in files if not name.lower().endswith(("protocol.toml", "protocol.md"))]
    record.added_arms = list(dict.fromkeys([*record.added_arms, *added]))
    record.changed = list(dict.fromkeys([*record.changed, *keys]))
    run.write(AMENDED.path(), record, {})


def _leaves(values: Mapping[str, object], new_names: set[str], prefix: str = "") -> Iterator[tuple[str, object]]:
    """By dotted key, without the arms and sources that are new."""
    for key, value in values.items():
        if prefix in ("arms.", "sources.") and key in new_names:
            continue
        if isinstance(value, dict):
            yield from _leaves(value, new_names, f"{prefix}{key}.")
        elif key == "arms" and isinstance(value, list):
            yield prefix + key, [arm for arm in value if arm not in new_names]
        else:
            yield prefix + key, value
