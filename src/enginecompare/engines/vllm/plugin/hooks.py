"""The methods of vLLM that compute prompt log-probs, and the entry point that wraps them."""

import hashlib
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from .batches import Arguments, RunnerStep, Tap, v1_step, v1_tapped, v2_step, v2_tapped
from .exchange import OUT_VARIABLE, REGISTRY_VARIABLE
from .imports import when_imported
from .recorder import Recorder


@dataclass(frozen=True)
class Runner:
    """What the hooked method is called in one generation of model runner, and how its arguments are read."""

    method: str
    parameters: tuple[str, ...]
    read_step: Callable[[Arguments], RunnerStep]
    tapped: Callable[[Arguments, Tap], AbstractContextManager[None]]


V1 = Runner("_get_prompt_logprobs_dict", ("self", "hidden_states", "num_scheduled_tokens"), v1_step, v1_tapped)
V2 = Runner(
    "compute_prompt_logprobs",
    ("self", "logits_fn", "hidden_states", "input_batch", "all_token_ids", "num_computed_tokens", "prompt_lens"),
    v2_step,
    v2_tapped,
)
HOOKS = (
    ("vllm.v1.worker.gpu_model_runner", "GPUModelRunner", V1),
    ("vllm.v1.worker.gpu.sample.prompt_logprob", "PromptLogprobsWorker", V2),
    ("vllm.v1.worker.cpu.logprob", "CPUPromptLogprobsWorker", V2),
)


@cache  # vLLM may load its plugins more than once in a process
def register() -> None:
    registry, out = os.environ.get(REGISTRY_VARIABLE), os.environ.get(OUT_VARIABLE)
    if registry and out:
        recorder = Recorder(Path(registry), Path(out))
        recorder.announce("loaded", f"in process {os.getpid()}")
        for module_name, class_name, runner in HOOKS:
            when_imported(module_name, partial(_patch, recorder, class_name, runner))


def _patch(recorder: Recorder, class_name: str, runner: Runner, module: ModuleType) -> None:
    name = f"{module.__name__}.{class_name}.{runner.method}"
    with recorder.guarded():
        owner = getattr(module, class_name, None)
        original = getattr(owner, runner.method, None)
        if original is None:
            recorder.announce("refused", f"{name}, which does not exist")
        elif (parameters := tuple(inspect.signature(original).parameters)) != runner.parameters:
            # The method is no public interface: with other parameters, its arithmetic may be another too.
            recorder.announce(
                "refused", f"{name}, which takes ({', '.join(parameters)}), not ({', '.join(runner.parameters)})"
            )
        else:
            setattr(owner, runner.method, _wrapped(recorder, name, runner, original))
            source = Path(getattr(module, "__file__", None) or "")
            sha256 = hashlib.sha256(source.read_bytes()).hexdigest() if source.is_file() else None
            recorder.announce("patched", name, source_sha256=sha256)


def _wrapped(recorder: Recorder, name: str, runner: Runner, original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @wraps(original)
    def hooked(*arguments: Any, **keywords: Any) -> Any:
        recording = None
        with ExitStack() as stack:
            with recorder.guarded():
                bound = signature.bind(*arguments, **keywords)
                step = runner.read_step(bound.arguments)
                if step.chunks and _is_first_rank() and (recording := recorder.begin(step)):
                    stack.enter_context(runner.tapped(bound.arguments, recording.tap))
                    arguments, keywords = bound.args, bound.kwargs
            result = original(*arguments, **keywords)
        if recording:
            recording.end(name)
        return result

    return hooked


def _is_first_rank() -> bool:
    """Every rank of tensor parallel takes the step, and the first has the logits of the whole vocabulary."""
    from vllm.distributed import get_tensor_model_parallel_rank

    return bool(get_tensor_model_parallel_rank() == 0)
