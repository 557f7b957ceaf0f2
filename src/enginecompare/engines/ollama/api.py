"""What an Ollama says of itself and of a model, through its native API."""

import re
from contextlib import suppress

from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import call, optional_json, optional_text
from enginecompare.runs.redaction import short_hash


def ollama_version(endpoint: Endpoint) -> str | None:
    """None for any other server, also for one that imitates Ollama's API."""
    page = optional_json(endpoint, "/api/version")
    is_ollama = isinstance(page, dict) and optional_text(endpoint, "/") == "Ollama is running"
    return str(page.get("version")) if is_ollama else None


def show(endpoint: Endpoint, model: str) -> Json:
    """Empty where the model is unknown, or a proxy keeps the route shut."""
    with suppress(MachineError):
        if isinstance(shown := call(endpoint, "/api/show", {"model": model}, 60), dict):
            return shown
    return {}


def parameters_in(shown: Json) -> dict[str, float]:
    """Those that are numbers."""
    lines = re.findall(r"^(\w+) +(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)$", str(shown.get("parameters")), re.MULTILINE)
    return {name: float(value) for name, value in lines}


def model_hash(shown: Json) -> str | None:
    """Of the weights, the template and the parameters. Ollama's own digest also depends on where its files lie."""
    if not shown:
        return None
    weights = re.findall(r"^FROM .*sha256-(\w+)$", str(shown.get("modelfile")), re.MULTILINE)
    parameters = sorted(str(shown.get("parameters")).splitlines())
    return short_hash(weights, shown.get("template"), shown.get("system"), parameters)


def load(endpoint: Endpoint, model: str, timeout_s: float) -> None:
    call(endpoint, "/api/generate", {"model": model, "stream": False}, timeout_s)


def loaded(endpoint: Endpoint, model: str) -> Json | None:
    """The model's entry among those in memory: empty if there are none, and None if that cannot be told.

    Models with the same weights share a runner, which is listed under the name that loaded it.
    """
    page = optional_json(endpoint, "/api/ps")
    if not (isinstance(page, dict) and isinstance(page.get("models"), list)):
        return None
    names = (model.lower(), f"{model.lower()}:latest")
    entries = (one for one in page["models"] if isinstance(one, dict) and str(one.get("name")).lower() in names)
    return next(entries, None if page["models"] else {})
