"""llama.cpp's own server."""

from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import LOOPBACK, Endpoint, Engine, HostNeed, Server
from enginecompare.engines.http import call
from enginecompare.engines.llama_cpp.bindings import LLAMA_CPP_DIALECT
from enginecompare.engines.llama_cpp.switches import switch
from enginecompare.engines.options import as_flags, usable_cores
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.runs.door import as_name

_PROGRAM = ("llama-server",)
_ADVICE = "conda-forge has it in the package llama.cpp."


class LlamaServerEngine(Engine):
    """Its settings are llama-server's long flags. It returns no log-probs for a prompt, so it has no Block Q."""

    dialect = LLAMA_CPP_DIALECT
    model_format, conda_package = "gguf", "llama.cpp"

    def host_needs(self) -> list[HostNeed]:
        return [program_need(self.setup, (self.setup.arm.command or _PROGRAM)[0], _ADVICE)]

    def server(self, capture: bool) -> Server:
        setup = self.setup
        slots = int(setup.arm.settings.get("parallel", setup.streams))
        # The context is divided among the slots.
        defaults = {"parallel": slots, "ctx-size": slots * setup.context_tokens, "threads": usable_cores()}
        fixed: Json = {"model": str(setup.model), "alias": setup.name, "host": LOOPBACK, "port": setup.machine.port}
        flags = as_flags({**defaults, **setup.arm.settings, **fixed, "metrics": True, "no-webui": True}, switch)
        return ProcessServer(
            setup=setup,
            command=[*(setup.arm.command or _PROGRAM), *flags],
            cleared_prefixes=("LLAMA_ARG_", "LLAMA_API_KEY"),
            ready_route="/health",
            advice=_ADVICE,
            describe=_describe,
        )


def _describe(endpoint: Endpoint) -> Json:
    properties = call(endpoint, "/props")
    settings = {
        "parallel": properties.get("total_slots"),
        "n_ctx": properties.get("default_generation_settings", {}).get("n_ctx"),
    }
    settings = {name: value if isinstance(value, int) else None for name, value in settings.items()}
    return {"version": f"llama-server {as_name(properties.get('build_info'))}", "settings": settings}
