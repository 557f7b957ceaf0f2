"""For the tests of `ec verify`: a forger who edits a number and then repairs every hash and link."""

import hashlib
import json
import re

from support import TOY_BLOCK_L, TOY_BLOCK_T, TOY_PANEL

from enginecompare.blocks.precision.records import columns_bytes, read_columns
from enginecompare.runs.manifest import write_manifest
from enginecompare.workflow.verify import verify_run

WHOLE_STUDY = (
    TOY_PANEL
    + """passes = { fine = 2 }
[panels.pb]
kind = "reference"
teacher = "exact"
arms = ["fine", "rough"]
documents = ["texts"]
lengths = [64]
scored_rows = 24
reference_top_k = 32
[panels.q2]
kind = "pair"
arms = ["fine", "rough"]
passes = { fine = 2 }
documents = ["texts"]
lengths = [32]
scored_rows = 16
[[comparisons]]
baseline = "fine"
candidate = "rough"
measures = ["pa.kl", "pa.top1", "pb.kl", "t.decode"]
"""
    + TOY_BLOCK_T
    + """drift = { replicates = 1 }
cache_probe = { arms = ["fine"], document = "texts", lengths = [32], sends = 2, max_tokens = 2 }
"""
    + TOY_BLOCK_L
)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def change_json(path, place, change=lambda value: value + 1 if isinstance(value, int) else value * 1.00001 + 1e-8):
    """`place` is a path of keys and indexes, with slashes between."""
    content = holder = json.loads(path.read_text())
    *parents, last = place.split("/")
    for key in parents:
        holder = holder[int(key) if isinstance(holder, list) else key]
    key = int(last) if isinstance(holder, list) else last
    holder[key] = change(holder[key] if isinstance(holder, list) else holder.get(key))
    save_json(path, content)


def next_digit(text):
    """The text with the last digit of its first decimal number changed."""
    changed = re.sub(r"(\d\.\d*)(\d)", lambda found: f"{found[1]}{(int(found[2]) + 1) % 10}", text, count=1)
    assert changed != text
    return changed


def change_text(path, after):
    before, marker, rest = path.read_text().partition(after)
    path.write_text(before + marker + next_digit(rest))


def change_row(path, column, change):
    columns = {name: values.copy() for name, values in read_columns(path).items()}
    columns[column][3] = change(columns[column][3])
    path.write_bytes(columns_bytes(columns))


def repair(run):
    """Makes every link of provenance, and then the manifest, true again."""
    documents = {path: json.loads(path.read_text()) for path in run.rglob("*.json")}
    changed = True
    while changed:
        changed = False
        for path, document in documents.items():
            for link in document.get("provenance", {}).get("inputs", []):
                if (run / link["path"]).is_file() and link["sha256"] != (now := sha256(run / link["path"])):
                    if document.get("input_sha256") == link["sha256"]:
                        document["input_sha256"] = now
                    link["sha256"], changed = now, True
                    save_json(path, document)
    write_manifest(run)


def repaired(run, **options):
    """The verification of a run whose hashes and links have been repaired, and which they therefore cannot fail."""
    repair(run)
    result = verify_run(run, **{"deny": ()} | options)
    assert not [check.failures for check in result.checks if check.name in ("hashes", "provenance") and check.failures]
    return result


def names(result, *parts):
    """Whether one failure holds all these texts."""
    return any(all(part in failure for part in parts) for failure in result.failures)
