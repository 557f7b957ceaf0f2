"""The builds that ec fetches for a study: the makers' release for this machine, or else conda-forge's."""

from dataclasses import dataclass, field, replace

from enginecompare.base.console import note
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import format_bytes
from enginecompare.drafts.arm_forms import ArmSpec, declared_keys
from enginecompare.engines.adapter import ArmSetup, Engine
from enginecompare.engines.arms import engine_class, in_shape
from enginecompare.engines.llama_cpp.build import Build
from enginecompare.protocol.model import Arm
from enginecompare.protocol.sources import CondaSource, ReleaseSource
from enginecompare.runs.settings import Settings
from enginecompare.sources import releases
from enginecompare.sources.builds import install_build
from enginecompare.sources.conda import lock_package
from enginecompare.sources.places import build_path

Pinned = CondaSource | ReleaseSource


@dataclass
class Builds:
    machine: Settings
    by_key: dict[str, Pinned] = field(default_factory=dict)

    def pin(self, package: str, version: str) -> str:
        """Gives the key of its source. An empty version is the newest, or one that is pinned already."""
        for key, source in self.by_key.items():
            if source.package == package and version.lstrip("bv") in ("", source.version.lstrip("bv")):
                return key
        is_llama_cpp = package == releases.PACKAGE
        found = (is_llama_cpp and self._release(version)) or lock_package(
            package, version or None, self.machine.cache_dir
        )
        note(f"Pinned {package} {found.version} from {origin_of(found)} ({format_bytes(found.download_bytes)}).")
        if is_llama_cpp:  # it is asked which flags it takes, and which instructions it uses
            self._install(found)
        self.by_key[key := f"{package}-{found.version}"] = found
        return key

    def fitted(self, arm: ArmSpec, *, needs_rows: bool) -> ArmSpec:
        """With its build and what it can do. An engine is pinned if this machine lacks it, or has one without rows."""
        if arm.engine in ("command", "container", "url"):
            return arm
        package = engine_class(arm.engine or "").conda_package
        if package and arm.kind != "url" and arm.version is None and arm.folder is None:
            own = self._trial(arm)
            if not all(need.met for need in own.host_needs()):
                arm = replace(arm, version="")
            elif needs_rows and package == releases.PACKAGE and (reason := own.cannot_capture(None)):
                if not any(source.package == package for source in self.by_key.values()):
                    note(f"Files are compared on a build that ec fetches. On this machine {reason}.")
                arm = replace(arm, version="")
        if package and arm.version is not None:
            arm = replace(arm, build=self.pin(package, arm.version))
        engine = self._trial(arm)
        try:
            engine.check_settings()
        except InputError as error:
            raise InputError(f"Arm {arm.name}: {error}") from None
        reason, is_served = engine.cannot_capture(None), engine.cannot_serve() is None
        return replace(
            arm,
            gives_rows=not reason,
            decodes_rows=in_shape(engine, "decode").cannot_capture(None) is None,
            why_no_rows=reason,
            why_not_timed=engine.cannot_be_timed(),
            is_served=is_served,
        )

    def _trial(self, arm: ArmSpec) -> Engine:
        """The adapter as a run would make it. A wrong setting is refused here."""
        nowhere, pinned = self.machine.cache_dir / "not-fetched", self.by_key.get(arm.build or "")
        places = {"model": nowhere, "build": build_path(pinned, self.machine) if pinned else arm.folder}
        paths = {role: path for role, path in places.items() if path and arm.kind != "url"}
        keys = {"engine": arm.engine, "url": arm.value if arm.kind == "url" else None, **{role: role for role in paths}}
        keys |= declared_keys(arm, arm.arguments)
        declared = Arm.model_validate({key: value for key, value in keys.items() if value})
        sources = {"build": pinned} if pinned else {}
        setup = ArmSetup(name=arm.name, arm=declared, machine=self.machine, work=nowhere, paths=paths, sources=sources)
        return engine_class(declared.engine)(setup)

    def _install(self, source: Pinned) -> Build | None:
        install_build(source, folder := build_path(source, self.machine), self.machine.cache_dir)
        return Build.find(self.machine, folder)

    def _release(self, version: str) -> ReleaseSource | None:
        """The first that runs here, and that finds a GPU if it is made for one."""
        obstacle = f"No release of {releases.PACKAGE} by its makers runs on this machine"
        try:
            for source in releases.offered_releases(version or None):
                build = self._install(source)
                if build and build.build_info() and (build.has_gpu or not releases.is_for_gpu(source)):
                    return source
        except MachineError as error:
            obstacle = str(error).removesuffix(".")
        note(f"{obstacle}, so conda-forge's build is taken.")
        return None


def origin_of(source: Pinned) -> str:
    return "conda-forge" if source.kind == "conda" else "its makers"
