"""What a running SGLang says of its settings."""

from collections.abc import Mapping

from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import optional_json
from enginecompare.runs.redaction import as_name

# The page has hundreds, with paths and the server's key among them.
_SETTINGS = """
    dtype quantization kv_cache_dtype device attention_backend tp_size dp_size context_length chunked_prefill_size
    max_running_requests page_size disable_radix_cache speculative_algorithm enable_deterministic_inference
""".split()  # noqa: SIM905


def server_info(endpoint: Endpoint) -> Json:
    """Empty if the server has no such page. Earlier versions have it under the second name."""
    pages = (optional_json(endpoint, route) for route in ("/server_info", "/get_server_info"))
    return next((page for page in pages if isinstance(page, dict)), {})


def describe(endpoint: Endpoint, switches: Mapping[str, bool]) -> Json:
    """`switches` are the flags that were declared on or off."""
    if "version" not in (info := server_info(endpoint)):
        raise MachineError(f"{endpoint.url} names no version at /server_info, so it is not SGLang, or wants a key.")
    found = {name.replace("_", "-"): info.get(name) for name in _SETTINGS}
    settings = {name: as_name(value) if isinstance(value, str) else value for name, value in found.items()}
    facts: Json = {"version": f"SGLang {as_name(info['version'])}", "settings": settings}
    facts["differences"] = [
        {"key": name, "declared": declared, "found": not declared}
        for name, declared in switches.items()
        if info.get(name.lstrip("-").replace("-", "_")) is (not declared)
    ]
    if isinstance(pool := info.get("max_total_num_tokens"), int):
        facts["pool_tokens"] = pool * (info.get("dp_size") or 1)
    return facts
