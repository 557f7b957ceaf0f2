"""Two arms, taken apart into changes of which any can be made to the baseline without the others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, enumerated, listing
from enginecompare.changes.change import Change
from enginecompare.changes.weights import is_beyond_rounding, is_identical, tensors_of_gguf
from enginecompare.engines.arms import engine_class
from enginecompare.engines.llama_cpp.build import Build
from enginecompare.engines.llama_cpp.flags import Flags
from enginecompare.protocol.model import Arm
from enginecompare.runs.run import Run
from enginecompare.search.records import CauseKind
from enginecompare.search.splicing import Splice, by_kind
from enginecompare.search.trials import Variant
from enginecompare.sources.fetching import locate
from enginecompare.sources.gguf_header import GgufHeader, packed_values, read_gguf
from enginecompare.sources.places import model_path

_OF_THE_BUILD = ("engine", "build", "image", "checkout", "container")
_TABLES = ("settings", "capture_settings", "env")
_SINGLE = ("drafter", "config", "gpus", "shape")
# These change no row of given tokens. What the tokenizer's keys do is found by trying both.
_IDLE_KEYS = ("general.", "split.", "quantize.", "tokenizer.")
_DEFAULT, _UNSET = "the default", "unset"
SPREAD = ("rounding", "weights")

Place = tuple[str, str]
"""Of a setting: the arm's key that holds it, and its name there."""


@dataclass(frozen=True)
class Piece:
    """A change that can be made by itself."""

    kind: CauseKind
    name: str
    first: str = ""
    second: str = ""
    field: str = ""
    """Of the arm, for a setting."""

    def in_words(self) -> str:
        if self.kind == "tensor" and self.first == self.second:
            return f"other values in {self.name}"
        return Change(kind="setting", name=self.name, first=self.first, second=self.second).in_words()


def in_words(pieces: Sequence[Piece]) -> str:
    tensors = [one.name for one in pieces if one.kind in ("tensor", *SPREAD) and not one.field]
    if len(tensors) < 3:
        return listing((one.in_words() for one in pieces), 3) or "no change"
    others = [one.in_words() for one in pieces if one.name not in tensors]
    return enumerated([*others[:3], f"{counted(len(tensors), 'tensor')} from {tensors[0]} to {tensors[-1]}"])


def _build(arm: Arm) -> dict[str, str]:
    named = {key: getattr(arm, key) or "this machine's" for key in _OF_THE_BUILD}
    return named | {"program": (arm.command or [arm.engine])[0]}


def _settings(arm: Arm) -> dict[Place, object]:
    settings: dict[Place, object] = {(key, name): one for key in _TABLES for name, one in getattr(arm, key).items()}
    flags: dict[str, tuple[str, ...]] = {}
    for given in Flags.of(arm.command[1:], {}).given:
        flags[given.spelling] = (*flags.get(given.spelling, ()), *(word for word in given if word is not None))
    settings |= {("command", flag): words for flag, words in flags.items()}
    return settings | {(key, key): value for key, value in arm.declared(*_SINGLE).items()}


def _with_settings(arm: Arm, program: Sequence[str], settings: Mapping[Place, object]) -> Arm:
    keys: dict[str, object] = {key: settings.get((key, key), Arm.model_fields[key].default) for key in _SINGLE}
    keys |= {key: {name: one for (own, name), one in settings.items() if own == key} for key in _TABLES}
    words = [word for (key, _), one in settings.items() if key == "command" and isinstance(one, tuple) for word in one]
    return arm.model_copy(update=keys | {"command": (*(program or [arm.engine] * bool(words)), *words)})


