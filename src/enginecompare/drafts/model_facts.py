"""What `ec init` needs to know of a model, from the Hub or from a folder."""

from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, read_object
from enginecompare.sources.hub import download_file, repository_listing
from enginecompare.sources.patterns import matching, visible_files
from enginecompare.sources.tokenizer_files import chat_template

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
WEIGHT_FILES = ("*.safetensors", "*.json", "*.txt", "*.jinja", "*.model")


@dataclass(frozen=True)
class ModelFacts:
    folder: Path | None
    """Of a local model."""
    repo: str
    revision: str
    files: list[str]
    config: Json
    has_chat_template: bool

    @property
    def context_tokens(self) -> int | None:
        return self.config.get("max_position_embeddings") or self.config.get("n_positions")

    @property
    def weights(self) -> float | None:
        """Of a dense transformer of this width and depth."""
        width, depth = (
            self.config.get(a) or self.config.get(b)
            for a, b in (("hidden_size", "n_embd"), ("num_hidden_layers", "n_layer"))
        )
        return 12.0 * width * width * depth + width * self.config.get("vocab_size", 0) if width and depth else None

    def patterns(self, wanted: tuple[str, ...]) -> list[str]:
        return [pattern for pattern in wanted if matching(self.files, [pattern])]


def examine_model(model: str) -> ModelFacts:
    """`model` is a folder, or a Hub id with an optional `@revision`."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        repo, revision, files, local = folder.resolve().name, "", visible_files(folder), folder
    elif model.startswith((".", "~", "/")) or model.count("/") > 1 or folder.is_file():
        raise InputError(
            f"{model} is not a folder. --model takes the folder or Hub id with the tokenizer; a GGUF file is an --arm."
        )
    else:
        repo, _, wanted = model.partition("@")
        listed = repository_listing(repo, "model", wanted or None)
        revision, files = listed.revision, list(listed.files)
        fetched = [
            download_file(repo, "model", revision, name)
            for name in matching(files, ("config.json", *TOKENIZER_FILES[1:]))
        ]
        local = fetched[0].parent if fetched else folder
    if "tokenizer.json" not in files:
        raise InputError(
            f"{model} has no tokenizer.json. Save its tokenizer in the fast format, with `save_pretrained`."
        )
    config = read_object(local / "config.json") if "config.json" in files else {}
    return ModelFacts(
        None if revision else folder,
        repo,
        revision,
        files,
        config.get("text_config", config),
        chat_template(local) is not None,
    )
