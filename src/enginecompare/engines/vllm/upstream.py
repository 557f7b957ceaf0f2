"""Stock vLLM, as a container or a local process."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from enginecompare.base.jsonio import Json, read_object
from enginecompare.engines.adapter import Endpoint, HostNeed, Server
from enginecompare.engines.containers import ContainerServer, docker_needs, places_of
from enginecompare.engines.http import call
from enginecompare.engines.options import as_flags, bare_or_absent, bare_or_negated, filled
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.engines.prompt_logprobs import server_version
from enginecompare.engines.vllm.capture import PLUGIN_NAME, VllmCapturingEngine

_SERVE = ("vllm", "serve")
_DEFAULT_MAX_LOGPROBS = 20


# These are off unless they are given, and have no negative form.
_PLAIN_SWITCHES = (
    "--headless",
    "--disable-log-stats",
    "--disable-log-requests",
    "--aggregate-engine-logging",
    "--grpc",
)


def _switch(flag: str, on: bool) -> list[str]:
    return bare_or_absent(flag, on) if flag.replace("_", "-") in _PLAIN_SWITCHES else bare_or_negated(flag, on)


class VllmEngine(VllmCapturingEngine):
    """Its settings are the long flags of `vllm serve`. In them, `{drafter}` stands for the draft model's folder."""

    def host_needs(self) -> list[HostNeed]:
        arm = self.setup.arm
        return docker_needs(arm.gpus != "none") if arm.image else [program_need(self.setup, (arm.command or _SERVE)[0])]

    def cannot_capture(self, top_k: int | None) -> str | None:
        limit = int(self.setup.settings(True).get("max-logprobs", _DEFAULT_MAX_LOGPROBS))
        if top_k and 0 <= limit < top_k:
            return f"vLLM returns at most {limit} log-probs a row unless the setting max-logprobs is raised"
        return super().cannot_capture(top_k)

    def server(self, capture: bool) -> Server:
        in_container, with_plugin = bool(self.setup.arm.image), capture and self.setup.gives_full_rows
        env = {"VLLM_NO_USAGE_STATS": "1"} | self.setup.arm.env
        if with_plugin:
            env = self._with_plugin(env, in_container)
        # As the arm's own variables: laid over ours, those would drop the plugin from PYTHONPATH.
        setup = replace(self.setup, arm=self.setup.arm.model_copy(update={"env": env}))
        prepare = self.folders.prepare if with_plugin else None
        describe = partial(self._describe, with_plugin)
        if in_container:
            return ContainerServer(
                setup=setup,
                arguments=self._arguments((), capture),
                mounts=self.folders.mounts() if with_plugin else [],
                ready_route="/health",
                before_start=prepare,
                describe=describe,
            )
        return ProcessServer(
            setup=setup,
            command=self._arguments(_SERVE, capture),
            cleared_prefixes=("VLLM_",),
            ready_route="/health",
            advice="Install vLLM in an environment of its own.",
            before_start=prepare,
            describe=describe,
        )

    def _with_plugin(self, env: dict[str, str], in_container: bool) -> dict[str, str]:
        added = self.folders.environment(in_container)
        if search_path := env.get("PYTHONPATH", None if in_container else os.environ.get("PYTHONPATH")):
            added["PYTHONPATH"] += os.pathsep + search_path
        if "VLLM_PLUGINS" in env:  # an allow-list; without it, every plugin loads
            added["VLLM_PLUGINS"] = ",".join(filter(None, [env["VLLM_PLUGINS"], PLUGIN_NAME]))
        return env | added

    def _arguments(self, program: tuple[str, ...], capture: bool) -> list[str]:
        setup, places = self.setup, places_of(self.setup)
        model = places.get("model") or setup.model
        start = list(setup.arm.command or program)
        if not any("{model}" in argument for argument in start):
            start.append(str(model))
        # Without the details, a reply does not say whether its prompt came from the cache.
        defaults: Json = {
            "served-model-name": setup.arm.served_model or setup.name,
            "enable-prompt-tokens-details": True,
        }
        given = [*start, *(f"--{name}" for name in setup.settings(capture))]
        if setup.fits_context and not any(word.replace("_", "-").startswith("--max-model-len") for word in given):
            defaults["max-model-len"] = self._context()
        flags = as_flags({**defaults, **setup.settings(capture), "host": "{host}", "port": "{port}"}, _switch)
        return filled([*start, *flags], places)

    def _context(self) -> int:
        """Left to itself, vLLM takes the model's longest, and does not start unless a cache of that size fits."""
        path = self.setup.paths.get("model", Path()) / "config.json"
        config = read_object(path) if path.is_file() else {}
        longest = config.get("text_config", config).get("max_position_embeddings") or self.setup.context_tokens
        return int(min(self.setup.context_tokens, longest))

    def _describe(self, with_plugin: bool, endpoint: Endpoint) -> Json:
        context = call(endpoint, "/v1/models")["data"][0].get("max_model_len")
        facts = {
            "version": f"vLLM {server_version(endpoint)}",
            "settings": {"max-model-len": context if isinstance(context, int) else None},
        }
        return facts | ({"capture_hooks": self.folders.hook_facts()} if with_plugin else {})
