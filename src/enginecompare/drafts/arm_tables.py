"""The `[sources]` and `[arms]` that some arms need, for a new protocol or one that has others already."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes
from enginecompare.drafts.arm_forms import ArmSpec, declared_settings, safe_name, settings_of
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.model_facts import TOKENIZER_FILES, WEIGHT_FILES, ModelFacts, examine_model
from enginecompare.engines.arms import engine_class
from enginecompare.protocol.sources import CondaSource
from enginecompare.runs.settings import Settings
from enginecompare.sources.conda import lock_package
from enginecompare.sources.gguf_conversion import CONVERTED_TYPES, CONVERTER
from enginecompare.sources.images import pinned_reference

MODEL, SKETCH = "model", "sketch"


@dataclass
class ArmTables:
    draft: Draft
    machine: Settings
    model: ModelFacts | None
    existing: Collection[str] = ()
    """The sources that the protocol has."""
    files: dict[Path, str] = field(default_factory=dict)
    """The key of each GGUF that is a source."""
    builds: dict[tuple[str, str], str] = field(default_factory=dict)
    """By package and version as it was asked for: the key of its source."""
    _locks: dict[str, CondaSource] = field(default_factory=dict)
    _written: set[str] = field(default_factory=set)

    def _is_new(self, key: str) -> bool:
        is_new = key not in self.existing and key not in self._written
        self._written.add(key)
        return is_new

    def _free_key(self, wanted: str) -> str:
        return next(key for key in (wanted, *(f"{wanted}-{n}" for n in range(2, 1000))) if self._is_new(key))

    def _checkpoint(self, key: str, model: ModelFacts, wanted: tuple[str, ...]) -> str:
        if model.folder:
            self.draft.local_source(key, model.folder, model.patterns(wanted))
        else:
            where = {"repo": model.repo, "revision": model.revision, "include": model.patterns(wanted)}
            self.draft.table("sources", key, kind="hf-model", **where)
        return key

    def tokenizer(self) -> str:
        assert self.model
        if self.model.file:
            return self._file(self.model.file, MODEL)
        return self._checkpoint(self._free_key("tokenizer"), self.model, TOKENIZER_FILES)

    def _file(self, path: Path, wanted_key: str) -> str:
        """Arms that differ only in their settings share it."""
        if (place := path.expanduser().resolve()) not in self.files:
            self.files[place] = self._free_key(wanted_key)
            self.draft.local_source(self.files[place], path)
        return self.files[place]

    def _the_model(self, arm: ArmSpec) -> str:
        if MODEL in self.existing:
            return MODEL
        if self.model is None:
            raise InputError(
                f"Arm {arm.name} is made from the model, whose weights this study lacks. Name a file instead."
            )
        if self.model.file:
            return self._file(self.model.file, MODEL)
        return self._checkpoint(MODEL, self.model, WEIGHT_FILES) if self._is_new(MODEL) else MODEL

    def _quantisation(self, arm: ArmSpec, name: str) -> str:
        key = f"gguf-{name}"
        if not self._is_new(key):
            return key
        is_from_gguf = MODEL in self.files.values()
        is_direct = is_from_gguf or name in CONVERTED_TYPES
        origin = self._the_model(arm) if is_direct else self._quantisation(arm, "F16")
        converter = self._converter() if origin == MODEL and not is_from_gguf else None
        self.draft.table("sources", key, kind="gguf", of=origin, quantisation=name, converter=converter)
        return key

    def _converter(self) -> str | None:
        if "converter" in self.existing:
            return "converter"
        if not (reason := self.model and self.model.why_not_converted_here()):
            return None
        if self._is_new("converter"):
            note(f"The GGUF will be made by llama.cpp's own converter, which needs torch and transformers: {reason}.")
            self.draft.table("sources", "converter", **CONVERTER.model_dump(mode="json", exclude_defaults=True))
        return "converter"

    def weights(self, arm: ArmSpec) -> str | None:
        if arm.kind == "gguf":
            return self._file(Path(arm.value), f"file-{safe_name(arm.name)}")
        if arm.kind == "sketch":
            return self._file(Path(arm.value), SKETCH)
        if arm.kind == "quantisation":
            return self._quantisation(arm, arm.value)
        if arm.kind == "dtype" or arm.names_model:
            return self._the_model(arm)
        if arm.kind == "checkpoint":
            return self._checkpoint(
                self._free_key(f"model-{safe_name(arm.name)}"), examine_model(arm.value), WEIGHT_FILES
            )
        return None

    def build(self, package: str, version: str) -> str:
        """An empty version is the newest, or one that is pinned already."""
        pinned = [key for (name, _), key in self.builds.items() if name == package]
        if (package, version) not in self.builds and not (pinned and not version):
            lock = lock_package(package, version or None, self.machine.cache_dir)
            key = f"{package}-{lock.version}"
            self.builds[package, version] = self.builds[package, lock.version] = key
            if self._is_new(key):
                self._locks[key] = lock
                note(f"Pinned {package} {lock.version} from conda-forge ({format_bytes(lock.download_bytes)}).")
        return self.builds.get((package, version)) or pinned[0]

    def build_of(self, arm: ArmSpec) -> str | None:
        package = engine_class(arm.engine or "").conda_package
        return self.build(package, arm.version) if package and arm.version is not None else None

    def write(self, arms: list[ArmSpec]) -> None:
        draft, weights = self.draft, {arm.name: self.weights(arm) for arm in arms}
        for arm in (arm for arm in arms if arm.kind == "image"):
            draft.table("sources", f"image-{safe_name(arm.name)}", kind="image", reference=pinned_reference(arm.value))
        draft.section("The ways to run the model. Each takes its engine's own options under `settings`.")
        for arm in arms:
            keys: dict[str, object] = {"engine": arm.engine, "build": self.build_of(arm), "model": weights[arm.name]}
            words = draft.without_secrets(arm.name, arm.arguments)
            if arm.kind == "image":
                keys |= {"image": f"image-{safe_name(arm.name)}", "command": words}
            elif arm.kind == "command":
                keys["command"] = draft.portable_command(f"command-{arm.name}", words)
            else:
                portable = settings_of(draft.portable_command(f"setting-{arm.name}", words))
                keys["settings"] = (declared_settings(arm) | portable) or None
            if arm.kind == "url":
                draft.places["urls"][arm.name] = arm.value
            draft.table("arms", arm.name, **keys)

    def write_locks(self) -> None:
        """They are long, and so come last."""
        for key, lock in self._locks.items():
            self.draft.section(
                f"{lock.package} {lock.version} from conda-forge, with all that it needs, locked by hash."
            )
            self.draft.table("sources", key, **lock.model_dump(mode="json", exclude_defaults=True))
