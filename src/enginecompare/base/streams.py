"""Standard output and error that a reader may leave. The work, and its exit status, do not depend on being watched."""

import errno
import io
import sys
from typing import TextIO

from typing_extensions import Buffer

_READER_IS_GONE = (errno.EPIPE, errno.EIO)


class _Unwatched(io.FileIO):
    def write(self, data: Buffer) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            return memoryview(data).nbytes


def _steady(stream: TextIO) -> TextIO:
    # A terminal that cannot show a character must not end a run either.
    raw = _Unwatched(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, "backslashreplace", line_buffering=True)


def steady_streams() -> None:
    """Streams that a calling program has put in place of the real ones are left alone."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _steady(sys.__stdout__)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _steady(sys.__stderr__)
