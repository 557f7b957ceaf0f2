"""Which tokens a reply was made of."""

import json
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import needs_shared, recorded_exchange
from tokenizers import Tokenizer, decoders, models, normalizers
from toy_model import toy_tokenizer, write_tokenizer

from enginecompare.blocks.generated.measures import TOP_KL, difference
from enginecompare.blocks.generated.records import Regrets, ReplyScore, SavedReply, Signs
from enginecompare.blocks.generated.regret import Speller, _loop_onset, top_kl
from enginecompare.client.reply import Reply
from enginecompare.prompts.tokenizer import ModelTokenizer

TEXT = st.text(st.sampled_from([*" \nbalkin.é中🙂"]), min_size=1, max_size=30)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("toy") / "tokenizer")
    return Speller(ModelTokenizer("toy", folder))


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    """As Llama 2's: a space before any text, and a token for each byte."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁balThe", "ba", "▁ba", "Th", "The", "▁The"]
    merges = [("b", "a"), ("▁", "ba"), ("T", "h"), ("Th", "e"), ("▁", "The")]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str((folder := tmp_path_factory.mktemp("pieces")) / "tokenizer.json"))
    return Speller(ModelTokenizer("pieces", folder))


@given(text=TEXT, place=st.integers(0, 29))
def test_every_split_spells_its_text(byte_level, sentence_piece, text, place):
    for speller in (byte_level, sentence_piece):
        tokens = speller.split(text)
        assert speller.text(tokens) in (text, f" {text}")
        place %= len(tokens)
        others = {token: speller.with_token(tokens, place, token) for token in range(len(speller.pieces))}
        assert others[tokens[place]] == tokens
        for token, other in others.items():
            if other:
                assert other[: place + 1] == [*tokens[:place], token]
                assert speller.text(other).lstrip(" ") == text.lstrip(" ")


def test_a_first_token_may_have_or_lack_its_space(sentence_piece):
    the, with_space = (sentence_piece.pieces.index(piece) for piece in (b"The", b" The"))
    assert sentence_piece.split("The ba")[0] == with_space
    assert sentence_piece.text(sentence_piece.with_token(sentence_piece.split("The ba"), 0, the)) == "The ba"


def reply_of(content, chunks=(), **fields):
    empty = {"reasoning": "", "has_tool_call": False, "logprobs": [], "token_ids": []}
    return SavedReply(day=date(2026, 1, 1), content=content, chunks=chunks, **empty | fields)


def test_evidence_counts_only_if_it_spells_the_text_and_agrees_with_usage(byte_level):
    ids = toy_tokenizer().encode(" bal kin").ids
    end = toy_tokenizer().token_to_id("<s>")
    assert byte_level.known_tokens(reply_of("bal kin", token_ids=[*ids, end]), 3) == ("ids", ids)
    assert byte_level.known_tokens(reply_of(" bal kin", [" bal", " kin"], token_ids=ids[::-1]), 3) == ("chunks", ids)
    assert byte_level.known_tokens(reply_of(" bal kin", token_ids=[ids[0], 10**6]), 2) is None
    assert byte_level.known_tokens(reply_of(" bal kin", [" bal", " kin"]), 4) is None
    assert byte_level.known_tokens(reply_of(" bal kin", [" bal", " kin"]), None) is None
    assert byte_level.text(byte_level.split(" bal\ufffd kin")) == " bal"


@needs_shared
@pytest.mark.parametrize(
    "server, ids, pieces",
    [
        ("llama-server", [504, 3575], [b"The", b" capital"]),
        ("ollama", [None, None], [b"The", b" capital"]),
        ("llama-cpp-python", [None, None], [b"The", b" capital"]),
        ("mlx-lm", [], []),
        ("transformers", [], []),
    ],
)
def test_the_log_probs_of_real_servers_are_read(server, ids, pieces):
    reply = Reply()
    for line in recorded_exchange(f"{server}-chat-logprobs-stream")[1].splitlines():
        if line.startswith("data: "):
            reply.take(line[6:].encode(), 0)
    saved = SavedReply.model_validate(
        json.loads(SavedReply.of(reply, date.today(), has_ended=False, prompt=None).model_dump_json(by_alias=True))
    )
    assert saved.content == "The capital"
    assert [(entry.id, entry.piece) for entry in saved.logprobs] == list(zip(ids, pieces, strict=True))
    assert all(len(entry.top_logprobs) == 2 for entry in saved.logprobs)


def test_a_loop_is_cut_after_its_first_copy():
    assert _loop_onset([*range(10), *[20, 21, 22] * 9]) == 13
    assert _loop_onset([*range(10), *[20, 21, 22] * 3]) is None


def test_the_end_token_has_no_log_probs_and_does_not_dilute_top_kl():
    with_end = Regrets(tokens=3, regret=0, blunders=0, blunder_regret=0)
    sent = Signs(**dict.fromkeys(Signs.model_fields, 0) | {"tokens": 2})
    score = ReplyScore(arm="a", key="alone-p0", fingerprint="", known=with_end, signs=sent, top_kl=0.6)
    assert difference(TOP_KL, None, dict.fromkeys(range(8), score)).estimate == pytest.approx(0.3)


def test_top_kl_of_equal_rows_is_zero_and_a_token_that_the_teacher_lacks_joins_the_rest():
    assert top_kl({1: -0.5, 2: -1.5, 3: -3}, {1: -0.5, 2: -1.5}) == 0
    assert top_kl({1: -0.5}, {1: -0.5, 9: -1.0}) == 0
