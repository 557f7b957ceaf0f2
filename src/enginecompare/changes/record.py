"""The run's record of how its checkpoints differ. It is made when they are fetched, before anything is measured."""

from contextlib import suppress
from functools import cache, partial

from enginecompare.base.errors import InputError
from enginecompare.base.stored import Stored
from enginecompare.changes.change import Change
from enginecompare.changes.checkpoints import UNREAD, Checkpoint, Traits
from enginecompare.prompts.prompt_set import gguf_tokenizer
from enginecompare.protocol.model import Protocol
from enginecompare.runs.artifacts import Artifact, RecordPath
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import is_fetched, source_record
from enginecompare.sources.places import llama_cpp_folder, model_path


class ComparedCheckpoints(Stored):
    """Two checkpoints, each by the hash of its source."""

    first: str
    second: str
    changes: list[Change]


class CheckpointChanges(Artifact):
    """What the checkpoints' headers say, and how each differs from the model and from its baselines."""

    format_name = "changes"

    traits: dict[str, Traits]
    """By the hash of each source."""
    compared: list[ComparedCheckpoints]


CHANGES = RecordPath("changes.json", CheckpointChanges)


def origin_key(protocol: Protocol, key: str | None) -> str | None:
    """The source that a checkpoint was made from in the end, which may be itself."""
    while key in protocol.sources and "of" in protocol.sources[key].origins:
        key = protocol.sources[key].origins["of"]
    return key


def teachers_of(protocol: Protocol) -> list[str]:
    return list(dict.fromkeys(filter(None, (getattr(part, "teacher", None) for part in protocol.parts.values()))))


def model_key(protocol: Protocol, arm: str) -> str | None:
    """A teacher stands for the model that it was made from. Of a sketch, only the tokenizer is here."""
    declared = protocol.arms[arm]
    if declared.engine == "sketch":
        return protocol.tokenizer
    return origin_key(protocol, declared.model) if arm in teachers_of(protocol) else declared.model


def record_changes(run: Run) -> None:
    protocol, earlier = run.protocol, run.find(CHANGES)
    pairs = [one.pair for one in protocol.comparisons]
    pairs += [(teacher, arm) for teacher in teachers_of(protocol) for arm in protocol.used_arms]
    keys = dict.fromkeys((model_key(protocol, first), protocol.arms[second].model) for first, second in pairs)
    hashes = {key: source_record(run, key).identity for both in keys for key in both if key and is_fetched(run, key)}
    known = {(one.first, one.second): one for one in earlier.compared} if earlier else {}
    record = CheckpointChanges(traits=dict(earlier.traits) if earlier else {}, compared=[])
    read_tokenizer = partial(gguf_tokenizer, run.settings, llama_cpp_folder(run))

    @cache
    def checkpoint(key: str) -> Checkpoint:
        path = model_path(run, key)
        return Checkpoint(model_path(run, key, wants_gguf=not (path / "config.json").is_file()), read_tokenizer)

    for key in (key for key in hashes if hashes[key] not in record.traits):
        with suppress(InputError):  # it is no checkpoint that ec can read
            record.traits[hashes[key]] = checkpoint(key).traits
    for first, second in (
        (a, b) for a, b in keys if a and b and {hashes.get(a), hashes.get(b)} <= record.traits.keys()
    ):
        both = hashes[first], hashes[second]
        if both[0] != both[1] and (both not in known or UNREAD in known[both].changes):
            changes = checkpoint(first).changes(checkpoint(second))
            known[both] = ComparedCheckpoints(first=both[0], second=both[1], changes=changes)
    record.compared = list(known.values())
    if record.traits:
        run.write(CHANGES.path(), record, {})
