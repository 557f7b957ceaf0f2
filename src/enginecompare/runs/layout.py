"""Where each file lies in a run."""

RUN = "RUN.json"
PROTOCOL = "protocol"
PROMPTS = "prompts/MANIFEST.json"
THROUGHPUT_SUMMARY = "t/summary.json"
LONG_OUTPUT_SUMMARY = "l/summary.json"
FINDINGS = "findings.json"
TABLES = "tables"
TABLE_FIGURES = "tables/tables.json"
SUMMARY = "SUMMARY.md"
SITE = "site"
UNABLE = "unable.json"


def source(key: str) -> str:
    return f"sources/{key}.json"


def panel_plan(panel: str) -> str:
    return f"prompts/{panel}.meta.json"


def prompt_index(block: str) -> str:
    return f"prompts/{block}-index.json"


def launch(arm: str, number: int) -> str:
    return f"launches/{arm}-{number}.json"


def capture(panel: str, label: str) -> str:
    return f"q/captures/{panel}/{label}.json"


def panel_file(panel: str, name: str) -> str:
    """Where a file that scoring gives the flat name `name` goes."""
    folder = {f"{panel}-rows.csv": "rows", f"{panel}-tails.json": "tails"}.get(name, panel)
    return f"q/{folder}/{name}"


def throughput_receipt(label: str, phase: str = "main") -> str:
    return f"t/{label}-block-t.json" if phase == "main" else f"t/{phase}/{label}-block-t.json"


def cache_probe(label: str) -> str:
    return f"t/{label}-cache-probe.json"


def long_output_receipt(label: str) -> str:
    return f"l/{label}-block-l.json"


def analysis_beside(receipt: str) -> str:
    return receipt.removesuffix(".json").removesuffix("-block-l") + "-analysis.json"


def is_measurement(name: str) -> bool:
    in_a_block = name.startswith(("q/", "t/", "l/", "launches/"))
    return in_a_block and name not in (THROUGHPUT_SUMMARY, LONG_OUTPUT_SUMMARY)


def table_csv(table: str) -> str:
    return f"{TABLES}/{table}.csv"
