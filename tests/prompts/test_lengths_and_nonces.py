import random
from pathlib import Path

import pytest
import tokenizers
from support import toy_text, write_toy_tokenizer

from enginecompare.base.errors import InputError
from enginecompare.prompts.contexts import cut_context
from enginecompare.prompts.documents import Document
from enginecompare.prompts.nonces import choose_nonces
from enginecompare.prompts.records import Text
from enginecompare.prompts.tokenizer import ModelTokenizer

CODE = Path(random.__file__).read_text() + "é→𝄞 \n\n  " * 40
FRAME = "<u>", "<a>"


def trained(folder, text, pre_tokenizer):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    steps = [*pre_tokenizer, byte_level(add_prefix_space=False)]
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return ModelTokenizer("trained", folder)


def slow_cut(document, total, target):
    """The study's rule, with every probe counted in full."""
    text, end = CODE, document.tokenizer.encode(CODE).ends.tolist()

    def cut(k):
        return text[: end[k - 1]].rstrip() if k else ""

    low, high = 0, min(len(end), target)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if total(cut(middle)) <= target else (low, middle - 1)
    if total(cut(low)) == target:
        return cut(low)
    centre, first, last = end[low - 1] if low else 0, end[low - 65] if low > 65 else 0, end[min(low + 64, len(end) - 1)]
    for distance in range(last - first + 1):
        for trim in (str.rstrip, str):
            for offset in (centre + distance, centre - distance):
                if offset > 0 and first <= offset <= last and total(trim(text[:offset])) == target:
                    return trim(text[:offset])
    return cut(low)


@pytest.mark.thorough
def test_a_context_is_cut_where_a_plain_bisection_cuts_it(tmp_path):
    tokenizer = trained(tmp_path, CODE, [])
    document = Document("code", "code", Text.of(CODE), {}, tokenizer)

    def total(context):
        return tokenizer.count(f"Ignore this:\n{context}\n\nThe task.")

    targets = [*range(total(""), 60), *range(2400, 2430), 6000]
    cuts = [cut_context(document, total, target, "It") for target in targets]
    assert [cut.text for cut in cuts] == [slow_cut(document, total, target) for target in targets]
    assert all(total(cut.text) == cut.tokens for cut in cuts)
    assert sum(cut.tokens == target for cut, target in zip(cuts, targets, strict=True)) > 0.9 * len(targets)
    for target, problem in ((3, "without any context"), (10**6, "tokens of context")):
        with pytest.raises(InputError, match=problem):
            cut_context(document, total, target, "It")


def digits_split(folder):
    write_toy_tokenizer(folder / "toy")
    return ModelTokenizer("toy", folder / "toy")


def numbers():
    generator = random.Random(0)
    return toy_text(0) + " ".join(str(generator.randrange(10**6)) for _ in range(20_000))


def digits_in_threes(folder):
    return trained(folder, numbers(), [tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")])


def digits_merged(folder):
    return trained(folder, numbers(), [])


@pytest.mark.parametrize(("make", "joiner"), [(digits_split, ""), (digits_in_threes, ""), (digits_merged, "-")])
def test_nonces_differ_and_keep_the_token_count(tmp_path, make, joiner):
    tokenizer = make(tmp_path)
    nonces = choose_nonces(tokenizer, "{nonce}.", FRAME, 1)
    drawn = {nonces.nonce("salt", seed) for seed in range(1000)}
    counts = {
        tokenizer.count(FRAME[0] + nonces.prepend(nonce, "Oak") + FRAME[1]) for nonce in {*drawn, nonces.reference}
    }
    assert (len(drawn), len(counts), nonces.joiner) == (1000, 1, joiner)
    if make is digits_in_threes:
        assert nonces.alphabet == [f"{n:03d}" for n in range(1000) if tokenizer.count(f"{n:03d}") == 1]
