"""Chat templates render as they do in transformers."""

import json

import pytest
from support import needs_cpu_extra, write_toy_tokenizer

from enginecompare.prompts.tokenizer import ModelTokenizer

MESSAGE = "{{ messages[0].content }}"
TEMPLATES = {
    "{% generation %}<u>{% endgeneration %}" + MESSAGE: ("<u>", ""),
    "{% if tools is not none %}tools{% endif %}{% if documents is none %}<u>{% endif %}" + MESSAGE: ("<u>", ""),
    "{% for n in [1, 2] %}\n  {{ n }}{% break %}\n{% endfor %}\n" + MESSAGE: ("  1", ""),
    MESSAGE + "{{ {'a': '<é>'} | tojson }}{% if add_generation_prompt %}<a>{% endif %}": ("", '{"a": "<é>"}<a>'),
}


@pytest.fixture
def folder(tmp_path):
    write_toy_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(("template", "frame"), TEMPLATES.items())
def test_a_template_frames_a_message(folder, template, frame):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert ModelTokenizer("m", folder).chat_frame(None) == frame


@needs_cpu_extra
def test_transformers_frames_it_alike(folder):
    from transformers import PreTrainedTokenizerFast

    theirs, chat = (
        PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")),
        [{"role": "user", "content": "Hi"}],
    )
    for template, frame in TEMPLATES.items():
        rendered = theirs.apply_chat_template(chat, chat_template=template, tokenize=False, add_generation_prompt=True)
        assert rendered == "Hi".join(frame)
