"""Hugging Face transformers: rows in process, and `transformers serve`."""

import gc
import inspect
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from enginecompare.base.errors import InputError, MachineError, missing_extra
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import (
    LOOPBACK,
    ArmSetup,
    Dialect,
    Endpoint,
    HostNeed,
    Scorer,
    Server,
    forward_steps,
)
from enginecompare.engines.options import as_flags, checked_options
from enginecompare.engines.placement import Placement
from enginecompare.engines.processes import InProcessEngine, ProcessServer, extra_need
from enginecompare.protocol.fields import Count, Record


class Options(Record):
    # Left to itself, transformers would take the checkpoint's own type.
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    device: str = "auto"
    attn_implementation: str | None = None
    chunk_tokens: Count = 2048
    continuous_batching: bool = False


# Of the error that losing the cache altogether would make: what rounding stays well below.
_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
_TRIAL_TOKENS = 12
_CACHE_NAMES = ("cache", "cache_params", "state", "past_key_values")


def _versions() -> Json:
    if find_spec("transformers") is None or find_spec("torch") is None:
        raise missing_extra("The engine transformers", "transformers and torch")
    return {"version": f"transformers {version('transformers')}", "build": f"torch {version('torch')}"}


class TransformersEngine(InProcessEngine):
    dialect = Dialect(needs_do_sample=True)
    model_format = "safetensors"

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        self._capture_options = checked_options(Options, setup, capture=True)

    def bytes_per_logit(self) -> int:
        return 4 if self._capture_options.dtype == "float32" else 2

    def build_stamp(self) -> object:
        return _versions()

    def host_needs(self) -> list[HostNeed]:
        return [extra_need("transformers", "torch")]

    def server(self, capture: bool) -> Server:
        settings = checked_options(Options, self.setup, capture=False).model_dump(
            exclude={"chunk_tokens"}, exclude_none=True
        )
        flags = {name.replace("_", "-"): value for name, value in settings.items()}
        model = str(self.setup.model)
        return ProcessServer(
            setup=self.setup,
            command=[
                *(sys.executable, "-m", "transformers.cli.transformers", "serve", model),
                *as_flags({"host": LOOPBACK, "port": self.setup.machine.port} | flags),
            ],
            env={"HF_HUB_OFFLINE": "1"},
            unrecorded_env={"USE_HUB_KERNELS": "NO"},
            ready_route="/health",
            model=model,
            before_start=_versions,
            describe=lambda _: _versions() | {"settings": settings},
        )

    @contextmanager
    def scorer(self, endpoint: Endpoint | None) -> Iterator[Scorer]:
        versions, options = _versions(), self._capture_options
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        # CUDA's devices are filled one after another, and then the CPU.
        best = "auto" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                self.setup.model,
                dtype=getattr(torch, options.dtype),
                device_map=best if options.device == "auto" else options.device,
                attn_implementation=options.attn_implementation,
                local_files_only=True,
                use_kernels=False,  # they would come from the Hub, with no pin
            ).eval()
        except (OSError, ValueError, RuntimeError) as error:
            raise MachineError(f"transformers cannot load {self.setup.model}: {error}") from error
        shape = self.setup.arm.shape
        goes_on = _goes_on_from_its_cache(model, shape, _TOLERANCES[options.dtype])
        if shape == "decode" and not goes_on:
            raise MachineError(
                f"Token by token, transformers gives other rows for {model.config.model_type} than in one pass, or"
                ' none. Use shape = "prefill".'
            )
        chunk_tokens = options.chunk_tokens if goes_on else None
        settings = {
            "dtype": options.dtype,
            "device": model.device.type,
            "attn_implementation": options.attn_implementation or model.get_correct_attn_implementation(None),
            "chunk_tokens": chunk_tokens,
            "threads": torch.get_num_threads(),
        }
        scorer = _TransformersScorer(
            model, shape, chunk_tokens, versions | {"settings": settings, "placement": _placement(model).as_json()}
        )
        try:
            yield scorer
        finally:
            del model, scorer.model  # the next arm needs the memory
            gc.collect()  # the hooks of a model on several devices form cycles
            (torch.mps if best == "mps" else torch.cuda).empty_cache()


def _placement(model: Any) -> Placement:
    import torch

    sizes: Counter[Any] = Counter()
    for tensor in model.parameters():
        sizes[tensor.device] += tensor.nbytes
    # What is offloaded to the CPU or the disk stands on the device "meta".
    gpus = [device for device in sizes if device.type not in ("cpu", "meta")]
    names = [torch.cuda.get_device_name(device) if device.type == "cuda" else device.type for device in gpus]
    return Placement(devices=names, spilled_bytes=sum(sizes[one] for one in sizes if one not in gpus) if gpus else 0)


@dataclass
class _TransformersScorer(Scorer):
    model: Any
    shape: str
    chunk_tokens: int | None
    """None takes a window in one pass."""
    description: Json

    def facts(self) -> Json:
        return self.description

    def rows(self, window: Window) -> Iterator[Array]:
        import torch

        limit = getattr(self.model.config, "max_position_embeddings", None)
        if limit and len(window.tokens) > limit:
            raise InputError(f"Window {window.id} has {len(window.tokens)} tokens, but the model takes {limit}.")
        window.require_vocabulary(self.model.get_input_embeddings().num_embeddings)
        steps = list(forward_steps(window, self.shape, self.chunk_tokens or len(window.tokens)))
        for logits in _logits(self.model, steps):
            yield (logits.view(torch.uint16) if logits.dtype == torch.bfloat16 else logits).numpy()


def _logits(model: Any, steps: Sequence[tuple[Array, Array]]) -> Iterator[Any]:
    """The scored rows of each step that has any."""
    import torch

    # transformers is renaming this argument, model by model.
    name = next(
        (name for name in _CACHE_NAMES if name in inspect.signature(model.forward).parameters), _CACHE_NAMES[-1]
    )
    cache = None
    for number, (tokens, scored) in enumerate(steps, 1):
        kept = len(tokens) - int(scored[0]) if len(scored) else 1
        with torch.inference_mode():
            ids = torch.tensor(tokens[None], device=model.device)
            output = model(input_ids=ids, use_cache=len(steps) > 1, logits_to_keep=kept, **{name: cache})
        cache = output[name] if number < len(steps) else None
        if len(scored):
            yield output.logits[0, torch.tensor(scored - len(tokens))].cpu()


def _goes_on_from_its_cache(model: Any, shape: str, tolerance: float) -> bool:
    """Some recurrent models start afresh in silence when a second chunk has several tokens, and some fail."""
    import torch

    def rows(tokens: Array, shape: str, chunk_tokens: int) -> Any:
        window = Window("trial", tokens, np.arange(len(tokens) - half, len(tokens) - 1))
        return torch.cat(list(_logits(model, list(forward_steps(window, shape, chunk_tokens))))).float().log_softmax(-1)

    half, vocab = _TRIAL_TOKENS // 2, model.get_input_embeddings().num_embeddings
    tokens = np.random.default_rng(0).integers(vocab // 2, size=_TRIAL_TOKENS)
    whole, forgetful = (rows(given, "prefill", _TRIAL_TOKENS) for given in (tokens, tokens[half:]))
    try:
        in_steps = rows(tokens, shape, half)
    except Exception:  # each model fails in its own way
        return False
    return not (in_steps - whole).abs().mean() > tolerance * (forgetful - whole).abs().mean() + 1e-6
