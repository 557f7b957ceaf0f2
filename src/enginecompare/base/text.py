"""Text as people save and type it."""

import difflib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import webencodings

from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes

MAX_COUNT = 2**24
_COUNT = re.compile(r"(\d[\d_]*)\s*([km]?)", re.IGNORECASE | re.ASCII)
_MULTIPLES = {"": 1, "k": 1024, "m": 1024**2}


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
        size = path.stat().st_size
        if size > max_bytes:
            raise InputError(
                f"{path} has {format_bytes(size)}; the limit for this kind of file is {format_bytes(max_bytes)}."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(data: bytes, where: object) -> str:
    """Text with LF line ends, from UTF-8, or from UTF-16 with its byte order mark."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise not_utf8(where, data.count(b"\n", 0, error.start) + 1) from None
    require_no_nul(text, where)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def not_utf8(where: object, line: int) -> InputError:
    return InputError(f"{where}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


def require_no_nul(text: str, where: object) -> None:
    if "\0" in text:
        raise InputError(f"{where} holds NUL bytes, so it is not text. Save it as UTF-8.")


def read_text(path: Path, max_bytes: int) -> str:
    return decode_text(read_bytes(path, max_bytes), path)


def parse_count(text: str) -> int:
    """A whole number, where 8k means 8,192."""
    match = _COUNT.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a whole number such as 8192 or 8k")
    return int(match[1].replace("_", "")) * _MULTIPLES[match[2].lower()]


def split_list(text: str) -> list[str]:
    return [item for item in re.split(r"[,;\s]+", text) if item]


_MOST_CHOICES = 100


def unknown_name(what: str, name: str, valid: Iterable[str]) -> str:
    """The sentence for a misspelt name, with the nearest valid one."""
    by_folded = {option.casefold(): option for option in valid}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    guess = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    choices = f"Choose from: {', '.join(by_folded.values())}." if by_folded else "There are none."
    return f"Unknown {what} {name!r}.{guess}" + f" {choices}" * (len(by_folded) <= _MOST_CHOICES)


def resolve_name(what: str, name: str, valid: Iterable[str]) -> str:
    """The valid name that was meant, in whatever letter case it was typed."""
    options = list(valid)
    matches = [name] if name in options else [option for option in options if option.casefold() == name.casefold()]
    if len(matches) != 1:
        raise InputError(unknown_name(what, name, options))
    return matches[0]


def listing(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def enumerated(items: Iterable[object]) -> str:
    """A, B and C."""
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the other letters alone."""
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """Text from a model, server or stranger, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def ec_command(*words: object) -> str:
    """A command to paste into a shell."""
    return shlex.join(["ec", *map(str, words)])


def spreadsheet_text(text: str) -> str:
    """Text that a spreadsheet will not run as a formula, nor a terminal obey."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return printable(f"'{text}" if is_formula else text)


def strip_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)


def by_arm(names: Sequence[str], describe: Callable[[str], str]) -> Iterator[str]:
    """Each description once, with the arms that it is of unless it is of all."""
    described = {name: describe(name) for name in names}
    for text in filter(None, dict.fromkeys(described.values())):
        own = [name for name in names if described[name] == text]
        yield text if len(own) == len(names) else f"{text} ({listing(own, 8)})"
