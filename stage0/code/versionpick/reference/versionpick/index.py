from contextlib import suppress

from .errors import NoMatch, VersionError
from .ranges import Range
from .version import Version


class Index:
    def __init__(self) -> None:
        self._available: dict[str, dict[Version, bool]] = {}

    def publish(self, name: str, version: str) -> None:
        releases = self._available.setdefault(name, {})
        if Version.parse(version) in releases:
            raise VersionError(f"{name} {version} exists")
        releases[Version.parse(version)] = True

    def yank(self, name: str, version: str) -> None:
        if Version.parse(version) not in self._available.get(name, {}):
            raise NoMatch(f"{name} {version}")
        self._available[name][Version.parse(version)] = False

    def versions(self, name: str) -> list[str]:
        return [str(version) for version, available in sorted(self._available.get(name, {}).items()) if available]

    def best(self, name: str, *ranges: str) -> str:
        wanted = [Range.parse(text) for text in ranges or ["*"]]
        for version in reversed(self.versions(name)):
            if all(each.allows(version) for each in wanted):
                return version
        raise NoMatch(name)

    def outdated(self, installed: dict[str, str]) -> dict[str, str]:
        newer = {}
        for name, version in installed.items():
            with suppress(NoMatch):
                if Version.parse(self.best(name)) > Version.parse(version):
                    newer[name] = self.best(name)
        return newer
