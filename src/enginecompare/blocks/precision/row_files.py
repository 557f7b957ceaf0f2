"""Reading an engine's full rows in any of the study's layouts, hashing every byte on the way."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from io import FileIO
from itertools import chain
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import CHUNK_BYTES
from enginecompare.base.tensors import FLOAT_TYPES, STORAGE, Header, read_header, widen_into
from enginecompare.base.text import listing
from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision.row_writer import MIN_VOCAB_FOR_CONSTANT, CheckedRows
from enginecompare.engines.row_dump import DUMP_MANIFEST, dump_files, dump_row_header
from enginecompare.layouts.row_sources import RowSource
from enginecompare.protocol.panels import TEACHER

# Small enough that a block is still in the processor's cache when the kernel comes to it.
_BLOCK_BYTES = 4 << 20
_TOKEN_HASH_KEYS = ("tokens_sha256", "token_ids_sha256_raw")


@dataclass(frozen=True)
class RowRule:
    """What a panel accepts."""

    superset: bool
    """Whether a file may hold more rows than are planned."""
    needs_index: bool = False


def check_tokens(header: Header, window: Window) -> bool:
    """Whether the file says which tokens it was made from. Other tokens than planned are refused."""
    stated = [header.metadata[key] for key in _TOKEN_HASH_KEYS if key in header.metadata]
    if "tokens_sha256" in header.tensors:
        stated.append(header.load("tokens_sha256").tobytes().hex())
    for value in stated:
        if value != window.sha256:
            raise InputError(
                f"{header.path} was made from other tokens (hash {value:.12}) than planned ({window.sha256:.12})."
            )
    if header.metadata.get("window_id", window.id) != window.id and not stated:
        raise InputError(f"{header.path} says that it holds window {header.metadata['window_id']}.")
    return bool(stated)


def select_rows(path: Path, held: Array, window: Window, rule: RowRule) -> Array:
    """Where each planned row lies among the rows that a file holds."""
    if len(steps := np.flatnonzero(np.diff(held) <= 0)):
        fault = "twice" if np.count_nonzero(held == held[steps[0] + 1]) > 1 else "out of order"
        raise InputError(f"{path} holds row {held[steps[0] + 1]} {fault}.")
    if len(missing := np.setdiff1d(window.rows, held)):
        is_shifted = np.array_equal(held, window.rows + 1)
        hint = " Its rows are the planned ones plus 1: are they positions?" if is_shifted else ""
        raise InputError(f"{path} lacks row {listing(missing)}.{hint}")
    if not rule.superset and len(extra := np.setdiff1d(held, window.rows)):
        raise InputError(f"{path} holds row {listing(extra)}, which the plan does not.")
    return np.searchsorted(held, window.rows)


def planned_places(header: Header, count: int, window: Window, rule: RowRule) -> tuple[Array, str]:
    """`select_rows` for a window file with `count` rows, and what told us which rows those are."""
    name = next((name for name in ("rows", "positions") if name in header.tensors), None)
    if name is None and rule.needs_index:
        raise InputError(f"{header.path} has no `rows` tensor, which this panel needs.")
    if name is None:
        if count != len(window.rows):
            raise InputError(f"{header.path} holds {count} rows where {len(window.rows)} are planned.")
        return np.arange(count), "plan"
    index = header.tensors[name]
    if index.shape != (count,) or index.dtype[0] not in "IU":
        raise InputError(f"{header.path}: `{name}` is {index.dtype} {list(index.shape)}, not {count} integers.")
    return select_rows(header.path, header.load(name).astype(np.int64), window, rule), name


class RowReader(ABC):
    """The planned rows of one window, once and in order."""

    dtype: str
    width: int

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._stored: Array | None = None

    def read_row(self, index: int, out: Array) -> None:
        """Fill `out` with the start of planned row number `index`."""
        if out.dtype == STORAGE[self.dtype] and len(out) == self.width:
            self._read_stored(index, out)
            return
        if self._stored is None:
            self._stored = np.empty(self.width, STORAGE[self.dtype])
        self._read_stored(index, self._stored)
        if self.dtype == "F16":
            from enginecompare.blocks.precision.kernel import widen_half

            widen_half(out, self._stored[: len(out)])
        else:
            widen_into(out, self._stored[: len(out)])

    def _take(self, file: FileIO, out: memoryview) -> None:
        filled = 0
        while filled < len(out):
            count = file.readinto(out[filled:])
            if not count:
                raise InputError(f"{file.name} became shorter while it was read.")
            filled += count
        self._digest.update(out)

    def _pass_over(self, file: FileIO, until: int | None = None) -> None:
        while chunk := file.read(CHUNK_BYTES if until is None else min(CHUNK_BYTES, until - file.tell())):
            self._digest.update(chunk)

    @abstractmethod
    def _read_stored(self, index: int, out: Array) -> None: ...

    @abstractmethod
    def finish(self) -> RowSource:
        """Hash what is left, and describe the source."""

    def close(self) -> None:  # noqa: B027
        """Release any open file."""


def _window_file(
    sha256: str, dtype: str, tensor: str, rows_source: str, is_checked: bool, shape: str | None
) -> RowSource:
    return RowSource(
        sha256=sha256,
        layout="window-file",
        dtype=dtype,
        values_tensor=tensor,
        rows_source=rows_source,
        token_meta_checked=is_checked,
        score_path=shape,
    )


class WindowFileReader(RowReader):
    def __init__(self, path: Path, window: Window, rule: RowRule) -> None:
        super().__init__()
        header = read_header(path)
        name = next((name for name in ("logprobs", "logits") if name in header.tensors), None)
        if name is None:
            hint = " It holds top-k rows: score it with --top-k." if "top_ids" in header.tensors else ""
            raise InputError(f"{path} has neither a `logprobs` nor a `logits` tensor.{hint}")
        self._values = header.tensors[name]
        if self._values.dtype not in FLOAT_TYPES or len(self._values.shape) != 2:
            raise InputError(
                f"{path}: `{name}` is {self._values.dtype} {list(self._values.shape)}, not rows of floats."
            )
        self.dtype, self.width = self._values.dtype, self._values.shape[1]
        checked = check_tokens(header, window)
        self._places, rows_source = planned_places(header, self._values.shape[0], window, rule)
        self._source = _window_file("", self.dtype, name, rows_source, checked, header.metadata.get("score_path"))
        self._file = FileIO(path)

    def _read_stored(self, index: int, out: Array) -> None:
        self._pass_over(self._file, self._values.offset + int(self._places[index]) * out.nbytes)
        self._take(self._file, out.data.cast("B"))

    def finish(self) -> RowSource:
        self._pass_over(self._file)
        self._source.sha256 = self._digest.hexdigest()
        return self._source

    def close(self) -> None:
        self._file.close()


class DumpReader(RowReader):
    """A folder with a file for each row. Its hash is of the manifest, then of the planned rows' files in order."""

    dtype = "F32"

    def __init__(self, path: Path, window: Window, rule: RowRule) -> None:
        super().__init__()
        self.width, files = dump_files(path)
        places = select_rows(path, np.array(list(files), np.int64), window, rule)
        ordered = list(files.values())
        self._files = [ordered[place] for place in places]
        self._digest.update((path / DUMP_MANIFEST).read_bytes())

    def _read_stored(self, index: int, out: Array) -> None:
        header = dump_row_header(self._files[index], self.width)
        with FileIO(header.path) as file:
            self._pass_over(file, header.tensors["log_probs"].offset)
            self._take(file, out.data.cast("B"))
            self._pass_over(file)

    def finish(self) -> RowSource:
        sha256 = self._digest.hexdigest()
        return RowSource(
            sha256=sha256, layout="cuteafd-dump", dtype=self.dtype, rows_source=DUMP_MANIFEST, token_meta_checked=False
        )


