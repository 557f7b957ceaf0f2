"""The names in a run that belong to no block. A record's own place stands beside its type."""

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
SEARCHES = "search"
FOLDERS = (PROTOCOL, SOURCES, PROMPTS, LAUNCHES, TABLES, SITE)


def is_summary(name: str) -> bool:
    """Whether a file is one that `ec summarize` writes. All others are evidence, or say what the folder holds."""
    folder = name.partition("/")[0]
    is_of_a_block = folder not in FOLDERS and name == block_summary(folder)
    return is_of_a_block or folder in (ANSWER, FINDINGS, *PAGES, TABLES, SITE)


def summary_files(folder: Path) -> list[str]:
    return list(
        filter(is_summary, (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()))
    )


def table_csv(table: str) -> str:
    return f"{TABLES}/{table}.csv"


def block_summary(block: str) -> str:
    return f"{block}/summary.json"
