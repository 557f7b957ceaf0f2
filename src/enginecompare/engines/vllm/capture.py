"""Capture from any vLLM: full rows through our plugin, top-k rows over HTTP."""

import hashlib
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from enginecompare.base.console import warn
from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json, read_object, write_json
from enginecompare.base.tensors import STORAGE, widen
from enginecompare.base.version import __version__
from enginecompare.base.windows import Array, Window, last_rows
from enginecompare.engines.adapter import ArmSetup, CaptureJob, Endpoint, Engine, Scorer
from enginecompare.engines.http import metric_totals, optional_text
from enginecompare.engines.prompt_logprobs import PromptLogprobsScorer, complete_prompt, logprobs_at
from enginecompare.engines.vllm import plugin
from enginecompare.engines.vllm.plugin import exchange

CHOSEN_TOLERANCE = 1e-3
"""Nats between our log-prob of the next token and vLLM's, which comes from the same logits in float32."""
_BLOCK_BYTES = 32 * 2**20
_OWN_SAMPLES = 8


class PluginDump:
    def __init__(self, window: Window, path: Path, receipt: Json, own_logprobs: Array) -> None:
        """`own_logprobs` are those of each scored row's next token, from the server's reply."""
        self.window, self.path, self.receipt, self.own_logprobs = window, path, receipt, own_logprobs
        self.largest_difference = 0.0

    def checked_blocks(self) -> Iterator[Array]:
        """The logits. They count only if this runs to its end, where the file's hash is known."""
        receipt, count = self.receipt, len(self.window.rows)
        wanted = {
            "n_tokens": len(self.window.tokens),
            "tokens_sha256": self.window.sha256,
            "rows_written": count,
            "complete": True,
        }
        for key, value in wanted.items():
            if receipt[key] != value:
                raise self._error(f"the plugin's receipt has {key} = {receipt[key]}, not {value}")
        storage, width = STORAGE[receipt["logits_dtype"]], receipt["width"]
        row_bytes, size = width * storage.itemsize, self.path.stat().st_size
        if size != count * row_bytes:
            raise self._error(f"the plugin's file has {size:,} bytes, not {count * row_bytes:,}")
        self.window.require_vocabulary(width)
        digest, rows_per_block = hashlib.sha256(), max(1, _BLOCK_BYTES // row_bytes)
        with self.path.open("rb") as file:
            for first in range(0, count, rows_per_block):
                data = file.read(rows_per_block * row_bytes)
                digest.update(data)
                block = np.frombuffer(data, storage).reshape(-1, width)
                self._check_against_own(block, first)
                yield block
        if digest.hexdigest() != receipt["rows_sha256"]:
            raise self._error("the plugin's file does not hold the bytes that were written to it")

    def _check_against_own(self, block: Array, first: int) -> None:
        tokens = self.window.next_tokens
        for index, stored in enumerate(block, first):
            row, where = widen(stored).astype(np.float64), f"row {self.window.rows[index]}"
            if not np.isfinite(peak := row.max()):
                raise self._error(f"{where} holds NaN, +inf or nothing but -inf")
            ours = float(row[tokens[index]] - peak - np.log(np.exp(row - peak).sum()))
            theirs = float(self.own_logprobs[index])
            difference = 0.0 if ours == theirs else abs(ours - theirs)
            if not difference <= CHOSEN_TOLERANCE:
                raise self._error(
                    f"{where} gives the next token a log-prob of {ours:.5f}, and vLLM itself {theirs:.5f}. "
                    "Either the row is not the one that vLLM scored, or --logprobs-mode is set to logits"
                )
            self.largest_difference = max(self.largest_difference, difference)

    def facts(self) -> Json:
        """Enough to check the capture again without the server."""
        steps, rows = self.receipt["steps"], self.window.rows
        samples = np.unique(np.linspace(0, len(rows) - 1, _OWN_SAMPLES).round().astype(int))
        summary = ("hook", "complete", "n_tokens", "tokens_sha256", "rows_written", "rows_sha256", "restarts")
        return {
            "receipt": {key: self.receipt[key] for key in summary},
            "chunk_lens": [step["chunk_len"] for step in steps],
            "steps_with_other_requests": sum(step["batch_size"] > 1 for step in steps),
            "steps_behind_other_rows": sum(step["offset"] > 0 for step in steps),
            "chosen_max_abs_diff": self.largest_difference,
            "own_logprobs": [[int(rows[index]), float(self.own_logprobs[index])] for index in samples],
        }

    def _error(self, what: str) -> MachineError:
        return MachineError(f"Window {self.window.id}: {what}.")


PLUGIN_NAME = "ec_capture"

_CONTAINER_PLUGIN, _CONTAINER_REGISTRY, _CONTAINER_OUT = "/kld-plugin", "/kld-registry", "/kld-out"
_IDLE_WAIT_S = 120.0
_RECEIPT_WAIT_S = 60.0
_POLL_S = 0.1
_LOAD_GAUGES = re.compile(r"vllm:num_requests_(running|waiting)")
_PROBE = Window("probe", np.arange(1, 5), last_rows(4))


@dataclass(frozen=True)
class CaptureFolders:
    """What a server in capture mode shares with the driver."""

    work: Path

    @property
    def plugin(self) -> Path:
        return self.work / "capture" / "plugin"

    @property
    def registry(self) -> Path:
        return self.work / "capture" / "registry"

    @property
    def out(self) -> Path:
        return self.work / "capture" / "out"

    def prepare(self) -> None:
        """Before a launch. The plugin makes no folder, so even what it writes as root is ours to delete."""
        for folder in (self.plugin, self.registry, self.out):
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir(parents=True)
        package, metadata = self.plugin / PLUGIN_NAME, self.plugin / f"{PLUGIN_NAME}-{__version__}.dist-info"
        package.mkdir()
        for source in Path(plugin.__file__).parent.glob("*.py"):
            shutil.copyfile(source, package / source.name)
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PLUGIN_NAME}\nVersion: {__version__}\n")
        (metadata / "entry_points.txt").write_text(
            f"[vllm.general_plugins]\n{PLUGIN_NAME} = {PLUGIN_NAME}.hooks:register\n"
        )

    def mounts(self) -> list[str]:
        return [
            f"{self.plugin.absolute()}:{_CONTAINER_PLUGIN}:ro",
            f"{self.registry.absolute()}:{_CONTAINER_REGISTRY}:ro",
            f"{self.out.absolute()}:{_CONTAINER_OUT}",
        ]

    def environment(self, in_container: bool) -> dict[str, str]:
        """PYTHONPATH holds only the plugin's folder: the caller adds what the server would have had."""
        on_host = (str(folder.absolute()) for folder in (self.plugin, self.registry, self.out))
        plugin, registry, out = (_CONTAINER_PLUGIN, _CONTAINER_REGISTRY, _CONTAINER_OUT) if in_container else on_host
        return {"PYTHONPATH": plugin, exchange.REGISTRY_VARIABLE: registry, exchange.OUT_VARIABLE: out}

    def events(self, kind: str) -> list[Json]:
        return [line for line in exchange.read_lines(self.out / exchange.EVENTS_FILE) if line["event"] == kind]

    def hook_facts(self) -> Json:
        """The methods that the plugin has wrapped, each with the hash of its source file, and those it would not."""
        return {
            "patched": {line["detail"]: line["source_sha256"] for line in self.events("patched")},
            "refused": sorted({line["detail"] for line in self.events("refused")}),
        }


