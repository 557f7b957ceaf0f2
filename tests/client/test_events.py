from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from enginecompare.client.wire import EventParser, ResponseReader

LINE = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=12)


@st.composite
def streams(draw):
    """Any legal spelling of some events, and their payloads."""
    events = draw(st.lists(st.lists(LINE, min_size=1, max_size=3), max_size=5))
    lines = []
    for event in events:
        for line in event:
            lines += draw(st.lists(st.sampled_from([":", ": data: x", "event: message", "id: 1"]), max_size=2))
            lines.append(("data: " if line.startswith(" ") or draw(st.booleans()) else "data:") + line)
        lines += [""] * draw(st.integers(1, 2))
    text = draw(st.sampled_from(["", "\ufeff"]))
    for line in lines:
        # An LF straight after a CR would be one line end, not two.
        text += line + draw(st.sampled_from(["\r", "\r\n"] + ["\n"] * (bool(line) or not text.endswith("\r"))))
    return text.encode(), ["\n".join(event).encode() for event in events]


@given(streams(), st.data())
def test_events_are_the_same_however_the_bytes_are_split(stream, data):
    raw, payloads = stream
    some_cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)))))
    for cuts in ([], some_cuts, range(len(raw))):
        parser = EventParser()
        found = [payload for a, b in pairwise([0, *cuts, len(raw)]) for payload in parser.feed(raw[a:b])]
        assert found == payloads and parser.finish() == []


def test_the_last_event_needs_no_blank_line():
    parser = EventParser()
    assert parser.feed(b"data: a\r") == [] and parser.finish() == [b"a"]


@given(st.lists(st.binary(min_size=1, max_size=40) | st.just(b"\r\n0\r\n")), st.sampled_from([b"", b";a=b"]), st.data())
def test_a_chunked_body_is_the_same_however_the_bytes_are_split(chunks, extension, data):
    raw = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    raw += b"".join(b"%X%s\r\n%s\r\n" % (len(chunk), extension, chunk) for chunk in [*chunks, b""])
    for cuts in (sorted(data.draw(st.lists(st.integers(0, len(raw))))), range(len(raw))):
        reader = ResponseReader()
        pieces = [raw[a:b] for a, b in pairwise([0, *cuts, len(raw)]) if a < b]
        assert b"".join(map(reader.feed, pieces)) == b"".join(chunks)
        assert reader.ended
