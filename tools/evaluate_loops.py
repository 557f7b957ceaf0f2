"""Hits and false alarms of our loop detector and the study's, on constructed and on real replies.

python tools/evaluate_loops.py
"""

import json
import sys
from pathlib import Path

from bench_long_output import demo_tokenizer

from enginecompare.protocol.blocks import Analysis
from enginecompare.protocol.bundle import find_protocol, load_bundle
from enginecompare.serving.reply_analysis import analyse_reply
from enginecompare.serving.reply_texts import ReplyText

TESTS = Path(__file__).parent.parent / "tests"
sys.path.insert(0, str(TESTS))
from constructed_replies import LOOPS, NOT_LOOPS, examples  # noqa: E402

EXAMPLES = 25


def report(name, replies, tokenizer, sizes):
    found = [
        analyse_reply(ReplyText(content, reasoning, [], [], ""), {}, tokenizer, sizes) for reasoning, content in replies
    ]
    ours = sum(bool(one["loop"]) for one in found)
    theirs = sum(one["study_detector"]["onset"] is not None for one in found)
    print(f"{name:36}{len(found):8}{ours:6}{theirs:7}")


def main():
    tokenizer = demo_tokenizer()
    print(f"{'flagged as a loop':36}{'replies':>8}{'ours':>6}{'study':>7}")
    for truth, kinds in (("loop", LOOPS), ("no loop", NOT_LOOPS)):
        for kind, make in kinds.items():
            report(f"{truth}: {kind}", examples(make, EXAMPLES), tokenizer, Analysis())
    real = [json.loads(line) for line in (TESTS / "data" / "smollm2-replies.jsonl").read_text().splitlines()]
    small = load_bundle(find_protocol("cpu-demo")).protocol.block_l.analysis
    for looped in (True, False):
        replies = [("", reply["text"]) for reply in real if reply["model_labelled_loop"] == looped]
        report(f"SmolLM2, {'loop' if looped else 'no loop'}", replies, tokenizer, small)


if __name__ == "__main__":
    main()