@dataclass
class VllmScorer(PromptLogprobsScorer):
    folders: CaptureFolders
    _hook_fires: bool = field(default=False, init=False)
    _window_facts: Json = field(default_factory=dict, init=False)

    def facts(self) -> Json:
        return super().facts() | {"route": "plugin for full rows, prompt_logprobs for the top k"}

    def begin(self, job: CaptureJob) -> None:
        self._window_facts = {}

    def rows(self, window: Window) -> Iterator[Array]:
        if not self._hook_fires:  # learnt from four tokens, and not after a prefill of minutes
            self._hook_fires = bool(list(self._capture(_PROBE)))
        yield from self._capture(window)

    def window_facts(self, window: Window) -> Json:
        return self._window_facts

    def _capture(self, window: Window) -> Iterator[Array]:
        if not self.folders.out.is_dir():
            raise self._no_capture(window)
        self._wait_until_idle()
        for leftover in self.folders.out.glob("*.rows"):  # of a window that failed or was interrupted
            leftover.unlink(missing_ok=True)
        files = exchange.TicketFiles(self.folders.out, uuid.uuid4().hex)
        entry = exchange.entry_path(self.folders.registry, window.sha256)
        write_json(entry, {"ticket": files.ticket, "window_id": window.id, "rows": window.rows.tolist()})
        try:
            entry.chmod(0o644)
            entries = complete_prompt(self.endpoint, window, 0)
        finally:
            entry.unlink()
        pairs = zip(window.rows.tolist(), window.next_tokens.tolist(), strict=True)
        reported = np.array([logprobs_at(entries, window, row)[token] for row, token in pairs])
        dump = PluginDump(window, files.rows, self._receipt(window, files), reported)
        yield from dump.checked_blocks()
        self._window_facts = dump.facts()
        files.rows.unlink()
        files.receipt.unlink()

    def _wait_until_idle(self) -> None:
        """Other requests in a batch change the shapes that kernels see, and with them the last bits of a row."""
        deadline = time.monotonic() + _IDLE_WAIT_S
        while _has_requests(optional_text(self.endpoint, "/metrics") or ""):
            if time.monotonic() > deadline:
                warn(f"{self.endpoint.url} has been busy for {_IDLE_WAIT_S:g} s, so the capture shares its batches.")
                return
            time.sleep(_POLL_S)

    def _receipt(self, window: Window, files: exchange.TicketFiles) -> Json:
        deadline = time.monotonic() + _RECEIPT_WAIT_S
        while True:
            finished = files.receipt.exists()
            if errors := exchange.read_lines(files.errors):
                raise MachineError(f"Window {window.id}: the capture plugin reports that {errors[0]['error']}.")
            if finished:
                return read_object(files.receipt)
            # The reply can overtake the receipt only while the plugin is at work on this window.
            if not files.rows.exists() or time.monotonic() > deadline:
                raise self._no_capture(window)
            time.sleep(_POLL_S)

    def _no_capture(self, window: Window) -> MachineError:
        facts = self.folders.hook_facts()
        if not self.folders.events("loaded"):
            reason = (
                f"The plugin was not loaded, or cannot write to {self.folders.out}. The server has to be one that ec "
                f"started in capture mode, and VLLM_PLUGINS, if it is set, has to include {PLUGIN_NAME}."
            )
        elif errors := self.folders.events("error"):
            reason = f"The plugin failed with {errors[-1]['detail']}."
        else:
            armed = ", ".join(facts["patched"]) or "nothing"
            refused = "".join(f" It refused {detail}." for detail in facts["refused"])
            reason = (
                f"No hook fired. The plugin wrapped {armed}.{refused} If this version of vLLM computes prompt "
                "log-probs elsewhere, use another, or set engine_top_k on the panel, which needs no plugin."
            )
        return MachineError(f"Window {window.id}: the capture plugin gave no rows. {reason}")


def _has_requests(metrics: str) -> bool:
    return any(metric_totals(metrics, _LOAD_GAUGES).values())


class VllmCapturingEngine(Engine):
    """The base of vLLM's adapters, which add `server`."""

    captures_through_server = True
    ignored_keys = ("url",)

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        self.folders = CaptureFolders(setup.work)
        self.has_capture_mode = setup.gives_full_rows or bool(setup.arm.capture_settings)

    def cannot_capture(self, top_k: int | None) -> str | None:
        return "vLLM's prompt log-probs are prefill-shaped" if self.setup.arm.shape == "decode" else None

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        assert endpoint
        return nullcontext(
            VllmScorer(endpoint, self.folders) if self.setup.gives_full_rows else PromptLogprobsScorer(endpoint)
        )

    def bytes_per_logit(self) -> int:
        return 4 if self.setup.settings(True).get("dtype") in ("float32", "float") else 2

    def scratch_bytes(self, job: CaptureJob) -> int:
        """The plugin's file holds one window at a time."""
        if job.top_k and job.kind != "reference":
            return 0
        return max((len(window.rows) for window in job.windows), default=0) * job.vocab * self.bytes_per_logit()
