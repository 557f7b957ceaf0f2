"""The names in a run that belong to no block. A record's own place stands beside its type."""

RUN = "RUN.json"
PROTOCOL = "protocol"
FINDINGS = "findings.json"
TABLES = "tables"
TABLE_FIGURES = "tables/tables.json"
SUMMARY = "SUMMARY.md"
SITE = "site"
LAUNCHES = "launches"
PROMPTS = "prompts"
SOURCES = "sources"
FOLDERS = (PROTOCOL, SOURCES, PROMPTS, LAUNCHES, TABLES, SITE)


def table_csv(table: str) -> str:
    return f"{TABLES}/{table}.csv"


def block_summary(block: str) -> str:
    return f"{block}/summary.json"
