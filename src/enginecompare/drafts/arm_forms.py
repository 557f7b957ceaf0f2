"""The short forms in which `ec init` takes an arm, and the adapter and build that each gets."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import read_text, resolve_name, split_list, unknown_name
from enginecompare.base.urls import parse_server_url
from enginecompare.engines.arms import UNQUANTISED_BITS, adapter_names, engine_class
from enginecompare.engines.llama_cpp.flags import Flags
from enginecompare.protocol.fields import Scalar
from enginecompare.runs.settings import load_settings
from enginecompare.sources.fetching import describe_gguf
from enginecompare.sources.gguf_conversion import CONVERTED_TYPES
from enginecompare.sources.gguf_header import is_gguf, read_gguf, shards_of
from enginecompare.sources.places import program_path
from enginecompare.sources.quantising import PROGRAM, Quantiser
from enginecompare.sources.record import SourceFacts
from enginecompare.sources.sketch_files import Shelf

Kind = Literal["dtype", "quantisation", "gguf", "checkpoint", "url", "image", "command", "sketch"]
"""Where an arm's weights are. A `checkpoint` is a Hub id or a folder, or with no value the study's model."""

_DTYPES = {
    "float32": "float32",
    "fp32": "float32",
    "float16": "float16",
    "fp16": "float16",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
}
_QUANTISATIONS = """
    F32 F16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS
    Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S Q2_K
""".split()  # noqa: SIM905
_FORMS = (
    "An arm is a transformers dtype, a GGUF quantisation, a .gguf file or pattern, a URL or URL#MODEL,"
    " ADAPTER[@VERSION or @FOLDER]:MODEL [--setting value ...], image:REFERENCE or command:COMMAND."
)
_RUNNING = "A server at a URL is already running, so ec cannot give it settings or a build. Start it with them instead."
_FLAG = re.compile(r"--?[A-Za-z].*", re.DOTALL)


class Making(NamedTuple):
    """How a quantisation is made, beyond its type."""

    flags: tuple[str, ...] = ()
    imatrix: Path | None = None
    """Or a text to make one from."""
    tuned_on: Path | None = None

    @classmethod
    def of(cls, words: Sequence[str]) -> "Making":
        """From flags of llama-quantize. A file of patterns is spelt out, so that the protocol holds them."""
        flags, imatrix, rest = list[str](), None, iter(part for word in words for part in _split_flag(word))
        for word in rest:
            if word not in ("--imatrix", "--tensor-type-file"):
                flags.append(word)
            elif not (path := Path(next(rest, "")).expanduser()).is_file():
                raise InputError(f"{word} takes a file, and {path} is none.")
            elif word == "--imatrix":
                imatrix = path
            else:
                flags += [part for one in read_text(path, 1_000_000).split() for part in ("--tensor-type", one)]
        return cls(tuple(flags), imatrix)


@dataclass(frozen=True)
class ArmSpec:
    name: str
    kind: Kind
    value: str
    arguments: tuple[str, ...] = ()
    """Of a command or an image; after an adapter, its settings as they were typed."""
    engine: str | None = None
    """The adapter. It is unknown at first where the form does not name one."""
    version: str | None = None
    """Of the build to pin; empty for the newest."""
    folder: Path | None = None
    """Of a build of the user's own."""
    build: str | None = None
    """The key of the pinned build."""
    making: Making = Making()  # noqa: RUF009
    is_one_of_many: bool = False
    """Whether a pattern found it."""
    gives_rows: bool = False
    decodes_rows: bool = False
    why_no_rows: str | None = None
    why_not_timed: str | None = None
    is_served: bool = True
    """This and the four before it are what its adapter says, once it has been asked."""

    @property
    def is_made_from_model(self) -> bool:
        return self.kind in ("dtype", "quantisation")

    @property
    def names_model(self) -> bool:
        if self.kind == "checkpoint":
            return not self.value
        return self.kind in ("image", "command") and any("{model}" in argument for argument in self.arguments)

    @cached_property
    def file_facts(self) -> SourceFacts:
        """Of weights that are here already."""
        if self.kind == "sketch":
            return Shelf.of_file(Path(self.value)).index.checkpoint
        return describe_gguf(Path(self.value).expanduser()) if self.kind == "gguf" else SourceFacts()

    @property
    def precision(self) -> object:
        """Arms that agree in this have weights of the same types, and so one can be held to a margin from the other."""
        is_wide = (self.file_facts.bits_per_weight or 0) >= UNQUANTISED_BITS
        if is_wide or self.kind == "dtype" or self.names_model or self.value in CONVERTED_TYPES:
            return "unquantised"
        return str(self.file_facts.tensor_types or (self.value, self.making))

    @property
    def is_gguf(self) -> bool:
        return self.kind in ("gguf", "quantisation")

    @property
    def context_tokens(self) -> int | None:
        """Of one request, where its flags set that."""
        given = {
            one.spelling.lstrip("-").replace("_", "-"): one.value or "" for one in Flags.of(self.arguments, {}).given
        }
        size, slots = (
            next((int(given[name]) for name in names.split() if given.get(name, "").isdigit()), 0)
            for names in ("c ctx-size n-ctx max-model-len context-length", "np parallel")
        )
        return size // max(1, slots) or None


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-_")[:40] or "arm"


