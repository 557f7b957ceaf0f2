"""Records are held against the plan. The forger here repairs every hash and link, and then summarises again."""

import random
import shutil

import pytest
from support import TOY_BLOCK_L, TOY_BLOCK_T, prepared, read
from verify_support import change_json, repair, save_json

pytestmark = pytest.mark.thorough


def closing_line(whole, run):
    repair(run)
    whole("summarize", "--run", run, status=None)
    return whole("verify", run, status=None).out.splitlines()[-1]


def drop_replies(run):
    dropped = read(run / "l/rough-block-l.json")["stages"][1]["requests"][0]["request_id"]
    change_json(run / "l/rough-block-l.json", "stages/1/requests", lambda requests: requests[1:])
    change_json(
        run / "l/rough-analysis.json", "results", lambda all: [one for one in all if one["request_id"] != dropped]
    )


def drop_a_batch(run):
    change_json(run / "t/rough-block-t.json", "batches", lambda batches: batches[:-1])


def drop_a_request(run):
    def without_one(batch):
        summary = batch["summary"] | {"requests": 1, "completion_tokens": [8]}
        [[kept], _] = batch["groups"]
        for name, own in {"ttft_median_s": "ttft_s", "time_to_answer_median_s": "time_to_answer_s"}.items():
            summary[name] = kept[own]
        seconds = kept["t_last"] - kept["t_send"]
        summary |= {
            "prefill_tok_s_median": kept["prefill_tok_s"],
            "decode_tok_s_per_stream_median": kept["decode_tok_s"],
            "prompt_tokens": [kept["prompt_tokens"]],
            "aggregate_tok_s": 8 / seconds,
            "aggregate_prefill_tok_s": kept["prefill_tok_s"],
            "prefill_share": kept["ttft_s"] / seconds,
        }
        return batch | {"groups": [[kept]], "summary": summary}

    change_json(run / "t/rough-block-t.json", "batches/1", without_one)


def swap_receipts(run):
    paths = {arm: run / f"t/{arm}-block-t.json" for arm in ("fine", "rough")}
    fine, rough = map(read, paths.values())
    save_json(paths["fine"], rough | {"label": "fine"})
    save_json(paths["rough"], fine | {"label": "rough"})


def drop_the_drift_repeats(run):
    shutil.rmtree(run / "t/drift")


def mark_an_arm_unable(run):
    for path in run.glob("l/rough-*"):
        path.unlink()
    change_json(run / "unable.json", "unable/l", lambda _: {"rough": "it has no server"})


FORGERIES = {
    drop_replies: "Block L of rough lacks 1 of 4 replies",
    drop_a_batch: "Block T of rough lacks 1 of 4 batches",
    drop_a_request: "failure",
    swap_receipts: "failure",
    drop_the_drift_repeats: "the drift repeat of fine is not measured",
    mark_an_arm_unable: "rough is left out of Block L",
}


@pytest.mark.parametrize("forge", FORGERIES)
def test_what_was_taken_out_fails_or_is_named_in_the_closing_line(whole, run, forge):
    forge(run)
    assert FORGERIES[forge] in closing_line(whole, run)


def test_a_missing_batch_shows_in_the_status_the_summary_and_the_gate(whole, run):
    drop_a_batch(run)
    lacks = closing_line(whole, run).partition(": ")[2]
    assert lacks in (run / "SUMMARY.md").read_text() and "(unfinished)" in (run / "tables/headline.csv").read_text()
    assert "3 of 4 batches" in whole("status", "--run", run).out
    assert lacks in whole("gate", "--run", run, "--measures", "t.errors", status=4).out
    whole("verify", run, "--strict", status=4)


@pytest.mark.slow
def test_a_stage_that_never_ran_leaves_the_block_unfinished(ec):
    prepared(ec, TOY_BLOCK_L, "[margins]\nerrors = 0.99\nloops = 0.99\n")
    for arm in ("fine", "rough"):
        ec("block-l", arm, "--stages", "L1")
    assert "all stages" not in ec("summarize").out
    checks = ec("gate", "--baseline", "fine", "--candidate", "rough", "--json", status=4).json["checks"]
    assert all("lacks 2 of 4 replies" in check["reason"] for check in checks)
    assert "2 of 4 replies" in ec("status").out and "Block L of rough lacks 2" in ec("verify").out.splitlines()[-1]


