"""FROZEN.json: the hashes of a protocol and its material, and the dated amendments to them."""

from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, fingerprint
from enginecompare.base.jsonio import Json, expecting_layout, read_object, require_schema, schema_label, timestamp
from enginecompare.base.text import ec_command
from enginecompare.protocol.bundle import Bundle

FREEZE_FILE = "FROZEN.json"


@dataclass(frozen=True)
class Freeze:
    document: Json

    @classmethod
    def of(cls, bundle: Bundle, note: str = "") -> "Freeze":
        return cls(
            {
                "schema": schema_label("freeze"),
                "name": bundle.folder.name,
                "frozen_at": timestamp(),
                "note": note,
                "protocol_sha256": bundle.sha256,
                "sha256": bundle.hashes,
                "amendments": [],
            }
        )

    @classmethod
    def read(cls, folder: Path) -> "Freeze | None":
        path = folder / FREEZE_FILE
        if not path.exists():
            return None
        freeze = cls(read_object(path))
        require_schema(freeze.document, "freeze", path)
        with expecting_layout(path, "a freeze record"):
            stated = [entry["protocol_sha256"] for entry in (freeze.document, *freeze.amendments)]
            dated = all(entry["amended_at"] and entry["reason"] for entry in freeze.amendments)
            if stated != freeze.history or not dated or not freeze.name:
                raise InputError(f"{path} was edited: its hashes and amendments do not add up. Restore it.")
        return freeze

    @property
    def name(self) -> str:
        return str(self.document["name"])

    @property
    def amendments(self) -> list[Json]:
        return list(self.document["amendments"])

    @property
    def history(self) -> list[str]:
        """The protocol's hash when it was frozen, and after each amendment."""
        return [fingerprint(hashes) for hashes in self._states()]

    def _states(self) -> list[dict[str, str]]:
        states = [dict(self.document["sha256"])]
        for amendment in self.amendments:
            states.append({name: value for name, value in (states[-1] | amendment["sha256"]).items() if value})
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

    def amended(self, bundle: Bundle, reason: str) -> "Freeze":
        entry = {
            "amended_at": timestamp(),
            "reason": reason,
            "protocol_sha256": bundle.sha256,
            "sha256": self.changes(bundle),
        }
        return Freeze(self.document | {"amendments": [*self.amendments, entry]})
