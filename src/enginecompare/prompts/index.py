"""What a run records of its prompts: hashes and labels, never the text."""

from pydantic import JsonValue

from enginecompare.base.stored import Stored
from enginecompare.prompts.nonces import Nonces
from enginecompare.protocol.tasks import NoncePlace
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, RecordPath


class PromptsManifest(Artifact):
    """The built prompt set, which lies in the data folder."""

    format_name = "prompts"

    fingerprint: str
    """This is a hash of all that the prompts were built from."""
    counts: dict[str, str]
    warnings: list[str]
    selection: dict[str, list[JsonValue]] = {}
    """The ids of the records that each task selection took."""
    pools: dict[str, dict[str, int | str]]
    files: dict[str, str]
    """The hash of each file."""


class NonceRule(Stored):
    """How nonces are spelt, so that they keep a prompt's token count."""

    line_format: str
    joiner: str
    alphabet: str

    @classmethod
    def of(cls, nonces: Nonces) -> "NonceRule":
        return cls(line_format=nonces.line_format, joiner=nonces.joiner, alphabet=" ".join(nonces.alphabet))

    @property
    def nonces(self) -> Nonces:
        return Nonces(self.line_format, self.alphabet.split(), self.joiner)


class IndexedPrompt(Stored):
    """One prompt."""

    id: str
    content: str
    input_length: int | None = None
    """The length that it was filled to, if it was."""
    prompt_index: int
    prompt_tokens: int | None = None
    """With template and nonce; null where the tokenizer or the template is not known."""
    file: str = ""
    sha256: str = ""
    deviation: int | None = None
    """The prompt has this many tokens more than its declared length."""
    checker: str | None = None
    nonce_place: NoncePlace = "start"
    depth: float | None = None
    """How far into its context a recall task's fact stands, from 0 to 1."""


class PromptIndex(Artifact):
    """The prompts of one block."""

    format_name = "prompt-index"

    tokenizer: str | None
    chat_template: bool
    nonce: NonceRule
    cacheable_tokens: int | None
    """How many tokens of a cold prompt a cache may hold all the same."""
    cells: list[IndexedPrompt] = []
    """These prompts are filled up to a length."""
    prompts: list[IndexedPrompt] = []
    """These prompts are sent at their own length."""

    @property
    def entries(self) -> list[IndexedPrompt]:
        return self.cells + self.prompts


PROMPTS_MANIFEST = RecordPath(f"{layout.PROMPTS}/MANIFEST.json", PromptsManifest)
PROMPT_INDEX = RecordPath(f"{layout.PROMPTS}/<block>-index.json", PromptIndex)
