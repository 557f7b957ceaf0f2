"""Our reference-panel scores, held against the records of CuteAFD's own fidelity tool."""

from pathlib import Path

import numpy as np
from pydantic import Field

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout, read_json
from enginecompare.base.stored import Number
from enginecompare.runs.artifacts import Artifact
from enginecompare.stats.bootstrap import quantile
from enginecompare.stats.groups import Columns, minus

_RECORD_TOLERANCE = 1e-10
_MEAN_TOLERANCE = 1e-12
_REFERENCE_SIDE = {"reference_argmax": "ref_argmax", "ref_nll": "ref_nll", "confident": "confident"}
_ENGINE_SIDE = {"argmax": "argmax", "agree": "top1", "top3_contained": "top3", "agree_text": "agree_text"}


class Validation(Artifact):
    """Our scores of an arm, held against those of the engine's own fidelity tool."""

    format_name = "pb-validation"

    arm: str
    mode: str
    records: int
    passes: bool = Field(alias="pass")
    failures: list[str]
    differences: dict[str, dict[str, Number]] = {}
    unequal_records: dict[str, int] = {}


def read_cli_score(path: Path) -> Json:
    """`records`, and the tool's own `kl` and `top1` if stated, from a run, a standard-tier run or a bare list."""
    content = read_json(path)
    with expecting_layout(path, "a result of cuteafd bench fidelity"):
        if isinstance(content, list):
            return {"records": content}
        if "score" in content:
            return dict(content["score"])
        return {"records": [record for part in ("decode", "prefill") for record in content[part]["score"]["records"]]}


def validate_against_cli(arm: str, table: Columns, score: Json, *, same_dump: bool) -> Validation:
    """`table` also holds each row's `window_id`, `block` and `bucket`.

    With `same_dump` the engine's side must agree too; of another capture its differences are only reported.
    """
    mode = "same-dump" if same_dump else "separate-capture"
    keys = list(zip(table["window_id"].tolist(), (table["row"] + 1).tolist(), strict=True))
    with expecting_layout(f"The records of {arm}", "a list of fidelity records"):
        by_key = {(record["window"], record["position"]): record for record in score["records"]}
        if len(by_key) != len(score["records"]):
            raise InputError(f"The records of {arm} hold a position twice.")
        if strays := sorted(by_key.keys() ^ set(keys)):
            failure = f"{len(strays)} positions are on one side only, first {strays[0]}"
            return Validation(arm=arm, mode=mode, records=len(by_key), passes=False, failures=[failure])
        names = ("role", "block", "bucket", "kl", "nll", *_REFERENCE_SIDE, *_ENGINE_SIDE)
        theirs = {name: np.array([by_key[key][name] for key in keys]) for name in names}
        gaps = {name: minus(table[name], theirs[name].astype(np.float64)) for name in ("kl", "nll")}

    ours = {name: table[column] for name, column in (_REFERENCE_SIDE | _ENGINE_SIDE).items()}
    ours |= {label: table[label] for label in ("block", "bucket")}
    ours["role"] = np.where(table["generated"], "gen", "ctx")
    unequal = {name: values != theirs[name] for name, values in ours.items()}
    must_hold = {name: rows for name, rows in unequal.items() if same_dump or name not in _ENGINE_SIDE}
    means: dict[str, float] = {}
    if same_dump:
        must_hold |= {name: ~(np.abs(gap) <= _RECORD_TOLERANCE) for name, gap in gaps.items()}
        means = {f"mean {name}": gap.mean() for name, gap in gaps.items()}
        if table["generated"].any():
            means |= {f"mean {name} of generated rows": gap[table["generated"]].mean() for name, gap in gaps.items()}
        means |= {f"score.{name}": table[name].mean() - score[name] for name in ("kl", "top1") if name in score}
    failures = [
        f"{name} differs in {rows.sum()} records, first {keys[rows.argmax()]}"
        for name, rows in must_hold.items()
        if rows.any()
    ]
    failures += [f"{name} differs by {gap:.3g}" for name, gap in means.items() if not abs(gap) <= _MEAN_TOLERANCE]
    differences = {
        name: {
            "max_abs": float(np.abs(gap).max()),
            "mean_abs": float(np.abs(gap).mean()),
            "p99_abs": quantile(np.sort(np.abs(gap)), 0.99),
            "mean": float(gap.mean()),
        }
        for name, gap in gaps.items()
    }
    counts = {name: int(rows.sum()) for name, rows in unequal.items()}
    return Validation(
        arm=arm,
        mode=mode,
        records=len(by_key),
        passes=not failures,
        failures=failures,
        differences=differences,
        unequal_records=counts,
    )
