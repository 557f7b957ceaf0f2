"""`ec block-t --cache-probe`: the prefix-cache probe."""

from collections.abc import Generator

from enginecompare.base.console import progress
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import timestamp
from enginecompare.base.text import counted
from enginecompare.blocks.step import Progress, State, Step
from enginecompare.blocks.throughput.cache_probe import probe_length
from enginecompare.blocks.throughput.prompts import CACHE_PROBE_TEXT
from enginecompare.blocks.throughput.receipt import CACHE_PROBE, CacheProbeRecord
from enginecompare.client.targets import Target, connect
from enginecompare.engines.arms import awaits_sources
from enginecompare.prompts.index import PROMPT_INDEX, PROMPTS_MANIFEST
from enginecompare.prompts.prompt_set import built, checked_file
from enginecompare.runs.redo import refuse_stale
from enginecompare.runs.run import Run


class CacheProbeStep(Step):
    def __init__(self, run: Run, target: Target) -> None:
        if not (run.protocol.block_t and run.protocol.block_t.cache_probe):
            raise InputError("This protocol declares no cache probe: add [block_t.cache_probe].")
        self.run, self.target, self.spec = run, target.checked(run), run.protocol.block_t.cache_probe
        self.command = f"block-t {self.target.label} --cache-probe"
        self.name = self.target.receipt_name(CACHE_PROBE.path(self.target.label))

    def _text_sha256(self) -> str:
        return built(self.run, PROMPTS_MANIFEST).files[CACHE_PROBE_TEXT]

    def _fingerprint(self) -> str:
        return fingerprint(
            self.target.fingerprint(self.run), self.spec.declared("lengths", "sends", "max_tokens"), self._text_sha256()
        )

    def record(self) -> CacheProbeRecord | None:
        return self.run.read(self.name, CacheProbeRecord)

    def _state(self) -> State:
        earlier = self.record()
        if earlier is None:
            return "to do"
        return "done" if earlier.fingerprint == self._fingerprint() else "stale"

    def progress(self) -> list[Progress]:
        return [Progress(self.command, "to do" if awaits_sources(self.run, self.target.label) else self._state())]

    def work(self) -> Generator[str, None, None]:
        run, target, state = self.run, self.target, self._state()
        refuse_stale(target.redo, f"The cache probe of {target.label}", ["it"] if state == "stale" else [])
        if state == "done" and not target.redo.covers(failed=bool(self.failures())):
            return
        text = checked_file(run, CACHE_PROBE_TEXT, self._text_sha256()).read_text(encoding="utf-8")
        nonces = built(run, PROMPT_INDEX, "t").nonce.nonces
        with run.step("block-t"), connect(run, target, {}) as connection:
            salt, lengths = f"{run.uid}:T:cache-probe:{connection.attempts.next('T/cache-probe')}", []
            with progress(f"Cache probe, {target.label}", sum(self.spec.lengths)) as advance:
                for length in self.spec.lengths:
                    prompt = nonces.prepend(nonces.nonce(salt, length), text)
                    lengths.append(
                        probe_length(connection.conversation, self.spec, prompt, length, connection.telemetry)
                    )
                    advance(length)
            record = CacheProbeRecord(
                label=target.label, fingerprint=self._fingerprint(), finished=timestamp(), lengths=lengths
            )
            run.write(self.name, record, run.inputs(*filter(None, [connection.launch.state.record])))
        yield "the probe"

    def failures(self) -> list[str]:
        record = self.record()
        failed = sum(request.failed for request in record.requests) if record else 0
        return [f"{self.command}: {counted(failed, 'failed request')}"] if failed else []
