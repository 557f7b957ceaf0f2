"""`ec build-prompts` on a small study that uses each of the real one's rules."""

import hashlib
import json
import random
import shlex
import struct

import jsonschema
import pytest
from support import TOY_BLOCK_T, TOY_PANEL, Ec, edit, read, toy_study, toy_text
from tokenizers import Tokenizer, processors

from enginecompare.protocol.toml_file import parse_toml

pytestmark = pytest.mark.thorough

STUDY = """
sources.files = { kind = "local", path = "files" }
pools.code = { source = "files", include = ["pkg/**/*.py"], min_bytes = 200, header = "Licence: free", seed = 261001 }
documents.book = { source = "files", files = ["book.txt"], skip_chars = 20 }
documents.c0 = { kind = "code", pool = "code", tokens = 600 }
documents.c1 = { kind = "code", pool = "code", tokens = 1500 }

[panels.q2]
kind = "pair"
arms = ["fine", "rough"]
documents = ["book", "c0"]
lengths = [256, 512]
scored_rows = 8

[tasks.l-prose]
source = "files"
file = "prose.jsonl"
order_by = "length"
order = "descending"
take = 4
check = "prose"

[tasks.t-prose]
source = "files"
file = "prose.jsonl"
at_least = { length = 1000 }
without = "l-prose"
seed = 261002
take = 4
expect = [1, 2, 3, 4]

[tasks.humaneval]
source = "files"
file = "humaneval.jsonl"
wrapper = "stage0/wrappers/humaneval.jinja"
id_field = "task_id"
order_by = "task_id"
order = "number"
seed = 261003
max_tokens = 896
take = 2

[tasks.mbpp]
source = "files"
file = "mbpp.jsonl"
wrapper = "stage0/wrappers/mbpp.jinja"
max_tokens = 896
take = 1

[tasks.maths]
source = "files"
file = "maths.jsonl"
wrapper = "stage0/wrappers/math.jinja"
where = { level = 5 }
solution_field = "solution"
check = "math"

[tasks.json]
file = "stage0/json/*.toml"
wrapper = "stage0/wrappers/json.jinja"
check = "json"

[block_t]
arms = ["fine"]
lengths = [1024]
levels = [1]
max_tokens = 8
contents.prose = { tasks = ["t-prose"], context = "book" }
contents.code = { tasks = ["humaneval", "mbpp"], context = "c1" }

[block_l]
arms = ["fine"]
contents = { prose.tasks = ["l-prose"], reasoning.tasks = ["maths"], json.tasks = ["json"] }
stages.L1 = { cap = 16 }
"""
BOOK = "Title\n\nand more front matter é\n\n\n" + toy_text(7)
ELIGIBLE = {
    f"pkg/{'sub/' * (n % 2)}m{n}.py": (
        f"# Licence: free\n{{{{ task }}}} {{x}} </think>\n{toy_text(n, 150)}!" + "\n" * (n % 3)
    )
    for n in range(40)
}
INELIGIBLE = {
    "pkg/small.py": b"# Licence: free\n",
    "pkg/late.py": b"\n" * 5 + b"# Licence: free" * 30,
    "pkg/latin.py": b"# Licence: free \xe9" * 30,
    "pkg/notes.txt": b"# Licence: free" * 30,
}
LENGTHS = [100] * 30 + [1000] * 26 + [10_000] * 3 + [12_000]
RECORDS = {
    "prose": [{"prompt": f"Write {index}.", "length": length} for index, length in enumerate(LENGTHS)],
    "humaneval": [{"task_id": f"HumanEval/{n}", "prompt": "def f():\n    pass\n"} for n in reversed(range(164))],
    "mbpp": [{"prompt": text, "test_list": ["assert one", "assert two"]} for text in ("#" * 900, "Sort it.")],
    "maths": [
        {"problem": "Add.", "level": level, "solution": f"$\\boxed{{{boxed}}}$", "answer": "7"}
        for level, boxed in ((4, 7), (5, 8), (5, 7))
    ],
}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def on_disk(text):
    return text.replace("\n", "\r\n").encode()


