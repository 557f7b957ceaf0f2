"""The table of adapters. Each is imported on first use; other packages add theirs through an entry point."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.text import unknown_name
from enginecompare.engines.adapter import Engine

ENTRY_POINT_GROUP = "enginecompare.engines"

_BUILT_IN = {
    "command": "command:CommandEngine",
    "container": "containers:ContainerEngine",
    "cuteafd": "cuteafd.launcher:CuteAfdEngine",
    "llama-cpp-python": "llama_cpp.bindings:LlamaCppPythonEngine",
    "llama-server": "llama_cpp.server:LlamaServerEngine",
    "ollama": "ollama.server:OllamaEngine",
    "sglang": "sglang.server:SglangEngine",
    "transformers": "hf_transformers:TransformersEngine",
    "url": "external:UrlEngine",
    "vllm": "vllm.upstream:VllmEngine",
    "vllm-fork": "vllm.fork:VllmForkEngine",
}


def _adapters() -> dict[str, EntryPoint]:
    added = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    return added | {
        name: EntryPoint(name, f"{__package__}.{place}", ENTRY_POINT_GROUP) for name, place in _BUILT_IN.items()
    }


def adapter_names() -> list[str]:
    return sorted(_adapters())


@cache  # reading the entry points opens a file of every installed package
def engine_class(name: str) -> type[Engine]:
    table = _adapters()
    if name.lower() not in table and name not in table:
        raise InputError(unknown_name("engine", name, sorted(table)))
    entry = table.get(name) or table[name.lower()]
    try:
        adapter = entry.load()
    except (ImportError, AttributeError) as error:
        raise MachineError(f"The adapter {name} ({entry.value}) cannot be imported: {error}") from error
    if not (isinstance(adapter, type) and issubclass(adapter, Engine)):
        raise MachineError(f"The adapter {name} ({entry.value}) is not a subclass of enginecompare.Engine.")
    return adapter