class PassingRows(RowReader):
    """Rows that go from the engine to the scorer unstored. Their hash is that of the file which they would make."""

    def __init__(self, rows: CheckedRows) -> None:
        super().__init__()
        self._checked, self._rows = rows, chain.from_iterable(rows.blocks)
        self.dtype, self.width = rows.dtype, rows.width
        self._digest.update(rows.header)

    def _read_stored(self, index: int, out: Array) -> None:
        out[:] = next(self._rows)
        self._digest.update(out.data.cast("B"))

    def finish(self) -> RowSource:
        next(self._rows, None)  # rows beyond the plan are refused
        self._digest.update(self._checked.ending)
        return _window_file(self._digest.hexdigest(), self.dtype, "logits", "rows", True, self._checked.shape)


Rows = Path | PassingRows


def fault(label: str, window: Window, problem: object, index: int | None = None) -> InputError:
    who = "The teacher" if label == TEACHER else f"Arm {label}"
    return InputError(f"{who}, window {window.id}{'' if index is None else f', row {window.rows[index]}'}: {problem}")


def require_finite(labels: Sequence[str], window: Window, peaks: Array, first_row: int = 0) -> None:
    """`peaks` [sides, rows] holds each row's maximum."""
    if not np.isfinite(peaks).all():
        side, row = np.argwhere(~np.isfinite(peaks))[0]
        held = "NaN" if np.isnan(peaks[side, row]) else "+inf" if peaks[side, row] > 0 else "nothing but -inf"
        raise fault(labels[side], window, f"it holds {held}.", first_row + int(row))