def fetched(ec, *change):
    protocol = toy_study(ec, STUDY)
    files = INELIGIBLE | {name: on_disk(text) for name, text in (ELIGIBLE | {"book.txt": BOOK}).items()}
    files |= {f"{name}.jsonl": "\n".join(map(json.dumps, records)).encode() for name, records in RECORDS.items()}
    for name, data in files.items():
        path = protocol.parent / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    if change:
        edit(protocol, *change)
    ec("fetch", "--protocol", protocol)
    return ec


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    ec = fetched(Ec(tmp_path_factory.mktemp("build")))
    ec("build-prompts")
    tokenizer = Tokenizer.from_file(str(ec.folder / "study/tokenizer/tokenizer.json"))
    ec.encode = lambda text: tokenizer.encode(text, add_special_tokens=False)
    ec.prompts, ec.manifest = ec.data / "prompts", read(ec.run / "prompts/MANIFEST.json")
    return ec


def window_bytes(built, name, kind, text, origin):
    encoding = built.encode(text)
    end = encoding.offsets[255][1]
    used = {"text_end_char": end, "text_sha256": sha256(text[:end].encode()), "document_tokens": len(encoding.ids)}
    window = {"window_id": f"q2-{kind}-{name}-0256", "kind": kind, "length": 256, "tokens": encoding.ids[:256]}
    window |= {"rows": list(range(248, 256)), "source": origin | {"document": name} | used}
    window["tokenization"] = "raw text, add_special_tokens=False, no chat template, no BOS"
    return json.dumps(window, separators=(",", ":")).encode() + b"\n"


def test_a_prose_window_has_the_studys_bytes(built):
    start = BOOK.index("é") + 4
    origin = {"file": "files/book.txt", "sha256": sha256(on_disk(BOOK)), "start_char": start}
    expected = window_bytes(
        built, "book", "prose", BOOK[start:], origin | {"chars_after_crlf_normalization": len(BOOK)}
    )
    assert (built.prompts / "q2/q2-prose-book-0256.json").read_bytes() == expected


def test_code_documents_take_eligible_files_in_shuffled_turn(built):
    order = sorted(ELIGIBLE)
    assert built.manifest["pools"]["code"]["eligible_list_sha256"] == sha256("\n".join(order).encode())
    random.Random(261001).shuffle(order)
    pieces = []
    while sum(len(built.encode(piece).ids) for piece in pieces) < 600 + 512:
        path = order[len(pieces)]
        pieces.append(
            f"# ===== file: {path} =====\n{ELIGIBLE[path]}" + "\n" * (not ELIGIBLE[path].endswith("\n")) + "\n"
        )
    files = [{"path": path, "sha256": sha256(on_disk(ELIGIBLE[path]))} for path in order[: len(pieces)]]
    expected = window_bytes(built, "c0", "code", "".join(pieces), {"files": files, "first_file_index_in_order": 0})
    assert (built.prompts / "q2/q2-code-c0-0256.json").read_bytes() == expected
    next_document = read(built.prompts / "T/code/001k/p0.json")["messages"][0]["content"]
    assert f"]\n# ===== file: {order[len(pieces)]} =====\n# Licence: free\n{{{{ task }}}} {{x}}" in next_document


def test_selections_follow_the_studys_draws(built):
    selection = built.manifest["selection"]
    assert (selection["l-prose"], selection["t-prose"]) == ([59, 56, 57, 58], [47, 46, 31, 55])
    assert selection["humaneval"] == ["HumanEval/129", "HumanEval/49"]
    assert (selection["mbpp"], selection["maths"]) == ([1], [2])


def test_an_unexpected_selection_and_think_tags_are_reported(built):
    warnings = "\n".join(built.manifest["warnings"])
    assert "expects [1, 2, 3, 4]" in warnings and "T-code-001k-p0 holds </think>" in warnings


def test_a_prompts_length_counts_everything_that_the_engine_sees(built):
    for cell in read(built.run / "prompts/t-index.json")["cells"]:
        message = read(built.prompts / cell["file"])["messages"][0]["content"]
        tokens = len(built.encode(f"<u>918273645546.\n{message}<a>").ids)
        assert tokens == cell["prompt_tokens"] == 1024 + cell["deviation"] and -2 <= cell["deviation"] <= 0


