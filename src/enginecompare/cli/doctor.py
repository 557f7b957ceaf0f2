from enginecompare.base.errors import CheckFailed
from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next


def command(
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
    port: options.Port = None,
    api_key_file: options.ApiKeyFile = None,
) -> None:
    """Check this host against a protocol."""
    from enginecompare.workflow.doctor import examine_host
    from enginecompare.workflow.opening import planned_run

    planned = planned_run(
        options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    )
    needs = examine_host(planned)
    checks = [{"needs": need.what, "ok": need.met, "remedy": None if need.met else need.remedy} for need in needs]
    lines = [f"ok      {need.what}" if need.met else f"FAILED  {need.what}\n        {need.remedy}" for need in needs]
    failed = sum(not need.met for need in needs)
    emit(as_json, {"ok": not failed, "checks": checks}, lines)
    if failed:
        raise CheckFailed(f"{counted(failed, 'check')} of {len(needs)} failed.")
    name_next(planned)
