"""A step's command, as a user types it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Command:
    """Without `ec` and `--run`."""

    name: str
    arm: str = ""
    flags: tuple[str, ...] = ()
    panel: str = ""
    remark: str = ""
    """Shown after it, and not typed."""

    def with_flags(self, *flags: str) -> "Command":
        return replace(self, flags=(*self.flags, *flags))

    def arguments(self, names_panel: bool = True) -> list[str]:
        panel = ["--panel", self.panel] if self.panel and names_panel else []
        return [*filter(None, [self.arm]), *panel, *self.flags]

    def shown(self, names_panel: bool = True) -> str:
        """A reader is spared the flag for a panel that is the only one."""
        return " ".join([self.name, *self.arguments(names_panel)]) + (f"  ({self.remark})" if self.remark else "")

    def __str__(self) -> str:
        return self.shown()

    def as_json(self) -> str:
        return str(self)
