"""FROZEN.json: the hashes of a protocol and its material, and the dated amendments to them."""

from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, fingerprint
from enginecompare.base.jsonio import timestamp
from enginecompare.base.stored import Format, Stored
from enginecompare.base.text import ec_command
from enginecompare.protocol.bundle import Bundle

FREEZE_FILE = "FROZEN.json"


class Amendment(Stored):
    """One recorded change to a frozen protocol."""

    amended_at: str
    reason: str
    protocol_sha256: str
    sha256: dict[str, str | None]
    """The new hash of each file that changed; null for one that is no longer named."""


class Freeze(Format):
    """The hashes of a protocol and its material, with the dated amendments to them."""

    format_name = "freeze"

    name: str
    frozen_at: str = ""
    note: str = ""
    protocol_sha256: str
    sha256: dict[str, str]
    """This gives the hash of each file."""
    amendments: list[Amendment]

    @classmethod
    def of(cls, bundle: Bundle, note: str = "") -> "Freeze":
        name, sha256 = bundle.folder.name, bundle.sha256
        return cls(
            name=name, frozen_at=timestamp(), note=note, protocol_sha256=sha256, sha256=bundle.hashes, amendments=[]
        )

    @classmethod
    def in_folder(cls, folder: Path) -> "Freeze | None":
        path = folder / FREEZE_FILE
        if not path.exists():
            return None
        freeze = cls.read(path)
        stated = [freeze.protocol_sha256, *(amendment.protocol_sha256 for amendment in freeze.amendments)]
        dated = all(amendment.amended_at and amendment.reason for amendment in freeze.amendments)
        if stated != freeze.history or not dated or not freeze.name:
            raise InputError(f"{path} was edited: its hashes and amendments do not add up. Restore it.")
        return freeze

    @property
    def history(self) -> list[str]:
        """The protocol's hash when it was frozen, and after each amendment."""
        return [fingerprint(hashes) for hashes in self._states()]

    def _states(self) -> list[dict[str, str]]:
        states = [self.sha256]
        for amendment in self.amendments:
            states.append({name: value for name, value in {**states[-1], **amendment.sha256}.items() if value})
        return states

    def changes(self, bundle: Bundle) -> dict[str, str | None]:
        """The new hash of each file that differs from the freeze; None for one that is no longer named."""
        frozen, current = self._states()[-1], bundle.hashes
        return {name: current.get(name) for name in sorted(frozen | current) if frozen.get(name) != current.get(name)}

    def differences(self, bundle: Bundle) -> list[str]:
        frozen = self._states()[-1]
        sentences = []
        for name, value in self.changes(bundle).items():
            if value is None or name not in frozen:
                sentences.append(f"{name} is {'new' if value else 'gone'}")
            elif differs_by_line_ends(bundle.files[name], frozen[name]):
                sentences.append(f"{name} has changed: {LINE_ENDS_ADVICE}")
            else:
                sentences.append(f"{name} has changed")
        return sentences

    def require_match(self, bundle: Bundle) -> None:
        if differences := self.differences(bundle):
            raise InputError(
                f"The protocol in {bundle.folder} differs from its freeze: {'; '.join(differences)}. Undo the change, "
                f"or record it with `{ec_command('freeze', bundle.folder)} --amend REASON`."
            )

    def amend(self, bundle: Bundle, reason: str) -> None:
        self.amendments.append(
            Amendment(amended_at=timestamp(), reason=reason, protocol_sha256=bundle.sha256, sha256=self.changes(bundle))
        )
