"""Documents: the texts that windows and contexts are cut from."""

import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path, PurePosixPath

import numpy as np

from enginecompare.base.chats import Chat
from enginecompare.base.errors import InputError
from enginecompare.base.files import is_compressed
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.text import decode_text, read_bytes
from enginecompare.prompts.examples import Example, example_of, prompt_records
from enginecompare.prompts.records import MAX_RECORD_FILE_BYTES, Text, holds_records, read_records, text_file
from enginecompare.prompts.tokenizer import Encoding, Tokenizer
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.panels import Documents, Pool
from enginecompare.runs.redaction import hide_private
from enginecompare.sources.fetching import Fetched
from enginecompare.sources.patterns import matching

_MOST_DOMAINS = 32


def assistant_spans(chat: Chat, tokenizer: Tokenizer, thinking: bool | None) -> tuple[str, list[tuple[int, int]]]:
    """The whole text, and where each of the assistant's turns begins and ends, with the token that closes it."""

    def rendered(messages: int, *, is_prompt: bool) -> str:
        return tokenizer.render(
            chat.model_copy(update={"messages": chat.messages[:messages]}), thinking, is_prompt=is_prompt
        )

    text, spans = rendered(len(chat.messages), is_prompt=False), list[tuple[int, int]]()
    for place, message in enumerate(chat.messages):
        if message.role != "assistant" or not place:
            continue
        before, with_it = rendered(place, is_prompt=True), rendered(place + 1, is_prompt=False)
        if with_it.startswith(before) and text.startswith(with_it):
            spans.append((len(before), len(with_it.rstrip())))
        # Some templates rewrite a turn once another follows it, and then only its words can be found again.
        elif (words := message.text.strip()) and (
            start := text.find(words, len(rendered(place, is_prompt=False)) - 1)
        ) >= 0:
            spans.append((start, start + len(words)))
    return text, spans


def domains_of(examples: Sequence[Example], default: str) -> list[str]:
    """They are published, so a field with very many values is taken for text, and not for a label."""
    names = [re.sub(r"[^\w.-]+", "-", example.domain).strip("-")[:40] or default for example in examples]
    return names if len(set(names)) <= _MOST_DOMAINS else [default] * len(names)


_POOL_SLACK_TOKENS = 512
_HEADER_LINES = 5
_CHARACTERS_AT_ONCE = 2**16
_MOST_COUNTED_CHARACTERS = 2**23
_FRONT_MATTER_REACH = 2**24
Origin = Mapping[str, object]


