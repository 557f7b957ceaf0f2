"""`ec block-l`: long replies in stages, each saved as it ends."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from enginecompare.base.console import note, progress
from enginecompare.base.errors import InputError
from enginecompare.base.gpus import read_gpus
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json, timestamp
from enginecompare.base.text import resolve_name
from enginecompare.prompts.prompt_set import BlockPrompts, built, load_prompts
from enginecompare.protocol.blocks import BlockL
from enginecompare.runs import layout
from enginecompare.runs.artifacts import deviation
from enginecompare.runs.run import Run
from enginecompare.serving.client import Exchange
from enginecompare.serving.receipts import hit_cap
from enginecompare.serving.reply_texts import ReplyText, write_reply_text
from enginecompare.serving.stage_gates import gate_reasons
from enginecompare.serving.stages import StageRequest, plan_stage, request_key, run_queue, stages_of
from enginecompare.steps.analyse_replies import analyse_replies
from enginecompare.steps.build_prompts import require_prompts
from enginecompare.steps.redo import Redo, refuse_stale
from enginecompare.steps.targets import Connection, Target, connect, next_attempt, prompt_counts


class BlockLStep:
    def __init__(self, run: Run, target: Target, stages: Sequence[str] = (), ignore_gates: bool = False) -> None:
        self.run, self.target, self.ignore_gates = run, target.checked(run), ignore_gates
        counts = prompt_counts(run, "l")
        assert run.protocol.block_l
        self.block: BlockL = run.protocol.block_l
        self.planned = {name: plan_stage(self.block, name, counts) for name in stages_of(self.block, self.target.label)}
        chosen = [resolve_name("stage", name, self.planned) for name in stages]
        self.stages = [name for name in self.planned if name in chosen or not chosen]
        self.name = self.target.receipt_name(layout.long_output_receipt(self.target.label))

    def cap(self, stage: str) -> int:
        return self.target.max_tokens or self.block.stages[stage].cap

    def plan(self) -> Json:
        stages: list[Json] = [
            {
                "stage": name,
                "cap": self.cap(name),
                "workers": self.block.stages[name].workers,
                "gates": self.block.stages[name].gates,
                "requests": [request.head for request in self.planned[name]],
            }
            for name in self.stages
        ]
        return {
            "label": self.target.label,
            "requests": sum(len(stage["requests"]) for stage in stages),
            "stages": stages,
        }

    @cached_property
    def text_folder(self) -> Path:
        """Replies stay out of the run, which is published. A receipt that is written elsewhere has them beside it."""
        if isinstance(self.name, Path) and not self.name.resolve().is_relative_to(self.run.folder.resolve()):
            return self.name.with_name(f"{self.name.stem}-texts")
        return self.run.data / "replies" / Path(self.name).stem

    @cached_property
    def receipt(self) -> Json:
        receipt = self.run.read(self.name, "block-l") or {"label": self.target.label, "stages": [], "abandoned": []}
        if receipt["label"] != self.target.label:
            raise InputError(f"{self.name} is the receipt of {receipt['label']}. Choose another file.")
        return receipt

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        index = built(self.run, layout.prompt_index("l"), "prompt-index")
        prompts = {(prompt["content"], prompt["prompt_index"]): prompt["sha256"] for prompt in index["prompts"]}
        sampling = self.run.protocol.sampling.declared("temperature", "top_p", "thinking")
        common = [self.target.fingerprint(self.run), sampling, self.block.extra_body, index["nonce"]]
        return {
            r.key: fingerprint(
                common, prompts[r.content, r.prompt_index], r.seed, self.cap(name), self.block.stages[name].workers
            )
            for name, requests in self.planned.items()
            for r in requests
        }

    def _stage(self, name: str) -> Json | None:
        return next((stage for stage in self.receipt["stages"] if stage["stage"] == name), None)

    def _requests(self, name: str) -> list[Json]:
        return list((self._stage(name) or {}).get("requests", []))

    def _is_stale(self, request: Json) -> bool:
        return bool(request["fingerprint"] != self._fingerprints.get(request_key(request)))

    def stale(self) -> list[str]:
        return [
            request_key(request) for name in self.stages for request in self._requests(name) if self._is_stale(request)
        ]

    def _staying(self, name: str) -> list[Json]:
        redo = self.target.redo
        return [
            r
            for r in self._requests(name)
            if not (self._is_stale(r) or redo.covers(stale=False, failed=bool(r["error"])))
        ]

    def remaining(self, name: str) -> list[StageRequest]:
        done = {request_key(request) for request in self._staying(name)}
        return [request for request in self.planned[name] if request.key not in done]

    def closed_gate(self, up_to: str | None = None) -> str | None:
        """Why the stages after a closed gate, as far as `up_to`, may not run."""
        for name in self.planned:
            reasons = (self._stage(name) or {}).get("gate_reasons")
            if reasons and not self.ignore_gates:
                return f"the gate of stage {name} is closed: {'; '.join(reasons)}"
            if name == up_to:
                break
        return None

    def measure(self) -> Json:
        require_prompts(self.run)
        prompts, label = load_prompts(self.run, "l"), self.target.label
        refuse_stale(self.target.redo, f"Block L of {label}", [f"request {key}" for key in self.stale()])
        todo = {name: requests for name in self.stages if (requests := self.remaining(name))}
        for name in todo if self.target.redo is not Redo.NONE else ():
            if stage := self._stage(name):
                staying = self._staying(name)
                self.receipt["abandoned"] += [r for r in stage["requests"] if r["error"] and r not in staying]
                stage |= {"requests": staying, "gate_reasons": []}
        with self.run.step("block-l"):
            if not todo:
                note(f"Block L of {label}: already measured")
            elif not self.closed_gate(next(iter(todo))):
                with connect(self.run, self.target, self.block.extra_body) as connection:
                    self._begin(connection)
                    for name, requests in todo.items():
                        if not self.closed_gate(name):
                            self._run_stage(name, requests, prompts, connection)
                            analyse_replies(self.run, self.name, self.text_folder)
            if self.receipt["stages"]:
                self._save()
            analyse_replies(self.run, self.name, self.text_folder)
        return self.receipt

    def analyse_again(self) -> Json:
        if not self.receipt["stages"]:
            raise InputError(f"There are no replies of {self.target.label} to analyse: {self.name} does not exist.")
        with self.run.step("block-l"):
            analyse_replies(self.run, self.name, self.text_folder, again=True)
        return self.receipt

    def _begin(self, connection: Connection) -> None:
        stages, abandoned, earlier = self.receipt.pop("stages"), self.receipt.pop("abandoned"), dict(self.receipt)
        self.receipt.clear()
        self.receipt |= connection.head(self.run, self.target, "l", earlier) | {
            "text_dir": self.text_folder,
            "started": earlier.get("started") or timestamp(),
            "gpu_before": earlier.get("gpu_before") or {"gpus": read_gpus()},
            "gates_ignored": self.ignore_gates or earlier.get("gates_ignored", False),
            "abandoned": abandoned,
            "stages": stages,
        }

    def _run_stage(self, name: str, todo: list[StageRequest], prompts: BlockPrompts, connection: Connection) -> None:
        spec, cap, launch, label = self.block.stages[name], self.cap(name), connection.launch, self.target.label
        stage = self._stage(name)
        if stage is None:
            stage = {"stage": name, "started": timestamp(), "requests": [], "telemetry": []}
            self.receipt["stages"].append(stage)
        stage |= {"cap": cap, "concurrency": spec.workers, "gate": "pending", "gate_reasons": []}
        sent: dict[StageRequest, Json] = {}

        def prepare(request: StageRequest) -> Exchange:
            attempt = next_attempt(self.run, connection, f"L/{request.key}")
            nonce = prompts.nonces.nonce(f"{self.receipt['nonce_salt']}:{name}:{attempt}", request.seed)
            sent[request] = {"nonce": nonce, "attempt": attempt}
            message = prompts.nonces.prepend(nonce, prompts.of(request.content)[request.prompt_index].message)
            return connection.conversation.exchange(message, cap, request.seed)

        # A resumed stage answers for all that its server has logged since the stage first began on it.
        if stage.get("log_start", {}).get("launch", "") != launch.state["record"]:
            stage["log_start"] = {"launch": launch.state["record"], "characters": len(launch.server.log(launch.handle))}
        stops = "errors" in spec.gates and not self.ignore_gates
        if stops and any(request["error"] for request in stage["requests"]):
            todo = []
        with (
            progress(f"Block L, {label}, {name}", len(todo) * cap) as advance,
            connection.telemetry.watching() as watched,
        ):
            for request, reply in run_queue(todo, prepare, spec.workers, stops, cap, advance):
                request_id, prompt = f"{label}-{request.key}", prompts.of(request.content)[request.prompt_index]
                file = f"{request_id}-a{sent[request]['attempt']}.json.gz"
                record = {"request_id": request_id, **request.head, "cap": cap, **sent[request]}
                record |= connection.conversation.record(reply, prompt, request.seed, sent[request]["nonce"])
                record |= {
                    "hit_cap": hit_cap(record),
                    "text_file": file,
                    "text_file_sha256": write_reply_text(self.text_folder / file, request_id, ReplyText.of(reply)),
                    "launch": launch.state["record"],
                    "fingerprint": self._fingerprints[request.key],
                }
                stage["requests"].append(record)
                self._save()
        log = launch.server.log(launch.handle)[stage.pop("log_start")["characters"] :]
        reasons = gate_reasons(spec.gates, stage["requests"], log, watched["samples"])
        checked = [
            gate
            for gate in spec.gates
            if gate == "errors" or launch.server.launches or (gate == "memory" and read_gpus())
        ]
        stage["telemetry"].append(watched)
        stage |= {
            "finished": timestamp(),
            "gate": "closed" if reasons else "open",
            "gate_reasons": reasons,
            "gates_checked": checked,
        }
        self._save()

    def _save(self) -> None:
        receipt, deviations = self.receipt, self.target.deviations(self.run)
        receipt["stages"] = [stage for name in self.planned if (stage := self._stage(name))]
        for stage in receipt["stages"]:
            done, frozen_cap = (
                {request_key(request) for request in stage["requests"]},
                self.block.stages[stage["stage"]].cap,
            )
            reason = "; ".join(stage["gate_reasons"]) or "not reached"
            stage["not_started"] = [
                r.head | {"reason": reason} for r in self.planned[stage["stage"]] if r.key not in done
            ]
            stage["errors"] = sum(bool(request["error"]) for request in stage["requests"])
            if stage["cap"] != frozen_cap:
                deviations.append(deviation(f"block_l.stages.{stage['stage']}.cap", frozen_cap, stage["cap"]))
        if receipt["gates_ignored"]:
            deviations.append(deviation("block_l.stages.gates", "enforced", "ignored"))
        if (
            all((self._stage(name) or {}).get("not_started") == [] for name in self.stages)
            and "finished" not in receipt
        ):
            receipt |= {"finished": timestamp(), "gpu_after": {"gpus": read_gpus()}}
        launches = sorted({request["launch"] for stage in receipt["stages"] for request in stage["requests"]} - {None})
        inputs = self.run.inputs(layout.prompt_index("l"), *launches)
        receipt["l_index_sha256"] = inputs[layout.prompt_index("l")]
        body = {key: value for key, value in receipt.items() if key not in ("schema", "provenance")}
        self.run.write(self.name, "block-l", body, inputs, deviations)
