"""Conversations in a panel: through the chat template, on the assistant's turns, by domain."""

import json

import pytest
from support import read, toy_text, write_toy_tokenizer
from tokenizers import Tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ '<a>' if m.role == 'assistant' else '<u>' }}THINK{{ m.content }}<u>\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
# As those of reasoning models, which keep the thoughts of only the last turn.
REWRITING = "{{ 'thought' if loop.last and m.role == 'assistant' else '' }}"


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.thorough
def test_only_the_assistants_turns_are_scored(ec, thinks):
    write_toy_tokenizer(ec.folder / "model")
    (ec.folder / "model/chat_template.jinja").write_text(TEMPLATE.replace("THINK", REWRITING * thinks))
    turns = [[toy_text(10 * n + turn, 6).strip() for turn in range(4)] for n in range(10)]
    records = [
        {
            "category": "open qa" if n < 6 else "code",
            "conversations": [{"from": ("human", "gpt")[turn % 2], "value": text} for turn, text in enumerate(texts)],
        }
        for n, texts in enumerate(turns)
    ]
    (ec.folder / "chats.json").write_text(json.dumps([*records, {"conversations": [{"from": "human", "value": "Hi"}]}]))
    arms = "--teacher", "exact=toy:model", "--arm", "rough=toy:model --noise 0.4"
    (ec.folder / "model/model.safetensors").touch()
    said = ec("init", "study", "--model", "model", *arms, "--text", "chats.json", "--blocks", "q").out
    assert "Read 11 conversations" in said and "Left out: 1" in said and "code, open-qa" in said
    ec("run", "--protocol", "study")

    tokenizer = Tokenizer.from_file(str(ec.folder / "model/tokenizer.json"))
    windows = read(ec.data / "prompts/plans/pa.cuteafd-plan.json")["windows"]
    scored = {tokenizer.decode([one["tokens"][row + 1] for row in one["positions"]], False) for one in windows}
    between = "thought" if thinks else "<u>"
    assert scored == {f"{texts[1]}{between}{texts[3]}<u>" for texts in turns}
    [domains] = (one for one in read(ec.run / "tables/tables.json")["tables"] if one["id"] == "card-kinds")
    assert [[cell["text"] for cell in row[:2]] for row in domains["rows"]] == [["code", "4"], ["open-qa", "6"]]
    assert all(row[2]["value"] > 0 for row in domains["rows"])
    assert "only the assistant's turns are scored" in (ec.run / "CARD.md").read_text()
    assert "short-windows" not in (ec.run / "findings.json").read_text()
    ec("verify", "--deep", "--strict")