def checkpoint_name(path: Path) -> str:
    """Without the suffix, and the number of a part."""
    return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)


def build_name(folder: Path) -> str:
    return next(part for part in reversed(folder.resolve().parts) if part not in ("bin", "build"))


def _words(text: str) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"Cannot split {text!r} into words: {error}.") from None
    if not words:
        raise InputError(_FORMS)
    return words


def _scalar(text: str) -> Scalar:
    if re.fullmatch(r"-?(0|[1-9]\d*)", text):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+", text) and str(float(text)) == text:
        return float(text)
    return {"true": True, "false": False}.get(text, text)


def settings_of(words: Sequence[str]) -> dict[str, Scalar]:
    """A flag with no value is on. A short flag keeps its dash."""
    settings: dict[str, Scalar] = {}
    waiting = None
    for word in words:
        if _FLAG.fullmatch(word):
            flag, equals, value = word.partition("=")
            if (name := flag.removeprefix("--")) in settings:
                raise InputError(
                    f"The setting {flag} is given twice. For such a command, use the form command:COMMAND."
                )
            settings[name], waiting = (_scalar(value), None) if equals else (True, name)
        elif waiting:
            settings[waiting], waiting = _scalar(word), None
        else:
            raise InputError(
                f"{word!r} belongs to no setting. Each is written as --name value; quote a value with spaces."
            )
    return settings


def _short_names(files: Sequence[Path]) -> list[str]:
    """Without the words that all of them begin with, such as the model's name."""
    names = list(map(checkpoint_name, files))
    if len(set(names)) < len(names):
        names = [f"{file.parent.name}-{name}" for file, name in zip(files, names, strict=True)]
    words = [re.split(r"[-. ]", name) for name in names]
    shared = next((place for place, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1), 0)
    return [safe_name("-".join(own[shared:])) for own in words]


def _gguf_arms(text: str) -> list[ArmSpec]:
    """One for a file; for a pattern one for each checkpoint, the largest first."""
    path = Path(text).expanduser()
    if path.is_file():
        return [ArmSpec(safe_name(checkpoint_name(path)), "gguf", str(shards_of(path)[0]))]
    if not glob.has_magic(text):
        raise InputError(f"{text} does not exist.")
    found = sorted({shards_of(Path(name))[0] for name in glob.glob(str(path), recursive=True)})  # noqa: PTH207
    headers = {file: read_gguf(file) for file in found}
    for file in (file for file in found if not headers[file].vocab):
        note(f"{file} is left out: it has no vocabulary, so it is a projector, an adapter or the like.")
    files = [file for file in found if headers[file].vocab]
    if not files:
        raise InputError(f"No model matches {text}.")
    files.sort(key=lambda file: -headers[file].size_bytes)
    names = _short_names(files)
    return [ArmSpec(name, "gguf", str(file), is_one_of_many=True) for name, file in zip(names, files, strict=True)]


