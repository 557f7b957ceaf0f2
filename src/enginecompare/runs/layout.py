"""The names in a run that belong to no block. A record's own place stands beside its type."""

from collections.abc import Iterable
from pathlib import Path

RUN = "RUN.json"
PROTOCOL = "protocol"
ANSWER = "answer.json"
FINDINGS = "findings.json"
TABLES = "tables"
TABLE_FIGURES = "tables/tables.json"
SUMMARY = "SUMMARY.md"
CARD = "CARD.md"
CARD_PLOT = "CARD.svg"
PAGES = (SUMMARY, CARD, CARD_PLOT)
"""What is rendered, beside the site."""
SITE = "site"
LAUNCHES = "launches"
PROMPTS = "prompts"
SOURCES = "sources"
FOLDERS = (PROTOCOL, SOURCES, PROMPTS, LAUNCHES, TABLES, SITE)


def summary_names(blocks: Iterable[str]) -> list[str]:
    """What `ec summarize` may write beside the tables and the site."""
    return [ANSWER, FINDINGS, *PAGES, *map(block_summary, blocks)]


def summary_files(folder: Path, blocks: Iterable[str]) -> list[str]:
    """What `ec summarize` has written in a run."""
    paths = [folder / name for name in summary_names(blocks)]
    paths += [path for name in (TABLES, SITE) for path in (folder / name).rglob("*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def table_csv(table: str) -> str:
    return f"{TABLES}/{table}.csv"


def block_summary(block: str) -> str:
    return f"{block}/summary.json"
