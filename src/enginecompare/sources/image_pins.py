"""From an image's tag to its digest."""

from enginecompare.base.containers import docker_client
from enginecompare.base.errors import InputError
from enginecompare.sources.images import split_reference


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
