from enginecompare.base.hashing import fingerprint
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next


def command(
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Build the token windows and prompts, the same to the byte every time."""
    from enginecompare.workflow.build_prompts import build_prompts
    from enginecompare.workflow.opening import open_run

    with open_run(options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir)) as opened:
        manifest = build_prompts(opened)
        sha256 = fingerprint(manifest.files)
        emit(
            as_json,
            {"counts": manifest.counts, "sha256": sha256, "warnings": manifest.warnings},
            [f"Prompt set {sha256}"],
        )
        name_next(opened)