def _spelt(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(value[1:]) or "on"
    if isinstance(value, bool):
        return "on" if value else "off"
    return _DEFAULT if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def gguf_of(run: Run, arm: Arm) -> GgufHeader | None:
    """Its checkpoint, if that is a GGUF, checked to be the one that was measured."""
    if not (arm.model and engine_class(arm.engine).model_format == "gguf"):
        return None
    locate(run, arm.model)
    return read_gguf(model_path(run, arm.model, wants_gguf=True))


@dataclass
class Differences:
    run: Run
    baseline: Variant
    candidate: Variant
    folder: Path
    """For the spliced file."""

    @cached_property
    def ggufs(self) -> tuple[GgufHeader, GgufHeader] | None:
        """If they are two that can be spliced."""
        first, second = (gguf_of(self.run, one.arm) for one in (self.baseline, self.candidate))
        return (first, second) if first and second and first.files != second.files else None

    @cached_property
    def pieces(self) -> list[Piece]:
        """Those that are one of many come last."""
        return sorted([*self._of_running(), *self._of_the_checkpoint()], key=lambda one: one.kind in SPREAD)

    @property
    def _has_other_engine(self) -> bool:
        return self.baseline.arm.engine != self.candidate.arm.engine

    def _of_running(self) -> Iterator[Piece]:
        first, second = self.baseline.arm, self.candidate.arm
        before, after = map(_build, (first, second))
        if key := next((key for key in before if before[key] != after[key]), None):
            yield Piece("build", f"the {key}", before[key], after[key])
        # Another engine has no use for the baseline's settings.
        ours, theirs = {} if self._has_other_engine else _settings(first), _settings(second)
        for place in ours | theirs:
            if ours.get(place) != theirs.get(place):
                yield Piece("setting", place[1], _spelt(ours.get(place)), _spelt(theirs.get(place)), place[0])

    def _of_the_checkpoint(self) -> Iterator[Piece]:
        if self.ggufs is None:
            first, second = self.baseline.arm.model, self.candidate.arm.model
            if first != second and not self._has_other_engine:
                yield Piece("file", "the checkpoint", str(first), str(second), "model")
            return
        values, packed = [one.values | one.arrays for one in self.ggufs], list(map(packed_values, self.ggufs))
        for key in packed[0] | packed[1]:
            if packed[0].get(key) != packed[1].get(key) and not key.startswith(_IDLE_KEYS):
                yield Piece("header", key, *(_spelt(side.get(key, _UNSET)) for side in values))
        ours, theirs = map(tensors_of_gguf, self.ggufs)
        types, odd, rounded = {}, [], []
        for name in by_kind({*ours, *theirs}):
            one, other = ours.get(name), theirs.get(name)
            types[name] = [side.type_name if side else "none" for side in (one, other)]
            if not (one and other and one.shape == other.shape) or is_beyond_rounding(one, other):
                odd.append(name)
            elif one.type_name != other.type_name or not is_identical(one, other):
                rounded.append(name)
        if 4 * len(odd) > len(types):
            yield from (Piece("weights", name, *types[name]) for name in by_kind([*odd, *rounded]))
            return
        yield from (Piece("tensor", name, *(types[name] if "none" in types[name] else ())) for name in odd)
        kind: CauseKind = "rounding" if 4 * len(rounded) > len(types) else "tensor"
        yield from (Piece(kind, name, *types[name]) for name in rounded)

    def variant(self, pieces: Sequence[Piece]) -> Variant:
        """The baseline with these changes."""
        first, second = self.baseline.arm, self.candidate.arm
        has_build = any(one.kind == "build" for one in pieces)
        arm = second if has_build else first
        settings, theirs = {} if has_build and self._has_other_engine else _settings(first), _settings(second)
        for place in ((one.field, one.name) for one in pieces if one.kind == "setting"):
            if has_build or not self._has_other_engine:
                settings[place] = theirs.get(place)
        arm = _with_settings(arm, arm.command[:1], {key: one for key, one in settings.items() if one is not None})
        of_file, all_of_file = (
            {one.name for one in some if one.kind not in ("build", "setting")} for some in (pieces, self.pieces)
        )
        has_file = of_file == all_of_file if all_of_file else has_build
        arm = arm.model_copy(update={"model": (second if has_file else first).model, "like": second.like})
        label = in_words(pieces) if pieces else self.baseline.label
        variant = Variant(self.candidate.label if len(pieces) == len(self.pieces) else label, arm)
        if of_file and not has_file:
            identity = [self.candidate.key(self.run), sorted(of_file)]
            return replace(variant, identity=identity, gguf=partial(self._spliced, of_file))
        return variant

    @cached_property
    def _splice(self) -> Splice:
        return Splice(self.folder, {tensor.name for one in self.ggufs or () for tensor in one.tensors})

    def _spliced(self, names: set[str]) -> Path:
        assert self.ggufs
        sides = list(zip(self.ggufs, (False, True), strict=True))
        values = {key: one for gguf, new in sides for key, one in packed_values(gguf).items() if (key in names) == new}
        tensors = {one.name: one for gguf, new in sides for one in gguf.tensors if (one.name in names) == new}
        return self._splice.assemble(values, tensors)

    def require_builds(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            if self.candidate.arm.engine != "llama-server" or not Build.find(self.run.settings, folder):
                raise InputError(f"--build is for arms of llama-server, and takes a folder with one. {folder} is not.")