def block_spans(rows: int, row_bytes: int) -> list[slice]:
    step = max(1, _BLOCK_BYTES // row_bytes)
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def _reader(rows: Rows, window: Window, rule: RowRule) -> RowReader:
    if isinstance(rows, PassingRows):
        return rows
    return (DumpReader if rows.is_dir() else WindowFileReader)(rows, window, rule)


class RowBlocks(ExitStack):
    """Several sides' rows of one window, read side by side into one reused buffer."""

    def __init__(self, sides: Sequence[tuple[str, Rows]], window: Window, rule: RowRule, vocab: int | None) -> None:
        super().__init__()
        self.labels, self.window = [label for label, _ in sides], window
        self._readers: list[RowReader] = []
        with ExitStack() as opened:
            for label, rows in sides:
                try:
                    reader = _reader(rows, window, rule)
                except InputError as error:
                    raise fault(label, window, error) from error
                self._readers.append(opened.enter_context(closing(reader)))
            self.vocab = vocab or self._readers[0].width
            self._check_widths(declared=vocab is not None)
            window.require_vocabulary(self.vocab)
            self.push(opened.pop_all())

    def _check_widths(self, declared: bool) -> None:
        for label, reader in zip(self.labels, self._readers, strict=True):
            if declared and reader.width < self.vocab:
                raise fault(
                    label, self.window, f"its rows have {reader.width} columns, but the vocabulary has {self.vocab}."
                )
            if not declared and reader.width != self.vocab:
                raise fault(
                    label,
                    self.window,
                    f"its rows have {reader.width} columns, and those of {self.labels[0]} have {self.vocab}. "
                    "If the difference is padding, declare the vocabulary with --vocab.",
                )

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        """Which planned rows, and their values as [sides, rows, vocabulary]."""
        dtype = np.dtype(np.float64 if any(reader.dtype == "F64" for reader in self._readers) else np.float32)
        sides, total = len(self._readers), len(self.window.rows)
        spans = block_spans(total, sides * self.vocab * dtype.itemsize)
        buffer = np.empty(sides * spans[0].stop * self.vocab, dtype)
        for span in spans:
            count = span.stop - span.start
            block = buffer[: sides * count * self.vocab].reshape(sides, count, self.vocab)
            for label, reader, rows in zip(self.labels, self._readers, block, strict=True):
                for index, out in enumerate(rows, span.start):
                    try:
                        reader.read_row(index, out)
                    except InputError as error:
                        raise fault(label, self.window, error, index) from error
            yield span, block

    def distributions(self) -> Iterator[Array]:
        """The first side's rows, for cutting down: afterwards an unfilled row could no longer be told."""
        for span, block in self:
            peaks = block[:1].max(axis=2)
            require_finite(self.labels, self.window, peaks, span.start)
            if self.vocab >= MIN_VOCAB_FOR_CONSTANT and (constant := block[0].min(axis=1) == peaks[0]).any():
                raise fault(
                    self.labels[0], self.window, "its values are constant.", span.start + int(constant.argmax())
                )
            yield block[0]

    def sources(self) -> dict[str, RowSource]:
        return {
            label: reader.finish().model_copy(update={"dropped_columns": reader.width - self.vocab})
            for label, reader in zip(self.labels, self._readers, strict=True)
        }
