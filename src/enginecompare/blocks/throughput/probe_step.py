"""`ec block-t --cache-probe`: the prefix-cache probe."""

from collections.abc import Generator

from enginecompare.base.console import progress
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import timestamp
from enginecompare.blocks.step import Measuring, Use
from enginecompare.blocks.tally import Tally
from enginecompare.blocks.throughput.cache_probe import probe_length
from enginecompare.blocks.throughput.plan import ProbePlan
from enginecompare.blocks.throughput.prompts import CACHE_PROBE_TEXT
from enginecompare.blocks.throughput.receipt import CACHE_PROBE, CacheProbeRecord
from enginecompare.client.connection import connect
from enginecompare.client.request import failed_requests
from enginecompare.client.targets import Target
from enginecompare.engines.arms import awaits_sources, require_sources
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import built, checked_file
from enginecompare.runs.afresh import Attic
from enginecompare.runs.redo import refuse_stale
from enginecompare.runs.run import Run


class CacheProbeStep(Measuring):
    def __init__(self, run: Run, target: Target) -> None:
        if not (run.protocol.block_t and run.protocol.block_t.cache_probe):
            raise InputError("This protocol declares no cache probe: add [block_t.cache_probe].")
        self.run, self.plan = run, ProbePlan(run, target.checked(run))
        self.target = self.plan.target
        self.uses = Use(self.target.label, self.target.capture)
        self.command, self.spec = self.plan.command, self.plan.spec
        self.name = self.target.receipt_name(CACHE_PROBE.path(self.target.label))

    def record(self) -> CacheProbeRecord | None:
        return self.run.read(self.name, CacheProbeRecord)

    def tallies(self) -> list[Tally]:
        return [self.plan.tally(None if awaits_sources(self.run, self.target.label) else self.record())]

    @property
    def chosen_items(self) -> list[str]:
        return [str(self.name), self.plan.fingerprint]

    def discard(self, attic: Attic) -> None:
        if self.record():
            attic.keep_copy(self.name)
            (self.run.folder / self.name).unlink()

    def work(self) -> Generator[str, None, None]:
        run, target = self.run, self.target
        require_sources(run, target.label)
        tally = self.plan.tally(self.record())
        refuse_stale(target.redo, f"The cache probe of {target.label}", ["it"] if tally.unusable else [])
        if tally.is_whole and not target.redo.covers(failed=tally.failed > 0):
            return
        text = checked_file(run, CACHE_PROBE_TEXT, self.plan.text_sha256).read_text(encoding="utf-8")
        nonces = built(run, PROMPT_INDEX, "t").nonce.nonces
        with run.step("block-t"), connect(run, target, {}) as connection:
            salt, lengths = f"{run.uid}:T:cache-probe:{connection.attempts.next('T/cache-probe')}", []
            identity, launch = connection.identity, connection.launch.state.record
            with progress(f"Cache probe, {target.label}", sum(self.spec.lengths)) as advance:
                for length in self.spec.lengths:
                    prompt = nonces.prepend(nonces.nonce(salt, length), text)
                    lengths.append(probe_length(connection, self.spec, prompt, length))
                    advance(length)
            record = CacheProbeRecord(
                label=target.label,
                fingerprint=self.plan.fingerprint,
                finished=timestamp(),
                launch=launch,
                identity=identity,
                lengths=lengths,
            )
            run.write(self.name, record, run.inputs(*filter(None, [launch])))
        yield "the probe"

    def failures(self) -> list[str]:
        record = self.record()
        return failed_requests(self.command, [send for send in record.requests if send.failed] if record else [])
