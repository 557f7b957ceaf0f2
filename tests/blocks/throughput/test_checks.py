import pytest
from serving_support import made_receipt

from enginecompare.blocks.throughput.findings import throughput_findings
from enginecompare.blocks.throughput.summary import ThroughputSummary
from enginecompare.compare.finding import Finding, NotRun

SLOWER = {"first": 0.2, "last": 2.0}


def both(**changes):
    return {"streams": [changes, changes]}


def audit(changes, repeat=None, repeated=True):
    """A with these changes, against a faultless B at half the speed."""
    receipts = {"A": made_receipt("A", **changes), "B": made_receipt("B", **both(**SLOWER))}
    repeats = receipts | {"A": made_receipt("A", **(repeat or changes))} if repeated else {}
    repeats = {label: [receipt] for label, receipt in repeats.items()}
    entries = list(throughput_findings(receipts, repeats, ThroughputSummary.of(receipts, repeats, [("A", "B")])))
    assert len({entry.id for entry in entries}) == len(entries)
    return {entry.id: entry for entry in entries}


def test_faultless_receipts_pass_every_check():
    assert audit({}) == {}


COUNTED = {"tokenizer": "toy", "prompt_tokens": 200, "completion_tokens": 9}
FAULTS = [
    ("t-pairing:A-vs-B", both(nonce="2"), {"nonce": 4, "seed": 0}),
    ("t-pairing:A-vs-B", both(seed=9), {"seed": 4}),
    ("t-pairing:A-vs-B", both(prompt_sha256="q"), {"prompt_sha256": 4}),
    ("t-pairing:A-vs-B", {"batch": {"length": 400}}, {"requests": 0}),
    ("t-settings:A-vs-B", {"temperature": 0.5}, {"settings": 1}),
    ("t-prompt-tokens:A", both(prompt_tokens=224), {"reported": 224, "expected": 200}),
    ("t-prompt-tokens:A-vs-B", both(prompt_tokens=224), {"A": 224, "B": 200}),
    ("t-telemetry:A", {"batch": {"telemetry": None}}, {"batches": 2}),
    ("t-telemetry-gaps:A", {"telemetry": {"samples": [{"t": 0}, {"t": 40}]}}, {"longest_s": 40}),
    ("t-throttling:A", {"gpu": {"throttled": ["power cap"]}}, {"share": 1}),
    ("t-foreign-gpu:A", {"gpu": {"foreign": [{"kind": "graphics", "used_mib": 300}]}}, {"used_mib": 300}),
    ("t-foreign-cpu:A", {"telemetry": {"foreign_cores": 0.9}}, {"cores": 0.9}),
    ("t-client:A", {"client": {"cpu_s": 0.95}}, {"core_share": 0.95}),
    ("t-client:A", {"client": {"lag_p99_s": 0.05}}, {"delay_s": 0.05}),
    ("t-interleaving:A", {"streams": [{"last": 2.0}, {"first": 1.0, "last": 1.5}]}, {"undisturbed": 18}),
    ("t-prefill-share:A", both(first=0.8), {"share": 0.8}),
    ("t-no-answer:A", both(content_chars=0, reasoning_chars=40), {"contents": 1}),
    ("t-no-answer:A", both(t_answer=None), {"contents": 1}),
    ("t-early-stops:A", {"streams": [{}, {"finish_reason": "stop", "tokens": 5}]}, {"share": 0.5}),
    ("t-think-tags:A", both(content_has_think_close=True), {"requests": 4}),
    ("t-probe:A", {"probe": {"lacks": ["seed: the field is refused"], "error": None}}, {"lacks": 1}),
    ("t-drafts:A-vs-B", {"telemetry": {"counters": {}}}, {"B": 0.5}),
    ("t-cached-cell:A", {"repeat": {"cached": 16}}, {"requests": 1}),
    ("t-cache:A", both(cached=21), {"cached_tokens": 21}),
    ("t-cache:A", both(cached=1) | {"cacheable_tokens": ...}, {"cached_tokens": 1}),
    ("t-cache:A-drift", both(cached=192), {"requests": 4}),
    ("t-output-limit:A", both(tokens=4), {"tokens": 4}),
    ("t-unfinished:A", both(finish_reason=None), {"requests": 4}),
    ("t-buffered:A", both(last=0.1001), {"requests": 4}),
    ("t-concurrency:A", {"streams": [{}, {"sent": 2, "first": 2.1, "last": 3}]}, {"open": 1, "level": 2}),
    ("t-queueing:A", {"streams": [{}, {"first": 1.1, "last": 2}]}, {"decoding": 1, "level": 2}),
    ("t-failures:A", {"streams": [{}, {"error": "HTTP 500: no"}]}, {"failed": 2}),
    ("t-retries:A", {"abandoned": [3]}, {"failed": 3}),
    ("t-incomplete:A", {"finished": ...}, {"batches": 2}),
    ("t-token-counts:A", both(usage=None), {"unknown": 4}),
    ("t-token-counts:A", both(usage=None, counted=COUNTED), {"requests": 4, "unknown": 0}),
]


