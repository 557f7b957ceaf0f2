"""Container images, and files copied out of them."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.containers import docker_client
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import read_json, write_json
from enginecompare.protocol.sources import ImageFilesSource
from enginecompare.sources.web import unpack


def split_reference(reference: str) -> tuple[str, str]:
    """An image's name without its tag, and its digest. An image that is given by its id has no name."""
    name, _, digest = reference.rpartition("@")
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(":")[0], digest


def docker_reference(reference: str) -> str:
    """What Docker knows a pinned image as."""
    return "@".join(filter(None, split_reference(reference)))


def has_image(reference: str) -> bool:
    from docker.errors import ImageNotFound

    with docker_client() as client:
        try:
            client.api.inspect_image(docker_reference(reference))
        except ImageNotFound:
            return False
    return True


def pull_image(reference: str) -> None:
    if has_image(reference):
        return
    name, digest = split_reference(reference)
    if not name:
        raise MachineError(
            f"Docker has no image {digest}, and an id cannot be pulled. Bring it from the machine that built it, with"
            " `docker save` and `docker load`."
        )
    with docker_client() as client:
        for event in client.api.pull(name, tag=digest, stream=True, decode=True):
            if "errorDetail" in event:
                raise MachineError(f"Cannot pull {reference}: {event['errorDetail'].get('message')}")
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
        container = client.containers.create(docker_reference(reference), entrypoint=["true"], network_mode="none")
        try:
            archive.writelines(container.get_archive(source.path)[0])
        finally:
            container.remove(force=True, v=True)
        archive.seek(0)
        names = unpack(archive, folder, source.include, strip_top=False)
    write_json(listing, names)
    return names


def remove_folder(folder: Path, images: Iterable[str]) -> None:
    """What a container wrote as root, only another container can delete. Any of the `images` that is here will do."""
    try:
        shutil.rmtree(folder)
    except PermissionError:
        image = next(filter(has_image, images), None)
        if image is None:
            raise MachineError(f"{folder} holds files of another user. Delete it with sudo.") from None
        with docker_client() as client:
            client.containers.run(
                docker_reference(image),
                ["/pruned", "-mindepth", "1", "-delete"],
                entrypoint=["find"],
                user="0",
                volumes=[f"{folder.absolute()}:/pruned"],
                network_mode="none",
                remove=True,
            )
        folder.rmdir()


def pinned_reference(reference: str) -> str:
    """A pin of the image that this machine has under a name: its digest in a registry, or else its id."""
    from docker.errors import ImageNotFound

    if "@sha256:" in reference:
        return reference
    with docker_client() as client:
        try:
            image = client.api.inspect_image(reference)
        except ImageNotFound:
            raise InputError(
                f"A tag is no pin. Run `docker pull {reference}` first, or give it as {reference}@sha256:DIGEST."
            ) from None
    digests = dict(map(split_reference, image.get("RepoDigests") or []))
    name, _ = split_reference(f"{reference}@")
    if name in digests:
        return f"{reference}@{digests[name]}"
    # A digest holds only under the name by which the image was pulled, not under a tag that it was given here.
    return str(next(iter(image.get("RepoDigests") or []), image["Id"]))
