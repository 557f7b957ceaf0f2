"""The `[sources]` of a protocol: everything that `ec fetch` brings or makes."""

import platform
import re
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, JsonValue, StringConstraints, model_validator

from enginecompare.protocol.fields import Name, Record, Sha256

CHANNEL = "conda-forge"
_LINE = re.compile(
    r"(noarch/)?(\w[\w.+-]*)-([\w.+!]+)-([\w.+]+)(\.conda|\.tar\.bz2) (\d{1,15}) ([0-9a-f]{64})", re.ASCII
)


class Archive(NamedTuple):
    name: str
    version: str
    build: str
    suffix: str
    is_noarch: bool
    size_bytes: int
    sha256: str

    @classmethod
    def of(cls, line: str) -> "Archive":
        if not (found := _LINE.fullmatch(line)):
            raise ValueError("expected a package's file name, its size in bytes and its sha256, with a space between")
        return cls(found[2], found[3], found[4], found[5], bool(found[1]), int(found[6]), found[7])

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-{self.build}{self.suffix}"

    @property
    def line(self) -> str:
        return f"{'noarch/' * self.is_noarch}{self.file_name} {self.size_bytes} {self.sha256}"

    @property
    def needs_cuda(self) -> bool:
        return self.build.startswith("cuda")


LockLine = Annotated[str, AfterValidator(lambda line: Archive.of(line).line)]
AssetLine = Annotated[str, Field(pattern=r"^\w[\w.+-]*\.tar\.gz \d{1,15} [0-9a-f]{64}$")]
Platform = Annotated[str, Field(pattern=r"^[a-z]+-[a-z0-9]+$")]


def this_platform() -> str:
    """As conda names it, such as `linux-64`."""
    system, machine = platform.system().lower(), platform.machine().lower()
    system = {"darwin": "osx", "windows": "win"}.get(system, system)
    return f"{system}-{'64' if machine in ('x86_64', 'amd64') else machine}"


_ORIGINS = ("converter", "of", "imatrix", "calibration", "tuned_on")
# They would write other files than one, or read one that is not hashed.
_UNFIT_FLAGS = ("--imatrix", "--tensor-type-file", "--keep-split", "--dry-run")
_PINS = ("repo", "revision", "url", "archive", "reference", "tag", "commit", "of", "quantisation")


class _Source(Record):
    about: str = ""
    """This says what the source is, whose it is, and what its licence is."""
    size_bytes: int | None = Field(None, ge=0)
    """The source is about this large. With it, a plan can be printed without the network."""
    sha256: dict[str, Sha256] = {}
    """These files must be there, each with this hash."""
    public: bool = False
    """Anyone may read this text, so a run may hold a value for each of its tokens. The sources of the built-in
    protocols are known to be public."""

    @property
    def origins(self) -> dict[str, str]:
        """The sources that it is made from or with, by the key that names each."""
        return {name: key for name in _ORIGINS if (key := getattr(self, name, None))}

    def pins(self) -> dict[str, str]:
        """What says which revision of what this is, for people to read."""
        return {name: value for name in _PINS if (value := getattr(self, name, None))}

    def pinned_content(self) -> dict[str, JsonValue]:
        """The pins that fix its bytes, wherever they are fetched from, and the choice among its files."""
        fixing = [name for name in _PINS if name not in ("url", "archive", "of", "quantisation")]
        return self.declared(*fixing, "include", "sha256", "archive_sha256")


class HubSource(_Source):
    """A Hugging Face model or dataset."""

    kind: Literal["hf-model", "hf-dataset"]
    repo: str
    """The name of the repository, such as `HuggingFaceTB/SmolLM2-135M-Instruct`."""
    revision: str = Field(pattern=r"^[0-9a-f]{40}$")
    """The full commit hash; a branch would not be a pin."""
    include: tuple[str, ...] = ()
    """Only files that match these patterns are fetched. The default is the files under `sha256`, or else every file."""


class UrlSource(_Source):
    """Files at plain URLs."""

    kind: Literal["url"]
    url: str
    """The files are fetched from here. `{file}` stands for each name under `sha256`."""

    @model_validator(mode="after")
    def _pinned(self) -> "UrlSource":
        if not self.sha256 or (len(self.sha256) > 1 and "{file}" not in self.url):
            raise ValueError("name each file under sha256; for several, put {file} in the url")
        return self


class PackageSource(_Source):
    """A Python package's source archive, from PIP_INDEX_URL or else PyPI. It is unpacked, never installed."""

    kind: Literal["pypi"]
    package: str
    """The package's name."""
    archive: str = Field(pattern=r"^[\w.+-]+\.tar\.gz$")
    """The archive's file name."""
    archive_sha256: Sha256
    """The archive's hash."""
    include: tuple[str, ...] = ("**",)
    """Only files that match these patterns, below the archive's top folder, are unpacked."""


class PinnedBuild(_Source):
    """An engine that ec fetches."""

    package: str
    """The name of the package, such as `llama.cpp` or `ollama`."""
    version: str
    """The package's version."""
    lock: Mapping[Platform, tuple[str, ...]]

    @property
    def lines(self) -> tuple[str, ...]:
        """Those for this machine."""
        return self.lock.get(this_platform(), ())

    @property
    def download_bytes(self) -> int:
        return sum(int(line.split()[1]) for line in self.lines)

    def pins(self) -> dict[str, str]:
        return {"package": self.package, "version": self.version}

    def pinned_content(self) -> dict[str, JsonValue]:
        return self.declared("lock", "sha256")