def _by_weights(text: str) -> list[ArmSpec] | None:
    if arms := _quantisation(text):
        return arms
    if "://" in text or re.fullmatch(r"[\w.-]+:\d+([/?#].*)?", text):
        if re.search(r"\s--?[A-Za-z]", text):
            raise InputError(_RUNNING)
        url = parse_server_url(text).text
        # Not the host's name, which would be published with every result.
        return [ArmSpec(f"server-{urlsplit(url).port or urlsplit(url).scheme}", "url", url)]
    if is_gguf(Path(text)):
        return _gguf_arms(text)
    if os.path.isfile(path := os.path.expanduser(text)):  # noqa: PTH111, PTH113
        return [ArmSpec(Shelf.of_file(Path(path)).index.teacher, "sketch", path, engine="sketch")]
    if text.lower() in _DTYPES:
        return [ArmSpec(_DTYPES[text.lower()], "dtype", _DTYPES[text.lower()])]
    return None


def _quantisation(text: str) -> list[ArmSpec] | None:
    """Any type that this machine's llama-quantize has, with its flags."""
    if not (named := re.fullmatch(r"(\w+)(\s+--.*)?", text, re.DOTALL)):
        return None
    if (name := named[1].upper()) not in _QUANTISATIONS:
        program = re.search(r"Q\d|FP4", name) and program_path(load_settings({}), None, PROGRAM)
        if not (program and name in Quantiser(program).types):
            return None
    making = Making.of(_words(named[2])) if named[2] else Making()
    return [ArmSpec(name + "-imatrix" * bool(making.imatrix), "quantisation", name, making=making)]


def _with_adapter(adapter: str, version: str | None, rest: str) -> list[ArmSpec]:
    engine = resolve_name("engine", adapter, adapter_names())
    # The model's path may hold spaces, with or without quotes around it.
    quoted = re.fullmatch(r"""\s*("[^"]*"|'[^']*')\s*(.*)""", rest, re.DOTALL)
    model, flags = quoted.groups() if quoted else re.split(r"(?:^|\s)(?=--?[A-Za-z])|$", rest, maxsplit=1)
    model = model.strip().strip("'\"")
    settings = _words(flags) if flags else ()
    arms = _by_weights(model) or [ArmSpec(engine, "checkpoint", "" if model == "{model}" else model)]
    if arms[0].kind == "url" and (settings or version):
        raise InputError(_RUNNING)
    folder = (
        Path(version).expanduser().absolute() if version and not re.fullmatch(r"[bv]?\d[\w.+-]*", version) else None
    )
    if folder and not folder.is_dir():
        raise InputError(f"{adapter}@{version}: that is neither a version nor the folder of a build.")
    label = build_name(folder) if folder else version
    suffix, version = f"-{safe_name(label)}" if label else "", None if folder else version
    return [
        replace(arm, name=arm.name + suffix, arguments=settings, engine=engine, version=version, folder=folder)
        for arm in arms
    ]


def _unnamed(text: str) -> list[ArmSpec]:
    prefix, _, rest = text.partition(":")
    if prefix.lower() in ("image", "container"):
        reference, *arguments = _words(rest)
        name = safe_name(re.split("[:@]", reference.rpartition("/")[2])[0])
        return [ArmSpec(name, "image", reference, tuple(arguments), "container")]
    if prefix.lower() == "command":
        words = _words(rest)
        if not any("{port}" in word for word in words):
            raise InputError(f"The command {rest!r} must hold {{port}}, so that ec can say where it is to listen.")
        return [ArmSpec(safe_name(Path(words[0]).name), "command", words[0], words, "command")]
    named = re.fullmatch(r"([A-Za-z][\w.-]*)(?:@([^:]+))?:(?!//|\d+(?:[/?#]|$))(.*)", text, re.DOTALL)
    if named and not os.path.isfile(text):  # noqa: PTH113
        return _with_adapter(named[1], named[2], named[3])
    if arms := _by_weights(text):
        return arms
    raise InputError(f"{unknown_name('arm', text, [*dict.fromkeys(_DTYPES.values()), *_QUANTISATIONS])} {_FORMS}")


