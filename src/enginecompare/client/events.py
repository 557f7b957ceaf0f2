"""Server-sent events, from bytes that may be split anywhere."""

import codecs

_DATA = (b"data", codecs.BOM_UTF8 + b"data")


class EventParser:
    def __init__(self) -> None:
        self._partial_line = b""
        self._data: list[bytes] = []
        self._ended_in_cr = False

    def feed(self, received: bytes) -> list[bytes]:
        """The payload of each event that these bytes complete."""
        if not received:
            return []
        # A CR ends its line at once, so that no event waits for the next read; an LF after it is then passed over.
        start = self._ended_in_cr and received.startswith(b"\n")
        self._ended_in_cr = received.endswith(b"\r")
        text = self._partial_line + received[start:]
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._partial_line = text.split(b"\n")
        payloads = []
        for line in lines:
            name, _, value = line.partition(b":")
            if name in _DATA:
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                payloads.append(b"\n".join(self._data))
                self._data = []
        return payloads

    def finish(self) -> list[bytes]:
        """The last event, if the stream closed without a blank line after it."""
        self._ended_in_cr = False
        return self.feed(b"\n\n")
