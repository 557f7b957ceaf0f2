"""Rows from CuteAFD: through its bench probe, or for its own reference through its fidelity tool."""

import math
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from enginecompare.base.console import note
from enginecompare.base.containers import docker_client
from enginecompare.base.errors import MachineError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json, expecting_layout, read_object
from enginecompare.base.secrets import mask
from enginecompare.base.text import strip_colours
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import CaptureJob, Endpoint, Scorer, TopRows
from enginecompare.engines.http import refusal, send
from enginecompare.engines.row_dump import dump_files, dump_row_header
from enginecompare.protocol.sources import HubSource

_TIMEOUT_S = 960.0
_FIDELITY_SCHEMA = "cuteafd.fidelity.run/2"
_FIDELITY_REPOSITORY = "wrldsuksgo2mars/cuteafd-fidelity"  # the tool's default
_QUALITY_GATE_FAILED = 3  # its output is whole all the same
_ADVICE = {
    401: "The key is missing or wrong.",
    403: "The key is missing or wrong.",
    404: "The bench endpoint is off: launch it with `ec serve ARM --capture`.",
    409: "Another probe or benchmark holds the server's one slot. Wait for it to end.",
}


def uses_fidelity_tool(job: CaptureJob) -> bool:
    return job.kind == "reference" and isinstance(job.reference, HubSource) and not job.top_k


