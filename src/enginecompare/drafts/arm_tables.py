"""The `[sources]` and `[arms]` that some arms need, for a new protocol or one that has others already."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.drafts.arm_forms import ArmSpec, Making, declared_keys, safe_name
from enginecompare.drafts.builds import Builds, origin_of
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.model_facts import TOKENIZER_FILES, WEIGHT_FILES, ModelFacts, examine_model
from enginecompare.engines.llama_cpp.build import SINGLE_PROGRAM
from enginecompare.sources.gguf_conversion import CONVERTED_TYPES, CONVERTER
from enginecompare.sources.images import pinned_reference
from enginecompare.sources.places import program_path
from enginecompare.sources.quantising import is_imatrix

MODEL, SKETCH = "model", "sketch"


@dataclass
class ArmTables:
    draft: Draft
    builds: Builds
    model: ModelFacts | None
    existing: Collection[str] = ()
    """The sources that the protocol has."""
    files: dict[Path, str] = field(default_factory=dict)
    """The key of each GGUF that is a source."""
    folders: dict[Path, str] = field(default_factory=dict)
    """The key of each build of the user's own."""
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
        making = arm.making if name == arm.value else Making()
        key = self._free_key(f"gguf-{safe_name(arm.name)}") if any(making) else f"gguf-{name}"
        if not (any(making) or self._is_new(key)):
            return key
        is_from_gguf = MODEL in self.files.values()
        is_direct = is_from_gguf or name in CONVERTED_TYPES
        origin = self._the_model(arm) if is_direct else self._quantisation(arm, "F16")
        converter = self._converter() if origin == MODEL and not is_from_gguf else None
        files = {"imatrix" if making.imatrix and is_imatrix(making.imatrix) else "calibration": making.imatrix}
        keys = {role: self._file(path, role) for role, path in (files | {"tuned_on": making.tuned_on}).items() if path}
        recipe = {"quantisation": name, "converter": converter, "flags": list(making.flags) or None, **keys}
        self.draft.table("sources", key, kind="gguf", of=origin, **recipe)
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

    def build_of(self, arm: ArmSpec) -> str | None:
        if arm.folder is None:
            return arm.build
        names = (arm.engine or "", SINGLE_PROGRAM)
        program = next(filter(None, (program_path(self.builds.machine, arm.folder, name) for name in names)), None)
        if program is None:
            raise InputError(f"Arm {arm.name}: there is no {arm.engine} in {arm.folder}, nor in its bin or build/bin.")
        if (folder := program.parent.resolve()) not in self.folders:
            self.folders[folder] = self._free_key(f"build-{safe_name(arm.name)}")
            self.draft.local_source(self.folders[folder], folder, [program.name])
        return self.folders[folder]

    def write(self, arms: list[ArmSpec]) -> None:
        draft, weights = self.draft, {arm.name: self.weights(arm) for arm in arms}
        # The teacher comes first and borrows the baseline's build, which must not be named after it.
        builds = {arm.name: self.build_of(arm) for arm in reversed(arms)}
        for arm in (arm for arm in arms if arm.kind == "image"):
            draft.table("sources", f"image-{safe_name(arm.name)}", kind="image", reference=pinned_reference(arm.value))
        draft.section("The ways to run the model. Each takes its engine's own options under `settings`.")
        for arm in arms:
            keys: dict[str, object] = {"engine": arm.engine, "build": builds[arm.name], "model": weights[arm.name]}
            words = draft.without_secrets(arm.name, arm.arguments)
            if arm.kind == "image":
                keys |= {"image": f"image-{safe_name(arm.name)}", "command": words}
            else:
                role = "command" if arm.kind == "command" else "setting"
                keys |= declared_keys(arm, draft.portable_command(f"{role}-{arm.name}", words))
            if arm.kind == "url":
                draft.places["urls"][arm.name] = arm.value
            draft.table("arms", arm.name, **keys)

    def write_locks(self) -> None:
        """They are long, and so come last."""
        for key, lock in ((key, lock) for key, lock in self.builds.by_key.items() if key not in self.existing):
            self.draft.section(f"{lock.package} {lock.version} from {origin_of(lock)}, locked by hash.")
            self.draft.table("sources", key, **lock.model_dump(mode="json", exclude_defaults=True))
