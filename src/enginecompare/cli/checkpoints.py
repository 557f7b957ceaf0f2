from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.errors import CheckFailed
from enginecompare.base.files import format_bytes
from enginecompare.base.jsonio import write_json
from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit

_SHOWN = 20


def command(
    first: Annotated[Path, typer.Argument(metavar="FIRST", help="A folder of .safetensors shards, or one such file.")],
    second: Annotated[Path, typer.Argument(metavar="SECOND", help="The checkpoint to hold against it.")],
    out: Annotated[Path | None, options.path_option("--out", "FILE", "Also write the report, as JSON.")] = None,
    jobs: Annotated[int | None, options.count_option("--jobs", "Tensors compared at once.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check that two checkpoints hold the same weights."""
    from enginecompare.workflow.checkpoints import compare_checkpoints

    report = compare_checkpoints(first.expanduser(), second.expanduser(), options.default_jobs(jobs))
    if out:
        write_json(out, report)
    lines = [f"{counted(number, 'tensor')}: {result}" for result, number in report.tensors.items()]
    lines.append(f"{format_bytes(report.identical_bytes)} is identical.")
    if fp8 := report.fp8:
        lines.append(
            f"FP8 lies {fp8.relative_error:.2%} from the wide weights. Quantising those again gives"
            f" {fp8.equal_codes_share:.5%} of the codes and {fp8.equal_scales_share:.1%} of the scales, the"
            f" others within {fp8.scale_ulps_max} ulps."
        )
    emit(
        as_json,
        report,
        [*lines, *(f"  {name}: {result}" for name, result in list(report.mismatches.items())[:_SHOWN])],
    )
    if report.mismatches:
        raise CheckFailed(f"The checkpoints differ in {counted(len(report.mismatches), 'tensor')}.")
