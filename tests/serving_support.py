"""Block T in tests: a toy study that is built once, and the real command against a scripted server."""

import atexit
import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from support import Ec, Result, prepared, read

from enginecompare.blocks.throughput.records import GridReceipt

GRID = """
[block_t]
arms = ["fine", "rough"]
lengths = [200, 256]
levels = [1, 4]
replicates = 2
max_tokens = 8
contents.prose = { tasks = ["short"], context = "texts" }
warmup = { length = 200, content = "prose", level = 2 }
cached = { length = 256, content = "prose", requests = 3 }
drift = { lengths = [200], replicates = 1 }
cache_probe = { arms = ["fine"], document = "texts", lengths = [32, 128], sends = 2, max_tokens = 2 }
[sampling]
thinking = true
"""
GRID_REQUESTS = 2 + 2 * 2 * (2 + 4) + 3


@cache
def _built_study():
    folder = Path(tempfile.mkdtemp(prefix="ec-block-t-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    prepared(Ec(folder), GRID)
    return folder


def with_grid(ec):
    """Gives `ec` a copy of a run of GRID whose prompts are built."""
    shutil.copytree(_built_study(), ec.folder, dirs_exist_ok=True)
    origin = ec.data / "origin.json"
    origin.write_text(json.dumps(read(origin) | {"protocol": str(ec.folder / "study")}))
    return ec


def one_group(streams):
    """Flags for a single group of requests, and nothing else."""
    return ["--lengths", 200, "--levels", streams, "--replicates", 1, "--no-warmup", "--no-cached", "--no-probe"]


@dataclass
class Measured:
    result: Result
    receipt: dict
    data: Path

    def words_of(self, request):
        return (self.data / request["error_file"].removeprefix("<data>/")).read_text()

    @property
    def requests(self):
        return [r for batch in self.receipt["batches"] for group in batch["groups"] for r in group]

    @property
    def findings(self):
        return {finding["id"]: finding for finding in self.result.json["findings"]}


def measure(ec, url, *flags, label="A", **options):
    result = ec("block-t", "--base-url", url, "--label", label, "--json", *flags, **options)
    return Measured(result, read(ec.run / "t" / f"{label}-block-t.json"), ec.data)


def made_request(stream=0, sent=0.0, first=0.1, last=1.0, prompt_tokens=200, tokens=10, cached=0, **changes):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    return {
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
        "finish_reason": "length", "error": None, "chunks": 10, "content_chars": 40, "reasoning_chars": 0,
        "t_send": sent, "t_first": first, "t_last": last, "t_end": last,
        "stream": stream, "seed": stream, "nonce": "1", "prompt_sha256": "p", "expected_prompt_tokens": 200,
    } | changes  # fmt: skip


def made_receipt(
    label="A", streams=({}, {}), repeat=None, batch=(), gpu=(), telemetry=(), client=(), abandoned=(), **top
):
    """A faultless receipt of two replicates and a cached cell, but for what the arguments change in each part."""
    sample = {"gpus": [{"throttled": [], "foreign": []} | dict(gpu)]}
    counters = {"drafts": 10, "draft_tokens": 30, "accepted_tokens": 15}
    watched = {
        "interval_s": 5, "seconds": 1, "cores": 2, "foreign_cores": 0.0,
        "samples": [sample | {"t": 0}, sample | {"t": 1}],
        "counters": {f"vllm:spec_decode_num_{name}_total": value for name, value in counters.items()},
    } | dict(telemetry)  # fmt: skip
    lag = {"lag_p99_s": 0.001, "release_spread_s": 0.001, "cpu_s": 0.1, "wall_s": 1} | dict(client)

    unsummarised = {"requests": 0, "errors": 0, "finish_reasons": []}

    def made_batch(kind, rep, requests):
        head = {"kind": kind, "rep": rep, "length": 200, "content": "prose", "level": len(requests)}
        body = {"groups": [requests], "summary": unsummarised, "telemetry": watched, "client": [lag]}
        return head | body | dict(batch)

    group = [made_request(stream, **changes) for stream, changes in enumerate(streams)]
    batches = [made_batch("measured", rep, group) for rep in range(2)]
    batches.append(made_batch("cached", 0, [made_request(**(repeat or {"cached": 192}))]))
    stored = {
        "label": label, "block": "T", "max_tokens": 10, "cacheable_tokens": 20, "finished": "then",
        "probe": {"lacks": [], "error": None}, "batches": batches,
    } | top  # fmt: skip
    stored["abandoned"] = [made_batch("measured", 0, [made_request(error="lost")] * lost) for lost in abandoned]
    receipt = GridReceipt.model_validate({name: value for name, value in stored.items() if value is not ...})
    for one in receipt.batches + receipt.abandoned:
        one.recompute(is_ours=False)
    return receipt
