"""Reading a run's built prompt set, checked against its indexes."""

from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json, parse_json
from enginecompare.base.windows import Window
from enginecompare.prompts.nonces import Nonces
from enginecompare.prompts.plans import labels_of, read_plan
from enginecompare.prompts.tokenizer import ModelTokenizer, Tokenizer
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import locate


@dataclass(frozen=True)
class Prompt:
    id: str
    content: str
    length: int | None
    index: int
    sha256: str
    message: str
    tokens: int | None
    """With template and nonce; None where the tokenizer or the template is not known."""
    checker: Json | None


@dataclass(frozen=True)
class BlockPrompts:
    prompts: list[Prompt]
    nonces: Nonces
    cacheable_tokens: int | None

    def of(self, content: str, length: int | None = None) -> list[Prompt]:
        return [prompt for prompt in self.prompts if (prompt.content, prompt.length) == (content, length)]


def prompts_folder(run: Run) -> Path:
    return run.data / "prompts"


def load_tokenizer(run: Run) -> Tokenizer:
    key = run.protocol.tokenizer
    return ModelTokenizer(key, locate(run, key).folder) if key else Tokenizer()


def built(run: Run, name: str, schema: str) -> Json:
    document = run.read(name, schema)
    if document is None:
        raise InputError(f"The prompts have not been built. Next: {run.command('build-prompts')}")
    return document


def checked_file(run: Run, name: str, sha256: str) -> Path:
    path = inside(prompts_folder(run), name)
    if not path.is_file() or sha256_bytes(path.read_bytes()) != sha256:
        state = "differs from its index" if path.is_file() else "is missing"
        raise InputError(f"The prompt file {path} {state}. Next: {run.command('build-prompts')}")
    return path


def load_windows(run: Run, panel: str) -> list[Window]:
    meta = built(run, layout.panel_plan(panel), "panel-plan")
    plan = meta["files"]["cuteafd-plan"]
    _, windows = read_plan(checked_file(run, plan["path"], plan["sha256"]))
    return [Window(w.id, w.tokens, w.rows, labels_of(entry)) for w, entry in zip(windows, meta["windows"], strict=True)]


def load_prompts(run: Run, block: str) -> BlockPrompts:
    index = built(run, layout.prompt_index(block), "prompt-index")
    prompts = []
    for entry in index["cells" if block == "t" else "prompts"]:
        path = checked_file(run, entry["file"], entry["sha256"])
        body = parse_json(path.read_text(), path)
        place = entry["id"], entry["content"], entry.get("input_length"), entry["prompt_index"]
        prompts.append(
            Prompt(*place, entry["sha256"], body["messages"][0]["content"], entry["prompt_tokens"], body.get("checker"))
        )
    return BlockPrompts(prompts, Nonces.described(index["nonce"]), index["cacheable_tokens"])
