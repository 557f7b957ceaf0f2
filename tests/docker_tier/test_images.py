"""Images in a real daemon: pulled by digest, known by id, pinned from a tag, and read without being started."""

import pytest
from docker_support import needs_docker
from support import TOY_PANEL, Ec, read, toy_study

from enginecompare.sources.images import has_image, pinned_reference

pytestmark = needs_docker
SOURCES = """
[sources.image]
kind = "image"
reference = "{}"

[sources.files]
kind = "image-files"
of = "image"
path = "/opt/package"
include = ["package/**/*.py"]
"""


@pytest.fixture
def ec(daemon, tmp_path):
    return daemon.admit(Ec(tmp_path))


@pytest.fixture
def image(daemon, request):
    return daemon.image({"/opt/package/core/a.py": request.node.name.encode(), "/opt/package/b.so": b"\x7fELF"})


def fetch(ec, reference, status=0):
    return ec(
        "fetch", "--protocol", toy_study(ec, TOY_PANEL, SOURCES.format(reference)), "--only", "files", status=status
    )


def test_an_image_is_pulled_by_digest_and_its_files_are_copied_without_a_start(ec, daemon, image, started, request):
    reference = daemon.push(image, "pulled")
    daemon.client.api.remove_image(reference.partition("@")[0])
    assert not has_image(reference)
    assert "is complete" in fetch(ec, reference).err and has_image(reference)
    assert list(read(ec.run / "sources/files.json")["files"]) == ["package/core/a.py"]
    assert [path.read_text() for path in ec.folder.glob("cache/image-files/*/package/core/a.py")] == [request.node.name]
    assert started() == [] and daemon.present == []


def test_an_image_that_was_built_here_is_pinned_and_fetched_by_its_id(ec, daemon, image):
    daemon.client.api.tag(image, name := f"built-{daemon.token}")
    assert pinned_reference(name).endswith(image) and has_image(pinned_reference(name))
    fetch(ec, image)
    assert list(read(ec.run / "sources/files.json")["files"]) == ["package/core/a.py"]


def test_a_tag_that_was_given_here_gets_a_pin_that_exists(daemon, image):
    reference = daemon.push(image, "original", "v1")
    daemon.client.api.tag(image, other := f"retagged-{daemon.token}")
    assert pinned_reference(reference.partition("@")[0]) == reference
    assert pinned_reference(other).endswith(reference.partition("@")[2]) and has_image(pinned_reference(other))


def test_a_digest_that_the_registry_lacks_is_refused(ec, daemon):
    assert "not found" in fetch(ec, f"{daemon.registry}/pulled@sha256:{'0' * 64}", status=3).err
    assert not (ec.run / "sources/image.json").exists()


def test_an_id_that_the_daemon_lacks_is_not_pulled(ec):
    assert "docker load" in fetch(ec, f"sha256:{'0' * 64}", status=3).err


def test_a_start_is_counted_however_busy_the_daemon_has_been_since(daemon, image, started):
    """Or each test that expects no start could pass for that reason."""
    daemon.client.containers.run(daemon.python, ["python3", "-c", "pass"], network_disabled=True)
    for _ in range(300):
        daemon.client.api.tag(image, f"busy-{daemon.token}")
    assert len(started()) == 1
