"""Bounds on what a small protocol could otherwise make its reader allocate."""

from enginecompare.base.text import parse_count
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.limits import MAX_ENTRIES, require_within
from enginecompare.protocol.bundle import PROTOCOL_FILE
from enginecompare.protocol.toml_file import parse_toml
from enginecompare.runs import layout

MAX_PROTOCOL_BYTES = 256_000
MAX_DOTS_IN_A_LINE = 500


def require_small_protocol_files(folder: Folder) -> None:
    """Reading a dotted key takes memory by the square of its length, and each `like` copies an entry."""
    names = [name for name in folder.below(f"{layout.PROTOCOL}/") if name.endswith(f"/{PROTOCOL_FILE}")]
    require_within(layout.PROTOCOL, "bytes of TOML", sum(folder.sizes[name] for name in names), MAX_PROTOCOL_BYTES)
    entries = passes = 0
    for name in names:
        dots = max(line.count(".") for line in folder.text(name).split("\n"))
        require_within(name, "dots in one line", dots, MAX_DOTS_IN_A_LINE)
        values = parse_toml(folder.bytes(name), name)
        entries += sum(len(values.get(section, ())) for section in ("arms", "panels"))
        counts = [count for panel in values.get("panels", {}).values() for count in panel.get("passes", {}).values()]
        passes += sum(parse_count(str(count)) for count in counts)
    require_within(layout.PROTOCOL, "passes", passes, MAX_ENTRIES)
    require_within(layout.PROTOCOL, "arms and panels", entries, MAX_ENTRIES)
