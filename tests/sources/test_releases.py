"""llama.cpp's releases, from a folder that is laid out as GitHub serves them."""

import shutil
import tarfile

import pytest
from build_llama_cpp import RELEASES, publish
from real_support import engine_of, mean_kl, study
from support import needs, serving_folder

from enginecompare.base.errors import InputError
from enginecompare.drafts import builds
from enginecompare.protocol.sources import CondaSource
from enginecompare.runs.settings import Settings
from enginecompare.sources import releases
from enginecompare.sources.builds import install_build

VARIANTS = "macos-arm64 ubuntu-x64 ubuntu-arm64 ubuntu-vulkan-x64 ubuntu-cuda-12.8-x64 ubuntu-cuda-13.5-x64"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Each archive has a program that says a version, and that finds no GPU."""
    (programs := tmp_path / "programs").mkdir()
    (programs / "llama").write_text('#!/bin/sh\n[ "$1" = serve ] && echo "version: 7 (abc)"\n')
    (programs / "llama").chmod(0o755)
    (programs / "libllama.so").symlink_to("llama")
    for variant in VARIANTS.split():
        publish(programs, variant, tmp_path / "mirror", "b7")
    publish(programs, "ubuntu-s390x", tmp_path / "mirror", "b8")  # its other archives are still being uploaded
    on(monkeypatch, "Linux", "x86_64")
    monkeypatch.setattr(releases, "_GRAPHICS", tmp_path)
    with serving_folder(tmp_path / "mirror") as url:
        monkeypatch.setenv("EC_GITHUB_MIRROR", url)
        yield tmp_path / "mirror"


def on(monkeypatch, system, machine, cuda=None):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(releases, "cuda_version", lambda: cuda)


@pytest.mark.parametrize(
    ("host", "wanted"),
    [
        (("Linux", "x86_64"), ["ubuntu-x64"]),
        (("Linux", "aarch64"), ["ubuntu-arm64"]),
        (("Darwin", "arm64"), ["macos-arm64"]),
        (("Linux", "x86_64", 12), ["ubuntu-cuda-12.8-x64", "ubuntu-vulkan-x64"]),
        (("Linux", "x86_64", 13), ["ubuntu-cuda-13.5-x64", "ubuntu-cuda-12.8-x64", "ubuntu-vulkan-x64"]),
    ],
)
def test_each_host_is_offered_its_archives(mirror, monkeypatch, host, wanted):
    on(monkeypatch, *host)
    names = [source.lines[0].split()[0] for source in releases.offered_releases(None)]
    assert names == [f"llama-b7-bin-{variant}.tar.gz" for variant in wanted]


def test_a_release_is_taken_if_it_runs_and_else_conda_forges(mirror, tmp_path, monkeypatch, capsys):
    conda = CondaSource(
        kind="conda", package="llama.cpp", version="5", lock={"x-64": (f"llama.cpp-5-a.conda 1 {'0' * 64}",)}
    )
    monkeypatch.setattr(builds, "lock_package", lambda *_: conda)
    monkeypatch.setattr(builds, "install_build", lambda source, *rest: source is conda or install_build(source, *rest))

    def pinned(version):
        return builds.Builds(Settings(cache_dir=tmp_path / "cache")).pin("llama.cpp", version)

    assert (pinned(""), pinned("7"), pinned("5")) == ("llama.cpp-b7", "llama.cpp-b7", "llama.cpp-5")
    on(monkeypatch, "Linux", "x86_64", 13)
    assert pinned("") == "llama.cpp-5" and "runs on this machine, so conda-forge's" in capsys.readouterr().err


def test_an_archive_that_has_changed_or_reaches_outside_installs_nothing(mirror, tmp_path):
    (source,) = releases.offered_releases("7")
    with tarfile.open(next(mirror.rglob(source.lines[0].split()[0])), "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("llama-b7/../../outside"))
    with pytest.raises(InputError, match="not the pinned"):
        install_build(source, tmp_path / "builds/prefix", tmp_path)
    publish(tmp_path / "programs", "ubuntu-s390x", mirror, "b7")  # lists the hashes again
    with pytest.raises(InputError, match="cannot be unpacked"):
        install_build(next(releases.offered_releases("7")), tmp_path / "builds/prefix", tmp_path)
    assert not (tmp_path / "builds/prefix").exists() and not (tmp_path / "outside").exists()


@needs(RELEASES.is_dir() and shutil.which("llama-quantize"), "needs `python tools/build_llama_cpp.py`")
@pytest.mark.lengthy
def test_a_release_that_is_built_from_source_serves_a_machine_with_no_engine(tiny):
    with serving_folder(RELEASES) as tiny.env["EC_GITHUB_MIRROR"]:
        tiny.env |= {"PATH": "/usr/bin", "EC_CACHE_DIR": str(tiny.folder / "cache")}
        study(tiny, {"made": "Q8_0", "given": "Q8_0.gguf"})
    engine = engine_of(tiny, "made")
    assert 'kind = "release"' in (tiny.folder / "study/protocol.toml").read_text()
    assert "AVX2" in engine["cpu_features"] and any("server-impl" in name for name in engine["libraries"])
    assert 0 < mean_kl(tiny, "made") == mean_kl(tiny, "given")
