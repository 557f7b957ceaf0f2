"""Documents: the texts that windows and contexts are cut from."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.text import decode_text, read_bytes
from enginecompare.prompts.records import MAX_RECORD_FILE_BYTES, holds_records, read_records
from enginecompare.prompts.tokenizer import Encoding, Tokenizer
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.panels import Documents, Pool
from enginecompare.sources.fetching import Fetched
from enginecompare.sources.patterns import matching

_POOL_SLACK_TOKENS = 512
_HEADER_LINES = 5
Origin = Mapping[str, object]


@dataclass(frozen=True, eq=False)
class Document:
    id: str
    kind: str
    text: str
    origin: Origin
    """Where the text came from, in the keys and order of the study's window files."""
    tokenizer: Tokenizer

    @cached_property
    def encoding(self) -> Encoding:
        return self.tokenizer.encode(self.text)


def matching_files(source: Fetched, patterns: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    for pattern in patterns:
        if not matching(source.files, [pattern]):
            raise InputError(f"No file of the source {source.key} matches {pattern!r}.")
    for name in matching(source.files, patterns):
        yield name, read_bytes(source.folder / name, MAX_RECORD_FILE_BYTES)


class Library:
    """A protocol's documents, each read when it is first asked for."""

    def __init__(self, protocol: Protocol, tokenizer: Tokenizer, locate: Callable[[str], Fetched]) -> None:
        self._protocol, self._tokenizer, self._locate = protocol, tokenizer, locate
        self._documents: dict[str, list[Document]] = {}
        self.pool_facts: dict[str, dict[str, int | str]] = {}

    def documents(self, name: str) -> list[Document]:
        spec = self._protocol.documents[name]
        if name not in self._documents and spec.pool:
            self._join_pool(spec.pool, self._protocol.pools[spec.pool])
        elif name not in self._documents:
            self._documents[name] = self._from_files(name, spec)
        return self._documents[name]

    def joined(self, name: str) -> Document:
        """All documents under one name as a single text, for a context."""
        documents = self.documents(name)
        if len(documents) == 1:
            return documents[0]
        text = "\n\n".join(document.text for document in documents)
        return Document(name, documents[0].kind, text, {"documents": len(documents)}, self._tokenizer)

    def _from_files(self, name: str, spec: Documents) -> list[Document]:
        assert spec.source
        source = self._locate(spec.source)
        texts: dict[str, tuple[str, Origin]] = {}
        for file, data in matching_files(source, spec.files):
            for record in read_records(file, data, spec.field):
                text = record.text(spec.field if holds_records(file) else None)
                if not holds_records(file) and b"\r\n" in data and text.count("\n") != data.count(b"\n"):
                    text = decode_text(data, file, keep_line_ends=True).replace("\r\n", "\n")  # a lone CR is text here
                start = _start_after_front_matter(text, spec.skip_chars, file)
                origin = {"file": f"{source.key}/{file}", "sha256": source.files[file], "start_char": start}
                if text[start:].strip():
                    own_id = _unique_id(file, record.index if holds_records(file) else None, texts)
                    texts[own_id] = text[start:], origin | {"chars_after_crlf_normalization": len(text)}
        if not texts:
            raise InputError(f"The documents {name} hold no text.")
        return [
            Document(name if len(texts) == 1 else f"{name}-{own_id}", spec.kind, text, origin, self._tokenizer)
            for own_id, (text, origin) in texts.items()
        ]

    def _join_pool(self, pool_name: str, pool: Pool) -> None:
        source = self._locate(pool.source)
        eligible = {name: data for name, data in matching_files(source, pool.include) if _is_eligible(data, pool)}
        order = sorted(eligible)
        list_sha256 = sha256_bytes("\n".join(order).encode())
        if pool.list_sha256 not in (None, list_sha256):
            raise InputError(
                f"The {len(order)} eligible files of the pool {pool_name} are not the pinned ones: their list has "
                f"sha256 {list_sha256}, not {pool.list_sha256}."
            )
        random.Random(pool.seed).shuffle(order)

        cursor = 0
        for name, spec in self._protocol.documents.items():
            if spec.pool != pool_name or spec.tokens is None:
                continue
            first, text, total = cursor, "", 0
            while total < spec.tokens:
                while total < spec.tokens + _POOL_SLACK_TOKENS:
                    if cursor == len(order):
                        raise InputError(
                            f"The pool {pool_name} runs out of files before {name} has {spec.tokens:,} tokens."
                        )
                    piece = _piece(order[cursor], eligible[order[cursor]])
                    text, total, cursor = text + piece, total + self._tokenizer.count(piece), cursor + 1
                total = self._tokenizer.count(text)
            files = [{"path": path, "sha256": source.files[path]} for path in order[first:cursor]]
            origin = {"files": files, "first_file_index_in_order": first}
            self._documents[name] = [Document(name, spec.kind, text, origin, self._tokenizer)]
        self.pool_facts[pool_name] = {
            "eligible_files": len(order),
            "eligible_list_sha256": list_sha256,
            "files_consumed": cursor,
        }


def _start_after_front_matter(text: str, skip_chars: int, file: str) -> int:
    if not skip_chars:
        return 0
    blank = re.compile("\n\n+").search(text, skip_chars)
    if blank is None:
        raise InputError(f"{file} has no blank line after character {skip_chars:,} (skip_chars).")
    return blank.end()


def _unique_id(file: str, record: int | None, taken: dict[str, tuple[str, Origin]]) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "-", PurePosixPath(file).stem).strip("-")[:40] or "file"
    stem += "" if record is None else f"-{record:04d}"
    return stem if stem not in taken else f"{stem}-{len(taken)}"


def _is_eligible(data: bytes, pool: Pool) -> bool:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return False
    return len(data) >= pool.min_bytes and pool.header in "\n".join(text.split("\n", _HEADER_LINES)[:_HEADER_LINES])


def _piece(path: str, data: bytes) -> str:
    text = decode_text(data, path).removesuffix("\n")
    return f"# ===== file: {path} =====\n{text}\n\n"
