"""Container images, and files copied out of them."""

import tempfile
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.containers import docker_client
from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import read_json, write_json
from enginecompare.protocol.sources import ImageFilesSource
from enginecompare.sources.web import unpack


def split_reference(reference: str) -> tuple[str, str]:
    """An image's name without its tag, and its digest."""
    name, _, digest = reference.partition("@")
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(":")[0], digest


def has_image(reference: str) -> bool:
    from docker.errors import ImageNotFound

    with docker_client() as client:
        try:
            client.api.inspect_image("@".join(split_reference(reference)))
        except ImageNotFound:
            return False
    return True


def pull_image(reference: str) -> None:
    if has_image(reference):
        return
    name, digest = split_reference(reference)
    with docker_client() as client:
        for event in client.api.pull(name, tag=digest, stream=True, decode=True):
            if "error" in event:
                raise MachineError(f"Cannot pull {reference}: {event['error']}")
            if event.get("status") == "Pull complete":
                note(f"{name}: layer {event.get('id')} is complete")
    if not has_image(reference):
        raise MachineError(f"Docker pulled {name}, but has no image with the digest {digest}.")


def copy_from_image(source: ImageFilesSource, reference: str, folder: Path) -> list[str]:
    listing = folder.with_suffix(".json")
    if listing.is_file() and all((folder / name).is_file() for name in read_json(listing)):
        return list(read_json(listing))
    folder.mkdir(parents=True, exist_ok=True)
    with docker_client() as client, tempfile.TemporaryFile(dir=folder) as archive:
        container = client.containers.create(
            "@".join(split_reference(reference)), entrypoint=["true"], network_mode="none"
        )
        try:
            archive.writelines(container.get_archive(source.path)[0])
        finally:
            container.remove(force=True)
        archive.seek(0)
        names = unpack(archive, folder, source.include, strip_top=False)
    write_json(listing, names)
    return names
