"""Bounds on what a small file could otherwise make the recomputation allocate."""

from collections.abc import Mapping

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import parse_count
from enginecompare.protocol.bundle import PROTOCOL_FILE
from enginecompare.protocol.toml_file import parse_toml
from enginecompare.runs import layout
from enginecompare.verify.folder import Folder

MAX_PROTOCOL_BYTES = 256_000
MAX_DOTS_IN_A_LINE = 500
MAX_ENTRIES = 256
MAX_LABEL_CHARACTERS = 256
MAX_PANEL_ROWS = 4_000_000
MAX_DRAWS = 200_000_000


def require_within(where: str, what: str, amount: float, limit: int) -> None:
    if not 0 <= amount <= limit:
        raise InputError(f"{where}: {amount:,} {what}; the limit of ec verify is {limit:,}.")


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


def require_small_panels(artifacts: Mapping[str, Json]) -> None:
    for name, index in artifacts.items():
        if name.endswith(".scores.json"):
            _require_small_panel(name, index)


def _require_small_panel(name: str, index: Json) -> None:
    windows, sides = index["windows"], [*index["series"], *index["pairs"], *index["repeats"].values()]
    require_within(name, "series and pairs", len(sides), MAX_ENTRIES)
    require_within(name, "bootstrap draws", int(index["bootstrap"]["iters"]) * len(windows), MAX_DRAWS)
    require_within(name, "rows", sum(abs(window["n_rows"]) for window in windows), MAX_PANEL_ROWS)
    # A window's labels are repeated for each of its rows.
    keys = ("window_id", "doc_id", "domain", "block", "bucket", "doc_type", "length_bucket")
    labels = [*(window.get(key) for window in windows for key in keys), *(label for own in sides for label in own)]
    longest = max((len(str(label)) for label in labels), default=0)
    require_within(name, "characters in a label", longest, MAX_LABEL_CHARACTERS)