@dataclass(eq=False)
class Document:
    id: str
    kind: str
    text: Text
    origin: Origin
    """Where the text came from, in the keys and order of the study's window files."""
    tokenizer: Tokenizer
    turns: Sequence[tuple[int, int]] | None = None
    """Of a conversation: the characters at which each of the assistant's turns begins and ends."""
    spells_controls: bool = False

    def __post_init__(self) -> None:
        self._characters, self._settled = 0, 0
        self._encoding = Encoding(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def opening(self, tokens: int) -> Encoding:
        """Its first tokens, or all if it has fewer, just as the whole text would give them.

        Tokenizing takes over a hundred bytes a character, so ever longer starts of the text are tried. The tokens on
        which two of them agree do not depend on what follows.
        """
        while self._settled < tokens and self._characters < self.text.length:
            self._characters = max(2 * self._characters, _CHARACTERS_AT_ONCE)
            shorter, head = self._encoding.ids, self.text.head(self._characters)
            self._encoding = self.tokenizer.encode(head, spells_controls=self.spells_controls)
            both = min(len(shorter), len(self._encoding.ids))
            self._settled = int((shorter[:both] == self._encoding.ids[:both]).cumprod().sum()) - 1
        return Encoding(self._encoding.ids[:tokens], self._encoding.ends[:tokens])

    @cached_property
    def tokens(self) -> int | None:
        """How many it has, unless it is too long to count them."""
        length = self.text.length
        return self.tokenizer.count(self.text.head(length)) if length <= _MOST_COUNTED_CHARACTERS else None


def matching_names(source: Fetched, patterns: tuple[str, ...]) -> list[str]:
    for pattern in patterns:
        if not matching(source.files, [pattern]):
            raise InputError(f"No file of the source {source.key} matches {pattern!r}.")
    return matching(source.files, patterns)


def matching_files(source: Fetched, patterns: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    for name in matching_names(source, patterns):
        yield name, read_bytes(source.folder / name, MAX_RECORD_FILE_BYTES)


def texts_of_file(path: Path, name: str, field: str | None) -> Iterator[tuple[int | None, Text]]:
    """That of each record with its number, or the whole file as one."""
    if holds_records(name) or is_compressed(name):
        for record in read_records(name, read_bytes(path, MAX_RECORD_FILE_BYTES), field):
            yield record.index if holds_records(name) else None, Text.of(record.text(field))
    else:
        yield None, text_file(path, name)


class Library:
    """A protocol's documents, each read when it is first asked for."""

    def __init__(self, bundle: Bundle, tokenizer: Tokenizer, locate: Callable[[str], Fetched]) -> None:
        self._bundle, self._protocol, self._tokenizer, self._locate = bundle, bundle.protocol, tokenizer, locate
        self._documents: dict[str, list[Document]] = {}
        self.pool_facts: dict[str, dict[str, int | str]] = {}

    def documents(self, name: str) -> list[Document]:
        spec = self._protocol.documents[name]
        if name not in self._documents and spec.pool:
            self._join_pool(spec.pool, self._protocol.pools[spec.pool])
        elif name not in self._documents:
            self._documents[name] = self._from_chats(name, spec) if spec.chat else self._from_files(name, spec)
        return self._documents[name]

    def joined(self, name: str) -> Document:
        """All documents under one name as a single text, for a context."""
        documents = self.documents(name)
        if len(documents) == 1:
            return documents[0]
        text = Text.joined([document.text for document in documents], "\n\n")
        return Document(name, documents[0].kind, text, {"documents": len(documents)}, self._tokenizer)

    def _from_files(self, name: str, spec: Documents) -> list[Document]:
        assert spec.source
        source = self._locate(spec.source)
        texts: dict[str, tuple[Text, Origin]] = {}
        for file in matching_names(source, spec.files):
            for number, text in texts_of_file(source.folder / file, file, spec.field):
                start = _start_after_front_matter(text, spec.skip_chars, file)
                origin = {"file": f"{source.key}/{file}", "sha256": source.files[file], "start_char": start}
                if not (rest := text.after(start)).is_blank:
                    own_id = _unique_id("" if file in source.private else file, number, texts)
                    texts[own_id] = rest, origin | {"chars_after_crlf_normalization": text.length}
        if not texts:
            raise InputError(f"The documents {name} hold no text.")
        if spec.join is not None:
            joined = Text.joined([text for text, _ in texts.values()], spec.join)
            return [Document(name, spec.kind, joined, {"documents": len(texts)}, self._tokenizer)]
        return [
            Document(name if len(texts) == 1 else f"{name}-{own_id}", spec.kind, text, origin, self._tokenizer)
            for own_id, (text, origin) in texts.items()
        ]

    def _material(self, spec: Documents) -> Iterator[tuple[str, bytes]]:
        return (
            (name, data) for name, data in self._bundle.files.items() if spec.file in (name, name.rpartition("/")[0])
        )

    def _from_chats(self, name: str, spec: Documents) -> list[Document]:
        """The domains take turns, so that any first few conversations cover them all."""
        files = matching_files(self._locate(spec.source), spec.files) if spec.source else self._material(spec)
        if not self._tokenizer.has_template:
            raise InputError(f"The documents {name} are conversations, and the tokenizer has no chat template.")
        examples = [
            example
            for file, data in files
            for record in prompt_records(file, data, spec.field, None)
            if (example := example_of(record, spec.field, is_graded=False))
        ]
        by_domain: dict[str, list[Document]] = {}
        for number, (example, domain) in enumerate(zip(examples, domains_of(examples, spec.kind), strict=True)):
            text, turns = assistant_spans(example.whole, self._tokenizer, self._protocol.sampling.thinking)
            # An image is more tokens than the template shows, and those are not known.
            document = Document(
                f"{name}-{number:04d}",
                domain,
                Text.of(text),
                {},
                self._tokenizer,
                turns if example.whole.is_text else [],
            )
            by_domain.setdefault(domain, []).append(document)
        return [document for turn in zip_longest(*by_domain.values()) for document in turn if document]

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
            self._documents[name] = [Document(name, spec.kind, Text.of(text), origin, self._tokenizer)]
        self.pool_facts[pool_name] = {
            "eligible_files": len(order),
            "eligible_list_sha256": list_sha256,
            "files_consumed": cursor,
        }


def _start_after_front_matter(text: Text, skip_chars: int, file: str) -> int:
    if not skip_chars:
        return 0
    blank = re.compile("\n\n+").search(text.head(skip_chars + _FRONT_MATTER_REACH), skip_chars)
    if blank is None:
        raise InputError(f"{file} has no blank line after character {skip_chars:,} (skip_chars).")
    return blank.end()


def _unique_id(file: str, record: int | None, taken: Collection[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "-", PurePosixPath(file).stem).strip("-")[:40]
    stem = stem if stem and hide_private(stem) == stem else "file"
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