class ReleaseSource(PinnedBuild):
    """An engine as its makers release it on GitHub. `ec init` writes it for llama.cpp."""

    kind: Literal["release"]
    repo: str = Field(pattern=r"^[\w-]+/[\w.-]+$")
    """The repository, such as `ggml-org/llama.cpp`."""
    version: str = Field(pattern=r"^\w[\w.-]*$")
    """The release's tag."""
    lock: dict[Platform, tuple[AssetLine, ...]] = Field(min_length=1)
    """Each platform, such as `linux-64`, has a line for each archive, with its file name, its size and its sha256."""


class CondaSource(PinnedBuild):
    """An engine as conda-forge builds it, with all that it needs. `ec init` writes it for `ADAPTER@VERSION`."""

    kind: Literal["conda"]
    lock: dict[Platform, tuple[LockLine, ...]] = Field(min_length=1)
    """Each platform, such as `linux-64`, has a line for each archive, with its file name, its size and its sha256."""
    solve_elsewhere: bool = False
    """On a platform that the lock lacks, this version is looked up when it is fetched, and the run records the lock."""

    @model_validator(mode="after")
    def _locks_its_package(self) -> "CondaSource":
        for host in self.lock:
            versions = [archive.version for archive in self.archives(host) if archive.name == self.package]
            if versions != [self.version]:
                raise ValueError(
                    f"the lock for {host} must hold {self.package} {self.version} once; for another version, have"
                    " `ec init` write a new lock"
                )
        return self

    def archives(self, platform: str | None = None) -> list[Archive]:
        """Those for this machine, unless a platform is named."""
        return list(map(Archive.of, self.lock.get(platform or this_platform(), ())))

    @property
    def build(self) -> Archive | None:
        """The package's own archive for this machine."""
        return next((archive for archive in self.archives() if archive.name == self.package), None)


class ImageSource(_Source):
    """A container image."""

    kind: Literal["image"]
    reference: str = Field(pattern=r"^(?:[^@\s]+@)?sha256:[0-9a-f]{64}$")
    """The image is pinned as `name[:tag]@sha256:digest`, or as `sha256:id` if it was built on this machine."""


class ImageFilesSource(_Source):
    """Files copied out of a pinned image, which is never started."""

    kind: Literal["image-files"]
    of: Name
    """The name of the source that is the image."""
    path: str
    """A folder in the image. Its own name becomes the top folder of the files."""
    include: tuple[str, ...] = ("**",)
    """Only files that match these patterns are kept."""


class GitSource(_Source):
    """An engine's checkout."""

    kind: Literal["git"]
    url: str
    """The repository is cloned from here."""
    tag: str
    """This tag is checked out."""
    commit: str = Field("", pattern=r"^[0-9a-f]{0,40}$")
    """The commit that the tag must name, or its first digits."""


class LocalSource(_Source):
    """A folder or a file on this machine."""

    kind: Literal["local"]
    path: str | None = None
    """The path is relative to the protocol. `[paths]` in ec.toml overrides it, and is the place for a path of one
    machine."""
    include: tuple[str, ...] = ("**",)
    """Only files that match these patterns are used. Hidden files are always left out."""


class GgufSource(_Source):
    """A GGUF checkpoint, converted or quantised here. The recipe is frozen; the run records the hash."""

    kind: Literal["gguf"]
    of: Name
    """It is made from this source: a checkpoint in safetensors is converted, and a GGUF is quantised."""
    quantisation: Annotated[str, StringConstraints(to_upper=True)]
    """A conversion gives `F32` or `F16`. Quantising gives any of llama.cpp's types, such as `Q4_K_M`."""
    converter: Name | None = None
    """The source of llama.cpp's `convert_hf_to_gguf.py`, which is run. Without one, ec converts plain Llamas."""
    flags: tuple[str, ...] = ()
    """Further flags of llama-quantize, such as `["--tensor-type", "ffn_down=q6_k"]`."""
    imatrix: Name | None = None
    """The source that is its importance matrix."""
    calibration: Name | None = None
    """The source of a text from which ec makes its importance matrix. No window of that text is scored."""
    tuned_on: Name | None = None
    """The source of a text that went into choosing its types or its `imatrix`. No window of that is scored either."""

    @model_validator(mode="after")
    def _makes_one_file(self) -> "GgufSource":
        if unfit := [flag for flag in self.flags if flag in _UNFIT_FLAGS]:
            raise ValueError(f"{unfit[0]} cannot be among the flags; an imatrix is named in `imatrix`")
        if self.imatrix and self.calibration:
            raise ValueError("give imatrix or calibration, not both")
        return self

    @property
    def is_plain(self) -> bool:
        return not (self.flags or self.imatrix or self.calibration)


class TeacherWindow(Record):
    """One window of a published teacher."""

    id: Name
    """Every result knows the window by this name."""
    document: str
    """The document that it comes from."""
    domain: str
    """The kind of text."""


class TeacherSetSource(_Source):
    """Published teacher rows, linked into the layout that `ec score --teacher` reads."""

    kind: Literal["teacher-set"]
    of: Name
    """The source that holds the files."""
    model_revision: str
    """The revision of the model that gave the rows."""
    logits: str
    """Each window's rows are at this path, with `{index}` for its four-digit number."""
    tokens: str
    """Each window's tokens are at this path, with `{index}` for its four-digit number."""
    mask: str | None = None
    """The attention mask is at this path."""
    windows: tuple[TeacherWindow, ...] = Field(min_length=1)
    """The windows are listed in the order of their numbers."""


DerivedSource = ImageFilesSource | GgufSource | TeacherSetSource
Source = Annotated[
    HubSource
    | UrlSource
    | PackageSource
    | CondaSource
    | ReleaseSource
    | ImageSource
    | GitSource
    | LocalSource
    | DerivedSource,
    Field(discriminator="kind"),
]
