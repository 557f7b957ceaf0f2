"""`ec build-prompts`: every panel's windows and every block's prompts."""

from enginecompare.base.console import note, tracked, warn
from enginecompare.base.errors import InputError
from enginecompare.base.files import write_unsynced
from enginecompare.base.hashing import sha256_bytes, sha256_file
from enginecompare.base.text import listing
from enginecompare.blocks.records import has_current_prompts, prompts_fingerprint
from enginecompare.blocks.registry import blocks_of, declared_blocks, inabilities
from enginecompare.engines.arms import UNABLE, Inabilities
from enginecompare.prompts.index import PROMPTS_MANIFEST, PromptsManifest
from enginecompare.prompts.prompt_set import PromptBuild, built, prompts_folder
from enginecompare.runs.run import Run
from enginecompare.schedule.step import State
from enginecompare.sources.fetching import is_fetched
from enginecompare.sources.record import SOURCE


def _unfetched(run: Run) -> list[str]:
    return [key for key in run.protocol.prompt_sources if not is_fetched(run, key)]


def prompts_state(run: Run) -> State:
    """By the records alone."""
    if not run.has(PROMPTS_MANIFEST.path()):
        return "to do"
    return "done" if not _unfetched(run) and has_current_prompts(run, blocks_of(run.protocol)) else "stale"


def _next_commands(run: Run) -> str:
    """Only what the prompts need is fetched: measuring a server takes no weights."""
    building = run.command("build-prompts")
    missing = ",".join(_unfetched(run))
    return f"{run.command('fetch', '--only', missing)} && {building}" if missing else building


def require_prompts(run: Run) -> None:
    if (state := prompts_state(run)) != "done":
        problem = "have not been built" if state == "to do" else "are older than the protocol or its sources"
        raise InputError(f"The prompts {problem}. Next: {_next_commands(run)}")


def build_prompts(run: Run) -> PromptsManifest:
    if missing := _unfetched(run):
        raise InputError(f"The source {listing(missing)} has not been fetched. Next: {_next_commands(run)}")
    with run.step("build-prompts"):
        run.write(UNABLE.path(), Inabilities(unable=inabilities(run)), {})
        if not _is_intact(run):
            _build(run)
    manifest = built(run, PROMPTS_MANIFEST)
    for message in manifest.warnings:
        warn(message)
    titles = {name: run.protocol.title_of(name) for name in run.protocol.panels}
    note("Prompts: " + ", ".join(f"{titles.get(name, name)} {count}" for name, count in manifest.counts.items()))
    return manifest


def try_prompts(run: Run) -> None:
    """Build all that needs no published rows, and keep nothing."""
    note("Trying the prompts before the large downloads")
    _built(PromptBuild(run, is_trial=True))


def _built(build: PromptBuild) -> PromptBuild:
    for block in declared_blocks(build.protocol):
        block.build_prompts(build)
    return build


def _is_intact(run: Run) -> bool:
    if prompts_state(run) != "done":
        return False
    manifest = built(run, PROMPTS_MANIFEST)
    files = {prompts_folder(run) / name: value for name, value in manifest.files.items()}
    files |= {run.folder / name: value for name, value in manifest.provenance.hashes.items()}
    return all(path.is_file() and sha256_file(path) == value for path, value in files.items())


def _build(run: Run) -> None:
    build, folder = _built(PromptBuild(run)), prompts_folder(run)
    for name, data in tracked("Saving the prompts", build.files.items()):
        write_unsynced(folder / name, data)  # each is checked against its hash whenever it is read
    for name, record in build.records.items():
        run.write(name, record, {})
    manifest = PromptsManifest(
        fingerprint=prompts_fingerprint(run, blocks_of(run.protocol)),
        counts=build.counts,
        warnings=build.warnings,
        pools=build.library.pool_facts,
        files={name: sha256_bytes(data) for name, data in sorted(build.files.items())},
    )
    if run.protocol.used_tasks:
        manifest.selection = build.chat.selection
    inputs = run.inputs(*map(SOURCE.path, run.protocol.prompt_sources), *build.records)
    run.write(PROMPTS_MANIFEST.path(), manifest, inputs)