class ProbeScorer(Scorer):
    def __init__(self, endpoint: Endpoint, dump_root: Path, container: str, shape: str) -> None:
        self._endpoint, self._dump_root, self._container, self._shape = endpoint, dump_root, container, shape
        self._server: Json | None = None
        self._fidelity: tuple[Path, dict[str, list[Json]]] | None = None

    def _ask(self, route: str, body: Json | None = None) -> Json:
        reply = send(self._endpoint, route, body, _TIMEOUT_S)
        if reply.status_code != 200:
            raise MachineError(f"{refusal(reply)}\n{_ADVICE.get(reply.status_code, '')}".strip())
        with expecting_layout(reply.url, "CuteAFD's bench endpoint"):
            return dict(reply.json())

    def facts(self) -> Json:
        status = self._ask("/v1/bench/status")
        if status.get("active"):
            raise MachineError(_ADVICE[409])
        if self._shape == "prefill" and not (status.get("full_prefill_logits") or status.get("prefill_scoring")):
            raise MachineError("This CuteAFD cannot score a prefill: it was started without FULL_PREFILL_LOGITS=on.")
        return {"version": "CuteAFD", "checkpoint": status.get("checkpoint"), "build": status.get("snapshot")}

    def begin(self, job: CaptureJob) -> None:
        self.close()
        self._job = job
        if uses_fidelity_tool(job):
            self._fidelity = self._run_fidelity_tool(job)

    def close(self) -> None:
        """Delete all dumps, also those that a killed capture left."""
        self._fidelity = None
        for path in self._dump_root.glob("*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _require_same_server(self, server: Json) -> None:
        if self._server not in (None, server):
            raise MachineError(
                "The server describes itself differently than before: it was replaced during the capture."
            )
        self._server = server

    def _probe(self, window: Window, **wanted: object) -> Json:
        tokens, positions = window.tokens.tolist(), (window.rows + 1).tolist()
        # Where scoring starts sets the chunks, and so the numbers. These are the study's choices.
        skips_context = self._job.prefill_context or self._job.kind == "reference" or self._shape == "decode"
        score_from = positions[0] if skips_context else 1
        spec = {
            "prompt_ids": tokens,
            "cold": True,
            "no_speculation": True,
            "score_from": score_from,
            "score_path": self._shape,
        }
        spec |= {"score_positions": positions, **({"verify_rows": 1} if self._shape == "decode" else {}), **wanted}
        reply = self._ask(
            "/v1/bench/probe", {"body": {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}, "spec": spec}
        )
        probe = reply.get("probe") or {}
        # The server ignores fields that it does not know, so status 200 proves nothing.
        faults = {
            f"it reports the error {mask(str(probe.get('error')), shortest=1)}": probe.get("error") is not None,
            "no engine ran it": not probe.get("engine"),
            "it did not echo the tokens that were sent": probe.get("prompt_ids") != tokens,
            f"{probe.get('cached_tokens')} tokens came from the cache": probe.get("cached_tokens") != 0,
            "it was not run cold and without drafts": False in (probe.get("cold"), probe.get("no_speculation")),
            f"it took the {probe.get('score_path')} path": probe.get("score_path") != self._shape,
            f"it scored {probe.get('scored')} rows of {len(positions)}": probe.get("scored") != len(positions),
            # In a dump, a NaN has become minus infinity and would pass for a token of no probability.
            "some of its logits are not finite": any(row.get("finite") is False for row in probe.get("rows") or []),
        }
        if problem := next((problem for problem, holds in faults.items() if holds), None):
            raise MachineError(f"The probe of window {window.id} failed: {problem}.")
        self._require_same_server(reply.get("server") or {})
        return dict(probe)

    def rows(self, window: Window) -> Iterator[Array]:
        if self._fidelity:
            dump = self._fidelity[0] / f"window-{self._job.panel_window_ids.index(window.id):03d}"
            described: list[Json] = []  # the tool's records are held against our scores instead
        else:
            dump = self._dump_root / f"{window.id}-{secrets.token_hex(4)}"
            described = self._probe(window, top_k=1, dump_rows=dump.name).get("rows") or []
        choices = {row.get("position"): row.get("argmax") for row in described}
        vocab, files = dump_files(dump)
        if list(files) != window.rows.tolist():
            raise MachineError(
                f"The dump of window {window.id} holds {len(files)} rows, not exactly the {len(window.rows)} planned"
                " ones."
            )
        for row, path in files.items():
            values = dump_row_header(path, vocab).load("log_probs")
            # By value: rounding to F32 can make the largest of two logits a tie.
            if (choice := choices.get(row + 1)) is not None and values[choice] != values.max():
                raise MachineError(f"Window {window.id}, row {row}: {path} is not the row that the probe described.")
            yield values[None]
            path.unlink()
        shutil.rmtree(dump)

    def top_rows(self, window: Window, top_k: int, vocab: int) -> TopRows:
        actual = dict(zip((window.rows + 1).tolist(), window.next_tokens.tolist(), strict=True))
        probe = self._probe(window, top_k=top_k, want={str(position): [token] for position, token in actual.items()})
        with expecting_layout(f"The probe of window {window.id}", "a list of top log-probs"):
            rows = {row["position"]: row for row in probe["rows"]}
            if len(probe["rows"]) != len(actual) or any(len(rows[p]["top"]) != top_k for p in actual):
                raise MachineError(f"The probe of window {window.id} did not give {top_k} entries for each row.")
            tops = [rows[position]["top"] for position in actual]
            wanted = [dict(rows[position]["wanted"])[token] for position, token in actual.items()]
            return TopRows(
                np.array([[token for token, _ in top] for top in tops]),
                np.array([[_logprob(value) for _, value in top] for top in tops]),
                np.array(list(map(_logprob, wanted))),
            )

    def window_facts(self, window: Window) -> Json:
        return {"route": "fidelity tool" if self._fidelity else "probe", "server_sha256": fingerprint(self._server)}

    def own_records(self, window: Window) -> list[Json] | None:
        return self._fidelity[1].get(window.id, []) if self._fidelity else None

    def _run_fidelity_tool(self, job: CaptureJob) -> tuple[Path, dict[str, list[Json]]]:
        """It takes all the windows at once, with other chunks than the probe of a whole window, and cannot resume."""
        assert isinstance(job.reference, HubSource)
        dump = self._dump_root / f"{job.label}-{secrets.token_hex(4)}"
        result = dump.with_name(f"{dump.name}.json")
        flags = {
            "url": self._endpoint.url,
            "tier": "full",
            "score-path": self._shape,
            "arm": job.label,
            "dataset-config": job.reference_folder,
            "dataset-revision": job.reference.revision,
            "dump-dir": dump,
            "out": result,
        }
        if job.reference.repo != _FIDELITY_REPOSITORY:
            flags["dataset"] = job.reference.repo
        command = [
            "cuteafd",
            "bench",
            "fidelity",
            "run",
            *(text for name, value in flags.items() for text in (f"--{name}", str(value))),
        ]
        note(f"Running CuteAFD's fidelity tool for {job.label}; it reports nothing until it ends")
        with docker_client() as client:
            client.api.timeout = None  # type: ignore[assignment]
            status, output = client.containers.get(self._container).exec_run(
                command, environment={"CUTEAFD_API_KEY": self._endpoint.key or ""}
            )
        if status not in (0, _QUALITY_GATE_FAILED):
            said = bytes(output).decode(errors="replace")  # type: ignore[arg-type]
            tail = strip_colours(mask(said, shortest=1)).splitlines()[-20:]
            raise MachineError("\n  ".join([f"CuteAFD's fidelity tool has exited with status {status}:", *tail]))
        run = read_object(result)
        records: dict[str, list[Json]] = {}
        with expecting_layout(result, "a result of CuteAFD's fidelity tool"):
            score = run["score"]
            if (run["schema"], run["tier"], run["path_shape"]) != (_FIDELITY_SCHEMA, "full", f"{self._shape}-shaped"):
                raise MachineError(
                    f"The fidelity tool ran {run['tier']}, {run['path_shape']} ({run['schema']}), not what was asked."
                )
            if score["missing"] or score["non_finite"]:
                raise MachineError(
                    f"The fidelity tool reports {score['missing']} missing and {score['non_finite']} non-finite rows."
                )
            if (
                abs(math.fsum(record["kl"] for record in score["records"]) / len(score["records"]) - score["kl"])
                > 1e-12
            ):
                raise MachineError("The fidelity tool's mean KL does not follow from its own records.")
            for record in score["records"]:
                records.setdefault(record["window"], []).append(record)
        self._require_same_server(run.get("settings") or {})
        return dump, records


def _logprob(value: float | None) -> float:
    return -math.inf if value is None else value  # JSON has no infinity