def _named(text: str) -> Iterator[tuple[ArmSpec, bool]]:
    """Each with whether its name was given."""
    named = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9._-]*)=(.+)", text, re.DOTALL)
    for arm in _unnamed(named[2].strip() if named else text):
        name = arm.name if named is None else f"{named[1]}-{arm.name}" if arm.is_one_of_many else named[1]
        yield replace(arm, name=name), bool(named)


def parse_arms(texts: list[str], taken: Sequence[str] = ()) -> list[ArmSpec]:
    """Each text is `[NAME=]FORM`. Dtypes and quantisations may also be listed with commas."""
    arms: dict[str, ArmSpec] = {}
    lists = (split_list(text) if re.fullmatch(r"[\w,;\s]+", text) else [text.strip()] for text in texts)
    for arm, is_named in chain.from_iterable(map(_named, chain.from_iterable(lists))):
        if arm.name in taken:
            raise InputError(f"There is an arm {arm.name} already. Give the new one another name, as in NAME=FORM.")
        if arm.name in arms and (is_named or arms[arm.name] == arm):
            raise InputError(f"The arm {arm.name} is given twice.")
        name = f"{arm.name}-{len(arms) + 1}" if arm.name in arms else arm.name
        arms[name] = replace(arm, name=name)
    return list(arms.values())


LLAMA_SERVER = "llama-server"
_BY_KIND = {"dtype": "transformers", "url": "url"}


def declared_keys(arm: ArmSpec, words: Sequence[str]) -> Json:
    """Its arguments as the keys of an arm. Flags of llama-server that repeat or take two values become a command."""
    if arm.kind in ("image", "command"):
        return {"command": list(words)}
    try:
        return {"settings": (({"dtype": arm.value} if arm.kind == "dtype" else {}) | settings_of(words)) or None}
    except InputError:
        if arm.engine != LLAMA_SERVER:
            raise
        return {"command": [LLAMA_SERVER, *(part for word in words for part in _split_flag(word))]}


def _split_flag(word: str) -> list[str]:
    return word.split("=", 1) if _FLAG.fullmatch(word) else [word]


def with_weights_it_takes(arm: ArmSpec, gguf_engine: str, model_file: Path | None) -> ArmSpec:
    """`gguf_engine` is for a GGUF that names no adapter. `model_file` is the study's model, if that is a GGUF."""
    engine = arm.engine or _BY_KIND.get(arm.kind, gguf_engine)
    arm, wanted = replace(arm, engine=engine), engine_class(engine).model_format
    if arm.kind == "checkpoint" and arm.names_model and model_file:
        arm = replace(arm, kind="gguf", value=str(model_file))
    elif arm.kind == "checkpoint" and arm.names_model and wanted == "gguf":
        arm = replace(arm, kind="quantisation", value="F16")
    if wanted == "gguf" and arm.kind in ("checkpoint", "dtype"):
        raise InputError(
            f"Arm {arm.name}: {engine} takes a .gguf file or a quantisation of --model, and not {arm.value}."
        )
    if (wanted == "safetensors" and arm.is_gguf) or (arm.kind == "dtype" and model_file):
        raise InputError(f"Arm {arm.name}: {engine} takes a Hub id or a folder of .safetensors files, and not a GGUF.")
    if arm.version is not None and engine_class(engine).conda_package is None:
        raise InputError(
            f"Arm {arm.name}: ec cannot fetch a version of {engine}. Install it, and leave out @{arm.version}."
        )
    return arm
