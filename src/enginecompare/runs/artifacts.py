"""JSON files that say where they came from."""

from collections.abc import Iterable, Mapping, Sequence

from enginecompare.base.jsonio import Json, schema_label
from enginecompare.base.version import ANALYSIS_VERSION, __version__

Inputs = Mapping[str, str]
"""The hash of each input: by its path in the run, or by a path that starts with a placeholder."""


def provenance(protocol_sha256: str | None, inputs: Inputs, deviations: Sequence[Json] = ()) -> Json:
    return {
        "ec_version": __version__,
        "analysis_version": ANALYSIS_VERSION,
        "protocol_sha256": protocol_sha256,
        "inputs": [{"path": path, "sha256": value} for path, value in inputs.items()],
        "deviations": list(deviations),
    }


def artifact(schema: str, body: Json, origin: Json) -> Json:
    return {"schema": schema_label(schema), **body, "provenance": origin}


def deviation(key: str, frozen: object, used: object) -> Json:
    return {"key": key, "frozen": frozen, "used": used}


def inputs_of(document: Json) -> dict[str, str]:
    return {entry["path"]: entry["sha256"] for entry in document["provenance"]["inputs"]}


def same_but_for_versions(old: Json, new: Json) -> bool:
    """Whether two artifacts differ only in the ec and the amendment under which they were written."""

    def substance(document: Json) -> Iterable[object]:
        origin = document["provenance"]
        return {**document, "provenance": None}, origin["inputs"], origin["deviations"]

    return substance(old) == substance(new)
