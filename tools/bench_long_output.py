"""How long the analysis of one reply takes, and how that grows with its length.

    python tools/bench_long_output.py

Beside it stands the time to tokenize the same reply, which no analysis can avoid.
"""

import random
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from enginecompare.blocks.long_output.analysis import analyse_reply
from enginecompare.blocks.long_output.records import ReplyText
from enginecompare.prompts.tokenizer import ModelTokenizer
from enginecompare.protocol.bundle import find_protocol, load_bundle
from enginecompare.protocol.stages import AnalysisSizes

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from constructed_replies import prose, with_slips

LENGTHS = (16_384, 131_072)


def demo_tokenizer():
    protocol = load_bundle(find_protocol("cpu-demo")).protocol
    source = protocol.sources[protocol.tokenizer]
    folder = snapshot_download(source.repo, revision=source.revision, allow_patterns=list(source.sha256))
    return ModelTokenizer(protocol.tokenizer, Path(folder))


def reply_of(text, tokenizer, tokens):
    """The start of the text, as a reply that came one token at a time."""
    ends = tokenizer.encode(text).ends[:tokens].tolist()
    sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    return ReplyText(text[: ends[-1]], "", [index / 100 for index in range(tokens)], sizes, "c" * tokens)


def cpu_seconds(work, *arguments):
    """The best of three."""
    times = []
    for _ in range(3):
        started = time.process_time()
        work(*arguments)
        times.append(time.process_time() - started)
    return min(times)


def main():
    tokenizer, rng = demo_tokenizer(), random.Random(0)
    texts = {
        "fresh": prose(rng, 8000),
        "exact loop": prose(rng, 100) + prose(rng, 5) * 2000,
        "near loop": prose(rng, 100) + with_slips(rng, prose(rng, 5) * 2000, 0.03),
    }
    print(f"{'reply':12}{'tokens':>9}{'analysis, s':>13}{'x tokenizing':>14}{'per token, x shortest':>23}")
    for name, text in texts.items():
        per_token = []
        for tokens in LENGTHS:
            reply = reply_of(text, tokenizer, tokens)
            seconds = cpu_seconds(analyse_reply, reply, None, tokens, tokenizer, AnalysisSizes())
            per_token.append(seconds / tokens)
            floor = cpu_seconds(tokenizer.encode, reply.content)
            print(f"{name:12}{tokens:9,}{seconds:13.2f}{seconds / floor:14.1f}{per_token[-1] / per_token[0]:23.2f}")


if __name__ == "__main__":
    main()
