"""From an image's tag to its digest."""

from enginecompare.base.containers import docker_client
from enginecompare.base.errors import InputError


def pinned_reference(reference: str) -> str:
    """The reference with the digest of the image that this machine has under it."""
    from docker.errors import ImageNotFound

    if "@sha256:" in reference:
        return reference
    with docker_client() as client:
        try:
            digests = client.api.inspect_image(reference).get("RepoDigests")
        except ImageNotFound:
            digests = None
    if not digests:
        raise InputError(
            f"A tag is no pin. Run `docker pull {reference}` first, or give it as {reference}@sha256:DIGEST."
        )
    return f"{reference}@{digests[0].partition('@')[2]}"
