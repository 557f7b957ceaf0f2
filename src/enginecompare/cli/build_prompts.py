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
    from enginecompare.runs.opening import open_run
    from enginecompare.steps.build_prompts import build_prompts

    with open_run(options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir)) as opened:
        built = build_prompts(opened)
        emit(as_json, built, [f"Prompt set {built['sha256']}"])
        name_next(opened)
