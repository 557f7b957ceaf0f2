"""Giving each arm its adapter and its build, and asking that adapter what the arm can do."""

from dataclasses import replace
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.drafts.arm_forms import ArmSpec, settings_of
from enginecompare.engines.adapter import ArmSetup, Engine
from enginecompare.engines.registry import engine_class
from enginecompare.protocol.fields import Scalar
from enginecompare.protocol.model import Arm
from enginecompare.runs.settings import Settings

LLAMA_SERVER = "llama-server"
_BY_KIND = {"dtype": "transformers", "url": "url"}


def declared_settings(arm: ArmSpec) -> dict[str, Scalar]:
    if arm.kind in ("image", "command"):
        return {}
    return ({"dtype": arm.value} if arm.kind == "dtype" else {}) | settings_of(arm.arguments)


def with_weights_it_takes(arm: ArmSpec, gguf_engine: str, model_file: Path | None) -> ArmSpec:
    """`gguf_engine` is for a GGUF that names no adapter. `model_file` is the study's model, if that is a GGUF."""
    engine = arm.engine or _BY_KIND.get(arm.kind, gguf_engine)
    arm, wanted = replace(arm, engine=engine), engine_class(engine).model_format
    if arm.kind == "checkpoint" and arm.names_model and model_file:
        arm = replace(arm, kind="gguf", value=str(model_file))
    elif arm.kind == "checkpoint" and arm.names_model and wanted == "gguf":
        arm = replace(arm, kind="quantisation", value="F16")
    if wanted == "gguf" and arm.kind in ("checkpoint", "dtype"):
        raise InputError(
            f"Arm {arm.name}: {engine} takes a .gguf file or a quantisation of --model, and not {arm.value}."
        )
    if (wanted == "safetensors" and arm.is_gguf) or (arm.kind == "dtype" and model_file):
        raise InputError(f"Arm {arm.name}: {engine} takes a Hub id or a folder of .safetensors files, and not a GGUF.")
    if arm.version is not None and engine_class(engine).conda_package is None:
        raise InputError(
            f"Arm {arm.name}: ec cannot fetch a version of {engine}. Install it, and leave out @{arm.version}."
        )
    return arm


def _trial(arm: ArmSpec, machine: Settings) -> Engine:
    """The adapter as a run would make it. A wrong setting is refused here."""
    assert arm.engine
    declared = Arm(
        engine=arm.engine,
        model=None if arm.kind == "url" else "model",
        build=None if arm.version is None else "build",
        url=arm.value if arm.kind == "url" else None,
        settings=declared_settings(arm),
    )
    nowhere = machine.cache_dir / "not-fetched"
    paths = {role: nowhere for role in ("model", "build") if getattr(declared, role)}
    return engine_class(arm.engine)(ArmSetup(name=arm.name, arm=declared, machine=machine, work=nowhere, paths=paths))


def with_abilities(arm: ArmSpec, machine: Settings) -> ArmSpec:
    """An engine that this machine lacks is pinned at its newest version, where it can be fetched."""
    if arm.engine in ("command", "container", "url"):
        return arm
    engine = _trial(arm, machine)
    if engine.conda_package and arm.version is None and not all(need.met for need in engine.host_needs()):
        arm = replace(arm, version="")
        engine = _trial(arm, machine)
    return replace(arm, gives_rows=engine.cannot_capture(None) is None, is_served=engine.cannot_serve() is None)