def test_json_tasks_ask_for_records_that_their_schema_describes(built):
    authored = parse_toml((built.run / "protocol/stage0/json/long-output.toml").read_bytes(), "tasks")
    example = json.loads(authored["example"])
    per_record = 2 + len(built.encode(json.dumps(example)).ids)
    counts = [10 * round(task["cap"] * task["fraction"] / per_record / 10) for task in authored["record"]] + [40] * 4
    for index, count in enumerate(counts):
        prompt = read(built.prompts / f"L/json/p{index}.json")
        schema = prompt["checker"]["schema"]
        assert prompt["checker"]["n"] == count and f"exactly {count} product" in prompt["messages"][0]["content"]
        categories = schema["properties"]["category"]["enum"]
        jsonschema.validate(example | {"category": categories[0]}, schema)
        assert (len(set(categories)), len(schema["required"])) == (8, 9)


def test_a_rebuild_elsewhere_is_identical_to_the_byte(built, ec):
    fetched(ec)("build-prompts", env={"PYTHONHASHSEED": "7"})
    for name in built.manifest["files"]:
        assert (ec.data / "prompts" / name).read_bytes() == (built.prompts / name).read_bytes()
    for name in ("t-index.json", "l-index.json", "MANIFEST.json"):
        assert (ec.run / "prompts" / name).read_bytes() == (built.run / "prompts" / name).read_bytes()


def test_expected_hashes_are_compared(built, ec):
    path = built.prompts / "q2/q2-prose-book-0256.json"
    tokens = sha256(struct.pack("<256I", *read(path)["tokens"]))
    files = f'"{path.name}" = "{sha256(path.read_bytes())}", "q2-code-c0-0256.json" = "{"0" * 64}"'
    pins = f'scored_rows = 8\ntokens_sha256.{path.stem} = "{tokens}"\nfile_sha256 = {{ {files} }}'
    warnings = fetched(ec, "scored_rows = 8", pins)("build-prompts").err
    assert "q2-code-c0-0256.json does not have the hash" in warnings and path.name not in warnings


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("scored_rows = 8", f'tokens_sha256.q2-prose-book-0256 = "{"0" * 64}"', "do not have the pinned hash"),
        ("seed = 261001", f'seed = 1, list_sha256 = "{"0" * 64}"', "are not the pinned ones"),
        ("tokens = 1500", "tokens = 150000", "runs out of files"),
        ("lengths = [256, 512]", "lengths = [99999]", "Too short"),
    ],
)
def test_a_set_that_cannot_be_the_protocols_is_refused(ec, old, new, problem):
    assert problem in fetched(ec, old, new)("build-prompts", status=2).err


def test_windows_open_with_the_tokenizers_bos_unless_a_panel_declines(ec):
    pair = '[panels.q2]\nkind = "pair"\narms = ["fine", "rough"]\ndocuments = ["texts"]\nlengths = [48]\n'
    protocol = toy_study(ec, TOY_PANEL, "windows = 2\n", pair, '[panels.bare]\nlike = "pa"\nbos = false\n', documents=1)
    file = str(protocol.parent / "tokenizer" / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    text, bos = tokenizer.encode(toy_text(1)).ids, tokenizer.token_to_id("<u>")
    marks = [(mark, tokenizer.token_to_id(mark)) for mark in ("<u>", "<a>")]
    tokenizer.post_processor = processors.TemplateProcessing(single="<u> $A <a>", special_tokens=marks)
    tokenizer.save(file)
    ec("fetch", "--protocol", protocol)
    ec("build-prompts")

    def tokens(panel):
        return [window["tokens"] for window in read(ec.data / f"prompts/plans/{panel}.cuteafd-plan.json")["windows"]]

    assert tokens("pa") == [[bos, *text[:47]], [bos, *text[47:94]]]
    assert tokens("q2") == [[bos, *text[:47]]]
    assert tokens("bare") == [text[:48], text[48:96]]


def test_the_commands_that_an_early_block_t_names_get_it_its_prompts(ec):
    where = "--run", "my run"
    advice = ec("block-t", "fine", "--protocol", toy_study(ec, TOY_BLOCK_T), *where, status=2).err.partition("Next: ")[
        2
    ]
    for command in advice.split(" && "):
        ec(*shlex.split(command)[1:])
    ec("block-t", "fine", *where)


def test_a_damaged_prompt_is_built_again(ec):
    ec("fetch", "--protocol", toy_study(ec, TOY_BLOCK_T))
    ec("build-prompts")
    path = ec.data / "prompts/T/prose/0256/p0.json"
    original = path.read_bytes()
    path.write_text("{}")
    ec("build-prompts")
    assert path.read_bytes() == original
