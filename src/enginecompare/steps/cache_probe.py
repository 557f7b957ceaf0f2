"""`ec block-t --cache-probe`: the prefix-cache probe."""

from enginecompare.base.console import progress
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json, timestamp
from enginecompare.prompts.nonces import Nonces
from enginecompare.prompts.prompt_set import built, checked_file
from enginecompare.protocol.blocks import CacheProbe
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.serving.cache_probe import probe_length
from enginecompare.steps.build_prompts import CACHE_PROBE_TEXT, require_prompts
from enginecompare.steps.redo import Redo, refuse_stale
from enginecompare.steps.targets import Target, connect, next_attempt


class CacheProbeStep:
    def __init__(self, run: Run, target: Target) -> None:
        if not (run.protocol.block_t and run.protocol.block_t.cache_probe):
            raise InputError("This protocol declares no cache probe: add [block_t.cache_probe].")
        self.run, self.target = run, target.checked(run)
        self.spec: CacheProbe = run.protocol.block_t.cache_probe
        self.name = self.target.receipt_name(layout.cache_probe(self.target.label))

    def plan(self) -> Json:
        return {
            "label": self.target.label,
            "lengths": self.spec.lengths,
            "requests": len(self.spec.lengths) * self.spec.sends,
        }

    def _text_sha256(self) -> str:
        return str(built(self.run, layout.PROMPTS, "prompts")["files"][CACHE_PROBE_TEXT])

    def _fingerprint(self) -> str:
        return fingerprint(
            self.target.fingerprint(self.run), self.spec.declared("lengths", "sends", "max_tokens"), self._text_sha256()
        )

    def state(self) -> str:
        earlier = self.run.read(self.name, "cache-probe")
        return "to do" if earlier is None else "done" if earlier["fingerprint"] == self._fingerprint() else "stale"

    def measure(self) -> Json:
        run, target = self.run, self.target
        require_prompts(run)
        refuse_stale(target.redo, f"The cache probe of {target.label}", ["it"] * (self.state() == "stale"))
        if self.state() != "done" or target.redo is Redo.ALL:
            text = checked_file(run, CACHE_PROBE_TEXT, self._text_sha256()).read_text(encoding="utf-8")
            nonces = Nonces.described(built(run, layout.prompt_index("t"), "prompt-index")["nonce"])
            with run.step("block-t"), connect(run, target, {}) as connection:
                salt, lengths = f"{run.uid}:T:cache-probe:{next_attempt(run, connection, 'T/cache-probe')}", []
                with progress(f"Cache probe, {target.label}", sum(self.spec.lengths)) as advance:
                    for length in self.spec.lengths:
                        own_text = nonces.prepend(nonces.nonce(salt, length), text)
                        lengths.append(
                            probe_length(connection.conversation, self.spec, own_text, length, connection.telemetry)
                        )
                        advance(length)
                body = {
                    "label": target.label,
                    "fingerprint": self._fingerprint(),
                    "finished": timestamp(),
                    "lengths": lengths,
                }
                run.write(
                    self.name, "cache-probe", body, run.inputs(*filter(None, [connection.launch.state["record"]]))
                )
        return run.read(self.name, "cache-probe") or {}
