"""Whether a run's prompts are those that its protocol and sources now give."""

from collections.abc import Iterable

from enginecompare.base.hashing import fingerprint
from enginecompare.blocks.block import Block
from enginecompare.prompts.index import PROMPTS_MANIFEST
from enginecompare.runs.run import Run
from enginecompare.sources.record import SOURCE


def prompts_fingerprint(run: Run, blocks: Iterable[Block]) -> str:
    protocol = run.protocol
    material = {
        name: value
        for name, value in run.bundle.hashes.items()
        if name.rpartition("/")[2].lower() not in ("protocol.toml", "protocol.md")
    }
    return fingerprint(
        protocol.declared("tokenizer", "vocab", "pools", "documents", "tasks", "prompts"),
        protocol.sampling.thinking,
        # Stored fingerprints have a place for Q, T and L. Any other block counts only where it is declared.
        *(block.prompt_settings(protocol) for block in blocks if block.name == block.letter or block.parts(protocol)),
        run.inputs(*filter(run.has, map(SOURCE.path, protocol.prompt_sources))),
        material,
    )


def has_current_prompts(run: Run, blocks: Iterable[Block]) -> bool:
    manifest = run.find(PROMPTS_MANIFEST)
    return manifest is not None and manifest.fingerprint == prompts_fingerprint(run, blocks)
