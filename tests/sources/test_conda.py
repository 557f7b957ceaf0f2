"""Pinning and installing an engine with the real py-rattler, from a channel in a folder."""

import hashlib
import io
import json
import tarfile

import pytest

from enginecompare.base.errors import InputError
from enginecompare.protocol.sources import CondaSource, this_platform
from enginecompare.sources.builds import install_build
from enginecompare.sources.conda import lock_package

PACKAGES = [("engine", "1", "cpu_0"), ("engine", "2", "cpu_0"), ("engine", "2", "cuda_0"), ("maths", "7", "h0")]


def archive(index):
    program, data = f"{index['name']} {index['version']}".encode(), io.BytesIO()
    entry = {"_path": f"bin/{index['name']}", "path_type": "hardlink", "size_in_bytes": len(program)}
    paths = {"paths_version": 1, "paths": [entry | {"sha256": hashlib.sha256(program).hexdigest()}]}
    files = {"info/index.json": json.dumps(index).encode(), "info/paths.json": json.dumps(paths).encode()}
    with tarfile.open(fileobj=data, mode="w:bz2") as tar:
        for name, content in (files | {entry["_path"]: program}).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


@pytest.fixture(autouse=True)
def channel(tmp_path, monkeypatch):
    for folder, packages in ((this_platform(), PACKAGES), ("noarch", [])):
        (place := tmp_path / "channel" / folder).mkdir(parents=True)
        listed = {}
        for name, version, build in packages:
            depends = ["maths"] if name == "engine" else []
            index = {"name": name, "version": version, "build": build, "build_number": 0, "depends": depends}
            (place / (file := f"{name}-{version}-{build}.tar.bz2")).write_bytes(data := archive(index))
            listed[file] = index | {"subdir": folder, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        (place / "repodata.json").write_text(json.dumps({"info": {"subdir": folder}, "packages": listed}))
    monkeypatch.setenv("EC_CONDA_MIRROR", (tmp_path / "channel").as_uri())
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "")


@pytest.mark.thorough
def test_a_version_is_locked_with_what_it_needs_and_installed_from_the_lock_alone(tmp_path):
    assert lock_package("engine", None, tmp_path).build.file_name == "engine-2-cpu_0.tar.bz2"
    source = lock_package("engine", "b1", tmp_path)
    assert [one.name for one in source.archives()] == ["engine", "maths"] and "channel" not in source.model_dump_json()
    (tmp_path / "channel" / this_platform() / "repodata.json").unlink()
    install_build(source, tmp_path / "prefix", tmp_path)
    assert (tmp_path / "prefix/bin/engine").read_text() == "engine 1"

    (tmp_path / "prefix/bin/maths").write_text("damaged by its user")
    install_build(source, tmp_path / "prefix", tmp_path)
    assert (tmp_path / "prefix/bin/maths").read_text() == "maths 7"


def test_an_unknown_version_is_answered_with_those_that_exist(tmp_path):
    with pytest.raises(InputError, match=r"no engine 3 for .* from the newest: 2, 1"):
        lock_package("engine", "3", tmp_path)


def test_an_archive_with_another_hash_installs_nothing(tmp_path):
    source = lock_package("engine", "1", tmp_path)
    wrong = CondaSource.model_validate_json(source.model_dump_json().replace(source.build.sha256, "0" * 64))
    with pytest.raises(InputError, match="Nothing was installed"):
        install_build(wrong, tmp_path / "prefix", tmp_path)
    assert not (tmp_path / "prefix").exists()


def test_a_lock_is_for_its_platform_and_its_version(tmp_path):
    keys = {"kind": "conda", "package": "engine", "lock": {"other-64": [f"engine-1-cpu_0.conda 1 {'0' * 64}"]}}
    with pytest.raises(InputError, match="is locked for other-64"):
        install_build(CondaSource(version="1", **keys), tmp_path / "prefix", tmp_path)
    with pytest.raises(ValueError, match="must hold engine 2"):
        CondaSource(version="2", **keys)


@pytest.mark.thorough
def test_a_platform_that_the_lock_lacks_is_solved_once_if_the_protocol_allows_it(tmp_path):
    lock = {"other-64": [f"engine-1-cpu_0.conda 1 {'0' * 64}"]}
    source = CondaSource(kind="conda", package="engine", version="1", lock=lock, solve_elsewhere=True)
    lines = install_build(source, tmp_path / "prefix", tmp_path)
    assert lines == lock_package("engine", "1", tmp_path).lines
    assert (tmp_path / "prefix/bin/engine").read_text() == "engine 1"
    (tmp_path / "channel" / this_platform() / "repodata.json").unlink()
    assert install_build(source, tmp_path / "prefix", tmp_path) == lines
