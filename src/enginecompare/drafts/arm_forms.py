"""The short forms in which `ec init` takes an arm."""

import re
import shlex
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from enginecompare.base.errors import InputError
from enginecompare.base.text import split_list, unknown_name
from enginecompare.base.urls import parse_server_url

Kind = Literal["dtype", "quantisation", "gguf", "url", "image", "command"]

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
    "An arm is a transformers dtype, a GGUF quantisation, a .gguf file, a URL or URL#MODEL, image:REFERENCE or"
    " command:COMMAND."
)


@dataclass(frozen=True)
class ArmSpec:
    name: str
    kind: Kind
    value: str
    arguments: tuple[str, ...] = ()

    @property
    def gives_rows(self) -> bool:
        return self.kind in ("dtype", "quantisation", "gguf")

    @property
    def is_made_from_model(self) -> bool:
        return self.kind in ("dtype", "quantisation")

    @property
    def names_model(self) -> bool:
        return any("{model}" in argument for argument in self.arguments)


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-_")[:40] or "arm"


def _words(text: str) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"Cannot split {text!r} into words: {error}.") from None
    if not words:
        raise InputError(_FORMS)
    return words


def _unnamed(text: str) -> ArmSpec:
    prefix, _, rest = text.partition(":")
    if prefix.lower() == "image":
        reference, *arguments = _words(rest)
        return ArmSpec(
            safe_name(re.split("[:@]", reference.rpartition("/")[2])[0]), "image", reference, tuple(arguments)
        )
    if prefix.lower() == "command":
        words = _words(rest)
        if not any("{port}" in word for word in words):
            raise InputError(f"The command {rest!r} must hold {{port}}, so that ec can say where it is to listen.")
        return ArmSpec(safe_name(Path(words[0]).name), "command", words[0], words)
    if "://" in text or re.fullmatch(r"[\w.-]+:\d+([/?#].*)?", text):
        url = parse_server_url(text).text
        # Not the host's name, which would be published with every result.
        return ArmSpec(f"server-{urlsplit(url).port or urlsplit(url).scheme}", "url", url)
    if text.lower().endswith(".gguf"):
        if not Path(text).expanduser().is_file():
            raise InputError(f"{text} does not exist.")
        return ArmSpec(safe_name(Path(text).stem), "gguf", text)
    if text.lower() in _DTYPES:
        return ArmSpec(_DTYPES[text.lower()], "dtype", _DTYPES[text.lower()])
    if text.upper() in _QUANTISATIONS:
        return ArmSpec(text.upper(), "quantisation", text.upper())
    raise InputError(f"{unknown_name('arm', text, [*dict.fromkeys(_DTYPES.values()), *_QUANTISATIONS])} {_FORMS}")


def parse_arms(texts: list[str]) -> list[ArmSpec]:
    """Each text is `[NAME=]FORM`. Dtypes and quantisations may also be listed with commas."""
    arms: dict[str, ArmSpec] = {}
    lists = (split_list(text) if re.fullmatch(r"[\w,;\s]+", text) else [text] for text in texts)
    for text in chain.from_iterable(lists):
        named = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9._-]*)=(.+)", text.strip(), re.DOTALL)
        arm = _unnamed(named[2].strip() if named else text.strip())
        name = named[1] if named else arm.name
        if name in arms and (named or arms[name] == arm):
            raise InputError(f"The arm {name} is given twice.")
        name = f"{name}-{len(arms) + 1}" if name in arms else name
        arms[name] = ArmSpec(name, arm.kind, arm.value, arm.arguments)
    return list(arms.values())
