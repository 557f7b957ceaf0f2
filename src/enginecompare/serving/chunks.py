"""HTTP's chunked transfer coding, from bytes that may be split anywhere."""


class ChunkDecoder:
    def __init__(self) -> None:
        self.ended = False
        self._partial_line = b""
        self._remaining = 0

    def feed(self, received: bytes) -> bytes:
        """The part of the body that these bytes hold."""
        rest, self._partial_line, parts = self._partial_line + received, b"", []
        while rest and not self.ended:
            if self._remaining:
                parts.append(rest[: self._remaining])
                rest, self._remaining = rest[self._remaining :], self._remaining - len(parts[-1])
                continue
            line, line_end, rest = rest.partition(b"\n")
            if not line_end:
                self._partial_line = line
            elif size := line.partition(b";")[0].strip():  # or else the line end that follows a chunk
                self._remaining = int(size, 16)
                if self._remaining < 0:
                    raise ValueError("a chunk has a negative size")
                self.ended = self._remaining == 0
        return b"".join(parts)