@pytest.mark.slow
def test_batches_of_another_build_are_left_out_of_the_figures(ec):
    prepared(ec, TOY_BLOCK_T)
    ec("block-t", "fine")
    old = read(ec.run / "t/fine-block-t.json")["batches"][1]
    ec("block-t", "fine", "--redo", "all", env={"TOY_VERSION": "toy 2"})
    change_json(ec.run / "t/fine-block-t.json", "batches/1", lambda _: old)
    assert "Block T of fine has 1 stale" in closing_line(ec, ec.run)
    assert read(ec.run / "t/summary.json")["runs"]["fine"]["batches"] == 3


# Where the items of each kind of record lie, and the fields that say which item one is.
ITEMS = {
    "t/**/*-block-t.json": {
        "batches": ["kind", "rep", "level", "content"],
        "batches/*/groups/*": ["seed", "stream", "prompt_index"],
    },
    "t/*-cache-probe.json": {"lengths": ["length"], "lengths/*/sends": []},
    "l/*-block-l.json": {
        "stages": ["stage"],
        "stages/*/requests": ["stage", "prompt_index", "rep", "seed", "request_id"],
    },
    "l/*-analysis.json": {"results": ["request_id"]},
    "q/captures/*/*.json": {"windows": []},
    "q/*/*.scores.json": {"series": [], "windows": ["window_id"], "pairs": []},
}


def places(content, pattern):
    head, _, rest = pattern.partition("/")
    for key in range(len(content)) if head == "*" else [head]:
        yield from (f"{key}/{inner}" for inner in places(content[key], rest)) if rest else [str(key)]


def relabelled(item, fields, generator):
    if not fields:
        return item[::-1] if isinstance(item, list) else None
    field = generator.choice(fields)
    value = item[field]
    return item | {
        field: value + 1 if isinstance(value, int) else generator.choice(sorted({"L1", "L2", "measured"} - {value}))
    }


def tamper(run, generator):
    """Removes, duplicates or relabels one item, or one whole record. Returns what it did."""
    pattern, action = generator.choice(list(ITEMS)), generator.choice(["remove", "duplicate", "relabel"])
    path = generator.choice(sorted(run.glob(pattern)))
    content = read(path)
    if generator.random() < 0.15:
        if action == "relabel" and "label" in content:
            save_json(path, content | {"label": "fine" if content["label"] != "fine" else "rough"})
        elif action == "duplicate":
            shutil.copy(path, path.with_name(f"other-{path.name}"))
        else:
            path.unlink()
        return f"{action} {path.relative_to(run)}"
    where, fields = generator.choice(list(ITEMS[pattern].items()))
    place = generator.choice(list(places(content, where)))

    def change(items):
        if isinstance(items, dict):
            key, other = generator.sample(sorted(items), 2)
            changed = {
                "remove": {},
                "duplicate": {key: items[key], "w9": items[key]},
                "relabel": {other: items[key], key: items[other]},
            }
            return {name: item for name, item in items.items() if name != key} | changed[action]
        at = generator.randrange(len(items))
        other = relabelled(items[at], fields, generator) if action == "relabel" else None
        return items[:at] + ([items[at]] * 2 if action == "duplicate" else [other] if other else []) + items[at + 1 :]

    change_json(path, place, change)
    return f"{action} in {path.relative_to(run)}, {place}"


SEEDS = [
    0,
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16)),
    *(pytest.param(seed, marks=[pytest.mark.slow, pytest.mark.lengthy]) for seed in range(16, 60)),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_item_can_be_removed_duplicated_or_relabelled_for_a_plain_ok(whole, run, seed):
    done = tamper(run, random.Random(seed))
    assert not closing_line(whole, run).startswith("OK, digest"), done
