"""`ec block-t`: the throughput grid, saved after every batch."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from enginecompare.base.console import note, progress
from enginecompare.base.errors import InputError
from enginecompare.base.gpus import read_gpus
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json, timestamp
from enginecompare.base.text import resolve_name
from enginecompare.prompts.prompt_set import BlockPrompts, built, load_prompts
from enginecompare.protocol.blocks import MAX_STREAMS, BlockT, Cells
from enginecompare.runs import layout
from enginecompare.runs.artifacts import deviation
from enginecompare.runs.run import Run
from enginecompare.serving.batches import send_batch
from enginecompare.serving.grid import Batch, batch_key, grid_cells, plan_batches, skip_reason
from enginecompare.steps.build_prompts import require_prompts
from enginecompare.steps.redo import refuse_stale
from enginecompare.steps.targets import Connection, Target, connect, next_attempt, prompt_counts


@dataclass(frozen=True, kw_only=True)
class Subset:
    """A part of the grid. What is left empty is as frozen."""

    lengths: tuple[int, ...] = ()
    contents: tuple[str, ...] = ()
    levels: tuple[int, ...] = ()
    replicates: int | None = None
    warmup: bool = True
    cached: bool = True


class BlockTStep:
    """One arm's measurement of the grid, or with `phase` "drift" its repeat of the drift cells."""

    def __init__(self, run: Run, target: Target, subset: Subset | None = None, phase: str = "main") -> None:
        self.run, self.target, self.phase = run, target.checked(run), phase
        self._counts = prompt_counts(run, "t")
        assert run.protocol.block_t
        self.block: BlockT = run.protocol.block_t
        if phase == "drift" and self.block.drift is None:
            raise InputError("This protocol declares no drift repeat: add [block_t.drift].")
        self.max_tokens = target.max_tokens or self.block.max_tokens
        self.name = self.target.receipt_name(layout.throughput_receipt(self.target.label, phase))
        self.frozen, self.batches = self._plan(Subset()), self._plan(subset or Subset())
        self._subset = subset or Subset()

    def _plan(self, subset: Subset) -> list[Batch]:
        block, drift = self.block, self.block.drift if self.phase == "drift" else None
        for length in subset.lengths:
            resolve_name("length", str(length), map(str, block.lengths))
        if not all(1 <= level <= MAX_STREAMS for level in subset.levels):
            raise InputError(f"A level lies between 1 and {MAX_STREAMS}.")
        contents = tuple(resolve_name("content", name, block.contents) for name in subset.contents)
        whole = drift or Cells()
        part = Cells(
            lengths=subset.lengths or whole.lengths,
            contents=contents or whole.contents,
            levels=subset.levels or whole.levels,
        )
        levels = tuple(dict.fromkeys((*block.levels, *subset.levels)))
        if len(levels) > 10:
            raise InputError("With those of the protocol there may be at most 10 levels, or seeds would collide.")
        changes = {
            "levels": levels,
            "warmup": block.warmup if subset.warmup else None,
            "cached": block.cached if subset.cached and not drift else None,
        }
        replicates = subset.replicates or (min(drift.replicates, block.replicates) if drift else block.replicates)
        batches = plan_batches(block.model_copy(update=changes), self.target.label, self._counts, part, replicates)
        if subset != Subset() and not any(batch.kind == "measured" for batch in batches):
            raise InputError("These flags select no cell of the grid, or only declared skips.")
        return batches

    def plan(self) -> Json:
        cells = list(grid_cells(self.block))
        kinds = Counter(batch.kind for batch in self.batches for _ in batch.requests)
        return {
            "label": self.target.label,
            "phase": self.phase,
            "max_tokens": self.max_tokens,
            "requests": kinds.total(),
            "batches": len(self.batches),
            "plan_requests": {kind: kinds[kind] for kind in ("warmup", "measured", "cached")},
            "prompt_tokens": sum(batch.length * len(batch.requests) for batch in self.batches),
            "skipped": [
                {"length": cell[0], "content": cell[1], "level": cell[2], "reason": reason}
                for cell in cells
                if (reason := skip_reason(self.block, self.target.label, *cell))
            ],
            "plan": [batch.head | {"seeds": [request.seed for request in batch.requests]} for batch in self.batches],
        }

    @cached_property
    def _common_fingerprint(self) -> str:
        sampling = self.run.protocol.sampling.declared("temperature", "top_p", "thinking")
        return fingerprint(
            self.target.fingerprint(self.run), sampling, self.block.extra_body, self.max_tokens, self._index["nonce"]
        )

    @cached_property
    def _index(self) -> Json:
        return built(self.run, layout.prompt_index("t"), "prompt-index")

    def _fingerprint(self, batch: Batch) -> str:
        prompts = [
            c["sha256"]
            for c in self._index["cells"]
            if (c["content"], c["input_length"]) == (batch.content, batch.length)
        ]
        return fingerprint(self._common_fingerprint, prompts, [request.seed for request in batch.requests])

    @cached_property
    def receipt(self) -> Json:
        """As it stands on disk; changed in place from then on."""
        receipt = self.run.read(self.name, "block-t") or {"label": self.target.label, "batches": [], "abandoned": []}
        if (receipt["label"], receipt.get("phase", self.phase)) != (self.target.label, self.phase):
            raise InputError(
                f"{self.name} is the receipt of {receipt['label']} ({receipt['phase']}). Choose another file."
            )
        return receipt

    def stale(self) -> list[str]:
        """Also beyond the chosen cells: batches of one receipt must be of one kind."""
        expected = {batch.key: self._fingerprint(batch) for batch in (*self.frozen, *self.batches)}
        return [
            batch_key(batch)
            for batch in self.receipt["batches"]
            if batch["settings_fingerprint"] != self._common_fingerprint
            or batch["fingerprint"] != expected.get(batch_key(batch), batch["fingerprint"])
        ]

    def remaining(self) -> list[Batch]:
        stale = self.stale()
        good = {
            batch_key(batch)
            for batch in self.receipt["batches"]
            if batch_key(batch) not in stale
            and not self.target.redo.covers(stale=False, failed=batch["summary"]["errors"] > 0)
        }
        todo = [batch for batch in self.batches if batch.key not in good]
        # Whatever is left may meet a cold server, so the warm-up goes first again.
        return [batch for batch in self.batches if batch in todo or (todo and batch.kind == "warmup")]

    def measure(self) -> Json:
        require_prompts(self.run)
        prompts, label = load_prompts(self.run, "t"), self.target.label
        stale, todo = self.stale(), self.remaining()
        refuse_stale(self.target.redo, f"Block T of {label}", [f"batch {key}" for key in stale])
        title = f"Block T, {label}" + ", drift repeat" * (self.phase == "drift")
        if not todo:
            note(f"{title}: already measured")
        with self.run.step("block-t"):
            if todo:
                self.receipt["batches"] = [batch for batch in self.receipt["batches"] if batch_key(batch) not in stale]
                self._send(todo, prompts, title)
            if self.receipt["batches"]:
                if "finished" not in self.receipt:
                    self.receipt |= {"finished": timestamp(), "gpu_after": {"gpus": read_gpus()}}
                self._save()
        return self.receipt

    def _send(self, batches: list[Batch], prompts: BlockPrompts, title: str) -> None:
        with (
            connect(self.run, self.target, self.block.extra_body) as connection,
            progress(title, sum(map(self._work, batches))) as advance,
        ):
            self._begin(connection, prompts.cacheable_tokens)
            for batch in batches:
                item = f"T/{self.phase}/{batch.key}"
                attempt = next_attempt(self.run, connection, item)
                # Another label's turn at the same server calls for new nonces, but is no retry.
                retried = next_attempt(self.run, connection, f"{item} as {self.target.label}") > 1
                salt = f"{self.receipt['nonce_salt']}:{self.phase}:{batch.kind}:{attempt}"
                sent = send_batch(batch, connection.conversation, prompts, self.max_tokens, salt, connection.telemetry)
                self._keep(batch, sent | {"nonce_salt": salt, "attempt": attempt, "retried": retried}, connection)
                advance(self._work(batch))

    def _work(self, batch: Batch) -> float:
        """A rough cost for the progress bar: a prompt token takes about a twentieth of a generated one."""
        return len(batch.requests) * (batch.length / 20 + self.max_tokens)

    def _begin(self, connection: Connection, cacheable_tokens: int | None) -> None:
        batches, abandoned, earlier = self.receipt.pop("batches"), self.receipt.pop("abandoned"), dict(self.receipt)
        self.receipt.clear()
        self.receipt |= connection.head(self.run, self.target, "t", earlier) | {
            "phase": self.phase,
            "max_tokens": self.max_tokens,
            "cacheable_tokens": cacheable_tokens,
            "plan_requests": self.plan()["plan_requests"],
            "started": earlier.get("started") or timestamp(),
            "gpu_before": earlier.get("gpu_before") or {"gpus": read_gpus()},
            "abandoned": abandoned,
            "batches": batches,
        }
        self._save()

    def _keep(self, batch: Batch, sent: Json, connection: Connection) -> None:
        """Save a batch. If it failed because the server is gone, the rest of the grid is not spent on a dead port."""
        failure = connection.launch.failure() if sent["summary"]["errors"] else None
        sent |= {
            "launch": connection.launch.state["record"],
            "fingerprint": self._fingerprint(batch),
            "settings_fingerprint": self._common_fingerprint,
        }
        others = [old for old in self.receipt["batches"] if batch_key(old) != batch.key]
        # A failure is never lost, even when its batch is measured again.
        replaced = [old for old in self.receipt["batches"] if old not in others and old["summary"]["errors"]]
        self.receipt["abandoned"] += [sent] if failure else replaced
        if not failure:
            self.receipt["batches"] = [sent, *others] if batch.kind == "warmup" else [*others, sent]
        self._save()
        if failure:
            raise failure

    def _deviations(self) -> list[Json]:
        found = self.target.deviations(self.run)
        if self.max_tokens != self.block.max_tokens:
            found.append(deviation("block_t.max_tokens", self.block.max_tokens, self.max_tokens))
        held, frozen = {batch_key(batch) for batch in self.receipt["batches"]}, {batch.key for batch in self.frozen}
        if held != frozen:  # a grid that was completed piece by piece is the frozen one
            block = self.block
            declared = {
                "lengths": list(block.lengths),
                "contents": list(block.contents),
                "levels": list(block.levels),
                "replicates": block.replicates,
                "warmup": True,
                "cached": True,
            }
            found += [
                deviation(f"block_t.{name}", declared[name], used)
                for name, used in vars(self._subset).items()
                if used != getattr(Subset(), name)
            ]
        if held - frozen and not any(one["key"] in ("block_t.levels", "block_t.replicates") for one in found):
            found.append(deviation("block_t", "the frozen grid", f"{len(held - frozen)} more batches"))
        return found

    def _save(self) -> None:
        receipt = self.receipt
        receipt["errors_total"] = sum(batch["summary"]["errors"] for batch in receipt["batches"])
        launches = sorted({batch["launch"] for batch in receipt["batches"]} - {None})
        inputs = self.run.inputs(layout.prompt_index("t"), *launches)
        receipt["t_index_sha256"] = inputs[layout.prompt_index("t")]
        body = {key: value for key, value in receipt.items() if key not in ("schema", "provenance")}
        self.run.write(self.name, "block-t", body, inputs, self._deviations())
