"""What `ec init` needs to know of a model, from the Hub or from a folder."""

from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, read_object
from enginecompare.drafts.arm_forms import checkpoint_name
from enginecompare.sources.gguf_conversion import why_not_converted_here
from enginecompare.sources.gguf_header import is_gguf, read_gguf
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
    file: Path | None = None
    """Of a model that is a GGUF."""
    counted_weights: int | None = None

    @property
    def context_tokens(self) -> int | None:
        return self.config.get("max_position_embeddings") or self.config.get("n_positions")

    @property
    def weights(self) -> float | None:
        """Unless they were counted, those of a dense transformer of this width and depth."""
        if self.counted_weights:
            return self.counted_weights
        width, depth = (
            self.config.get(a) or self.config.get(b)
            for a, b in (("hidden_size", "n_embd"), ("num_hidden_layers", "n_layer"))
        )
        return 12.0 * width * width * depth + width * self.config.get("vocab_size", 0) if width and depth else None

    def patterns(self, wanted: tuple[str, ...]) -> list[str]:
        return [pattern for pattern in wanted if matching(self.files, [pattern])]

    def why_not_converted_here(self) -> str | None:
        """Why ec's own converter cannot make a GGUF of it, if it cannot."""
        name = TOKENIZER_FILES[0]
        path = self.folder / name if self.folder else download_file(self.repo, "model", self.revision, name)
        return why_not_converted_here(self.config, read_object(path))


def _of_gguf(path: Path) -> ModelFacts:
    header = read_gguf(path)
    if not header.vocab:
        raise InputError(f"{path} has no vocabulary, so it is no language model.")
    config = {"max_position_embeddings": header.of_the_model("context_length"), "vocab_size": header.vocab}
    name = str(header.values.get("general.name") or checkpoint_name(path))
    return ModelFacts(None, name, "", [], config, bool(header.chat_template), header.files[0], header.weights)


def examine_model(model: str) -> ModelFacts:
    """`model` is a GGUF file, a folder, or a Hub id with an optional `@revision`."""
    folder = Path(model).expanduser()
    if is_gguf(folder) and not folder.is_dir():
        return _of_gguf(folder)
    if folder.is_dir():
        repo, revision, files, local = folder.resolve().name, "", visible_files(folder), folder
    elif model.startswith((".", "~", "/")) or model.count("/") > 1 or folder.is_file():
        raise InputError(f"{model} is not a folder. A model is a Hub id, a folder with its tokenizer, or a .gguf file.")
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
