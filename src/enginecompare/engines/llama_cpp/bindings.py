"""llama.cpp through llama-cpp-python: rows in process, and the package's own server."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from enginecompare.base.errors import InputError, MachineError, missing_extra
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import (
    LLAMA_CPP_NEUTRAL,
    LOOPBACK,
    ArmSetup,
    Dialect,
    Endpoint,
    HostNeed,
    Scorer,
    Server,
    forward_steps,
)
from enginecompare.engines.llama_cpp.cpu_features import feature_facts, offered_features
from enginecompare.engines.options import as_flags, checked_options, usable_cores
from enginecompare.engines.processes import InProcessEngine, ProcessServer, extra_need
from enginecompare.protocol.fields import Count, Record

LLAMA_CPP_DIALECT = Dialect(neutral_sampling=LLAMA_CPP_NEUTRAL)

_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8}


class Options(Record):
    n_ctx: Count | None = None
    n_batch: Count = 512
    n_ubatch: Count = 512
    n_threads: Count = Field(default_factory=usable_cores)
    n_gpu_layers: int = -1
    flash_attn: bool = False
    kv_type: Literal["f32", "f16", "q8_0", "q4_0"] = "f16"


def _build() -> Json:
    if find_spec("llama_cpp") is None:
        raise missing_extra("The engine llama-cpp-python", "llama-cpp-python")
    import llama_cpp

    features = llama_cpp.llama_print_system_info().decode().strip(" |")
    facts = {"version": f"llama-cpp-python {version('llama-cpp-python')}", "build": features}
    return facts | feature_facts(features, offered_features())


class LlamaCppPythonEngine(InProcessEngine):
    dialect = LLAMA_CPP_DIALECT
    model_format = "gguf"

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        self._parameters(capture=True)

    def _parameters(self, capture: bool) -> Json:
        """As both `Llama` and the server name them."""
        options = checked_options(Options, self.setup, capture)
        return options.model_dump(exclude={"kv_type"}) | {
            "n_ctx": options.n_ctx or self.setup.context_tokens,
            "n_threads_batch": options.n_threads,
            "type_k": _GGML_TYPES[options.kv_type],
            "type_v": _GGML_TYPES[options.kv_type],
        }

    def build_stamp(self) -> object:
        package = find_spec("llama_cpp")
        libraries = Path(package.origin).parent.glob("lib/*") if package and package.origin else ()
        return sorted(sha256_file(path) for path in libraries if path.is_file() and not path.is_symlink()) or None

    def host_needs(self) -> list[HostNeed]:
        return [extra_need("llama_cpp")]

    def server(self, capture: bool) -> Server:
        parameters = self._parameters(capture=False)
        # By default a second request aborts the first, and every logit of a prompt is kept.
        fixed = {
            "model": self.setup.model,
            "model_alias": self.setup.name,
            "logits_all": False,
            "interrupt_requests": False,
        }
        flags = fixed | {"host": LOOPBACK, "port": self.setup.machine.port} | parameters
        return ProcessServer(
            setup=self.setup,
            command=[sys.executable, "-m", "llama_cpp.server", *as_flags({k: str(v) for k, v in flags.items()})],
            cleared_prefixes=("CONFIG_FILE", "HOST", "PORT", "API_KEY"),
            before_start=_build,
            describe=lambda _: _build() | {"settings": parameters},
        )

    @contextmanager
    def scorer(self, endpoint: Endpoint | None) -> Iterator[Scorer]:
        build, parameters = _build(), self._parameters(capture=True)
        from llama_cpp import Llama

        try:
            model = Llama(str(self.setup.model), verbose=False, **parameters)
        except ValueError as error:
            raise MachineError(f"llama.cpp cannot load {self.setup.model}: {error}") from error
        with closing(model):
            yield _LlamaScorer(model, self.setup.arm.shape, build | {"settings": parameters})


@dataclass
class _LlamaScorer(Scorer):
    model: Any
    shape: str
    description: Json

    def facts(self) -> Json:
        return self.description

    def rows(self, window: Window) -> Iterator[Array]:
        import llama_cpp

        context, vocab = self.model.ctx, self.model.n_vocab()
        if len(window.tokens) > self.model.n_ctx():
            raise InputError(f"Window {window.id} has {len(window.tokens)} tokens, but n_ctx is {self.model.n_ctx()}.")
        window.require_vocabulary(vocab)
        # The C interface gives just the scored rows, where Llama.eval would keep a row for every token.
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        batch = llama_cpp.llama_batch_init(self.model.n_batch, 0, 1)
        position = 0
        try:
            for tokens, scored in forward_steps(window, self.shape, self.model.n_batch):
                batch.n_tokens = len(tokens)
                wanted = set(scored.tolist())
                for offset, token in enumerate(tokens.tolist()):
                    batch.token[offset], batch.pos[offset], batch.logits[offset] = (
                        token,
                        position + offset,
                        offset in wanted,
                    )
                    batch.n_seq_id[offset], batch.seq_id[offset][0] = 1, 0
                if status := llama_cpp.llama_decode(context, batch):
                    raise MachineError(f"llama_decode failed with status {status} in window {window.id}.")
                position += len(tokens)
                if wanted:
                    yield np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape=(len(wanted), vocab))
        finally:
            llama_cpp.llama_batch_free(batch)
