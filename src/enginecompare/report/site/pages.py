"""The pages of the site."""

from enginecompare.audit.records import Records
from enginecompare.base.jsonio import Json
from enginecompare.report.summary import Summary


def site_files(summary: Summary, records: Records, run_record: Json) -> dict[str, bytes]:
    return {}