OBJECTIONS = """
    t-settings:A-vs-B t-cache:A t-buffered:A t-prompt-tokens:A-vs-B t-foreign-cpu:A t-client:A t-early-stops:A
    t-output-limit:A t-unfinished:A t-failures:A t-retries:A t-cache:A-drift
""".split()  # noqa: SIM905


@pytest.mark.parametrize(("name", "changes", "figures"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_is_found_and_withholds_decisions_if_it_could_turn_one(name, changes, figures):
    finding = audit(changes)[name]
    assert (finding.severity == "objection") == (name in OBJECTIONS)
    assert {key: finding.figures[key] for key in figures} == pytest.approx(figures)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("t-cache:A", both(cached=20)),
        ("t-cache:A", both(cached=40) | {"cacheable_tokens": None}),
        ("t-output-limit:A", both(usage=None, counted=COUNTED)),
        ("t-interleaving:A", {"streams": [{}, {"first": 1.1, "last": 1.2}]}),
        ("t-foreign-cpu:A", {"telemetry": {"foreign_cores": 0.9, "cores": 64}}),
    ],
)
def test_what_only_resembles_a_fault_gives_none(name, changes):
    assert name not in audit(changes)


def test_different_draft_acceptance_is_a_caveat():
    counts = {"drafts": 10, "draft_tokens": 30, "accepted_tokens": 24}
    counters = {f"vllm:spec_decode_num_{name}_total": value for name, value in counts.items()}
    assert audit({"telemetry": {"counters": counters}})["t-drafts:A-vs-B"].figures == {"A": 0.8, "B": 0.5}


def test_a_retry_without_failures_is_a_note():
    assert audit({"batch": {"retried": True}})["t-retries:A"].severity == "note"


def test_without_a_drift_repeat_the_noise_is_unknown():
    found = audit({}, repeated=False)
    assert isinstance(found["t-no-drift:A-vs-B"], Finding) and isinstance(found["t-noise:A-vs-B"], NotRun)


def test_a_ratio_that_a_repeat_could_have_given_is_noise():
    found = audit({}, repeat=both(first=0.1, last=2.8))["t-noise:A-vs-B"]
    assert found.figures["decode"] == pytest.approx(0.5) and "ttft" not in found.figures


def test_what_was_not_recorded_is_not_run_rather_than_passed():
    bare = both(cached=None) | {"repeat": {"cached": None}, "batch": {"telemetry": None, "client": []}, "probe": ...}
    not_run = {name for name, entry in audit(bare).items() if isinstance(entry, NotRun)}
    checks = "cache", "cached-cell", "probe", "throttling", "foreign-gpu", "foreign-cpu", "client"
    assert not_run == {f"t-{check}:A" for check in checks} | {"t-cache:A-drift"}
