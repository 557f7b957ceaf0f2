"""A stand-in for `cuteafd bench fidelity run`, which scores in plain numpy and shares nothing with ec's scorer.

It finds its reference in the Hub cache that STANDIN_HUB names. Its fault may be one of FAULTS.
"""

import argparse
import json
import os
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from faults import fault_in
from safetensors.numpy import load_file

FAULTS = {
    "disagree": "one record's KL is 1e-8 too large",
    "offline": "cannot download its reference",
    "missing": "reports a missing row",
    "other-tier": "runs the quick tier",
}


def _probe(url, spec):
    body = {"body": {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}, "spec": spec}
    headers = {"Authorization": f"Bearer {os.environ.get('CUTEAFD_API_KEY')}"}
    with build_opener(ProxyHandler({})).open(
        Request(f"{url}/v1/bench/probe", json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)


def _normalised(values):
    return values.astype(np.float64) - np.logaddexp.reduce(values.astype(np.float64))


def _records(window, reference, dump):
    for index, line in enumerate((dump / "manifest.jsonl").read_text().splitlines()):
        entry = json.loads(line)
        row, ids = _normalised(load_file(dump / entry["file"])["log_probs"]), reference["top_ids"][index]
        theirs = _normalised(np.append(reference["top_log_probs"][index], reference["tail_log_mass"][index]))
        ours = np.append(row[ids], np.logaddexp.reduce(np.delete(row, ids)))
        position, choice = entry["position"], int(row.argmax())
        yield {
            "window": window["id"],
            "block": window["block"],
            "bucket": window["bucket"],
            "role": window["roles"][position],
            "position": position,
            "agree": choice == int(ids[0]),
            "confident": bool(np.exp(theirs[0]) >= 0.5),
            "top3_contained": choice in ids[:3].tolist(),
            "agree_text": choice == window["tokens"][position],
            "finite": True,
            "kl": float((np.exp(theirs) * (theirs - ours)).sum()),
            "nll": float(-row[window["tokens"][position]]),
            "ref_nll": float(-reference["next_token_log_prob"][index]),
            "argmax": choice,
            "reference_argmax": int(ids[0]),
        }


def main(arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("--url", "--arm", "--dataset-config", "--dataset-revision", "--dump-dir", "--out"):
        parser.add_argument(name, required=True)
    parser.add_argument("--dataset", default="wrldsuksgo2mars/cuteafd-fidelity")
    parser.add_argument("--tier", default="quick")
    parser.add_argument("--score-path", default="decode")
    options = parser.parse_args(arguments)
    repository = Path(os.environ["STANDIN_HUB"], f"datasets--{options.dataset.replace('/', '--')}")
    fault = fault_in(repository)
    folder = repository / "snapshots" / options.dataset_revision / options.dataset_config
    if not folder.is_dir() or fault == "offline":
        print("Error: cannot download the reference set")
        return 1
    Path(options.dump_dir).mkdir()
    records = []
    for index, window in enumerate(json.loads((folder / "windows.json").read_text())["windows"]):
        dump = Path(options.dump_dir) / f"window-{index:03d}"
        spec = {"prompt_ids": window["tokens"], "score_from": window["score_from"], "score_path": options.score_path}
        reply = _probe(options.url, spec | {"cold": True, "no_speculation": True, "top_k": 32, "dump_rows": str(dump)})
        records += _records(window, load_file(folder / f"{window['id']}.safetensors"), dump)
    records[3]["kl"] += 1e-8 * (fault == "disagree")
    means = {name: float(np.mean([record[name] for record in records])) for name in ("kl", "nll", "ref_nll", "agree")}
    score = {"positions": len(records), "missing": int(fault == "missing"), "non_finite": 0, "top1": means.pop("agree")}
    run = {
        "schema": "cuteafd.fidelity.run/2",
        "arm": options.arm,
        "checkpoint": reply["server"]["model"],
        "tier": "quick" if fault == "other-tier" else options.tier,
        "path_shape": f"{options.score_path}-shaped",
        "kl_kind": "qualified-top1024-plus-tail",
        "engine": reply["probe"]["engine"],
        "settings": reply["server"],
        "score": score | means | {"records": records},
    }
    Path(options.out).write_text(json.dumps(run))
    expect = json.loads((folder / "manifest.json").read_text())["expect"]
    return 0 if means["kl"] <= expect["kl_max"] and score["top1"] >= expect["top1_min"] else 3
