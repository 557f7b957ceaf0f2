"""Hits and false alarms of our loop detector and the study's, on constructed and on real replies.

python tools/evaluate_loops.py
"""

import json
import sys
from pathlib import Path

from bench_long_output import demo_tokenizer

from enginecompare.blocks.long_output.analysis import analyse_reply
from enginecompare.blocks.long_output.records import ReplyText
from enginecompare.protocol.bundle import find_protocol, load_bundle
from enginecompare.protocol.stages import AnalysisSizes

TESTS = Path(__file__).parent.parent / "tests"
sys.path.insert(0, str(TESTS))
from constructed_replies import LOOPS, NOT_LOOPS, examples  # noqa: E402

EXAMPLES = 25


def report(name, replies, tokenizer, sizes):
    analyses = [
        analyse_reply(ReplyText(content, reasoning, [], [], ""), None, None, tokenizer, sizes)
        for reasoning, content in replies
    ]
    ours = sum(bool(one.loop) for one in analyses)
    theirs = sum(one.study_detector.onset is not None for one in analyses)
    print(f"{name:36}{len(analyses):8}{ours:6}{theirs:7}")


def main():
    tokenizer = demo_tokenizer()
    print(f"{'flagged as a loop':36}{'replies':>8}{'ours':>6}{'study':>7}")
    for truth, kinds in (("loop", LOOPS), ("no loop", NOT_LOOPS)):
        for kind, make in kinds.items():
            report(f"{truth}: {kind}", examples(make, EXAMPLES), tokenizer, AnalysisSizes())
    real = [json.loads(line) for line in (TESTS / "data" / "smollm2-replies.jsonl").read_text().splitlines()]
    small = load_bundle(find_protocol("cpu-demo")).protocol.block_l.analysis
    for looped in (True, False):
        replies = [("", reply["text"]) for reply in real if reply["model_labelled_loop"] == looped]
        report(f"SmolLM2, {'loop' if looped else 'no loop'}", replies, tokenizer, small)


if __name__ == "__main__":
    main()
