"""Block T in `ec init`."""

from enginecompare.base.console import note
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import Cost, Drafter, Study
from enginecompare.drafts.presets import START_S

# Warm-ups and the drift repeat, as a share of the grid.
_OVERHEAD = 0.4


class GridDrafter(Drafter):
    reads = "prompts"

    def is_default(self, study: Study, is_alone: bool) -> bool:
        if is_alone or study.model is None or study.model.has_chat_template:
            return True
        note(f"{study.model.repo} has no chat template, so only its precision is measured.")
        return False

    def write(self, draft: Draft, study: Study) -> None:
        preset = study.preset
        draft.section(
            "Block T: prompts are filled up to each length, and sent at each level of concurrency.\nThe drift repeat"
            " shows how much the machine itself wanders."
        )
        draft.table(
            "block_t",
            arms=[arm.name for arm in study.sent_to],
            lengths=preset.lengths,
            levels=preset.levels,
            replicates=preset.replicates,
            max_tokens=preset.max_tokens,
            contents={"prompts": {"tasks": ["prompts"]}},
            warmup={"length": preset.lengths[0], "content": "prompts"},
            drift={"lengths": preset.lengths[:1], "replicates": 2},
        )

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        return ["t.decode", "t.ttft"] if baseline in study.sent_to and candidate in study.sent_to else []

    def cost(self, study: Study) -> Cost:
        preset, rates = study.preset, study.rates
        requests = preset.replicates * sum(preset.prompts if level == 1 else level for level in preset.levels)
        grid = sum(requests * (length / rates.prefill + preset.max_tokens / rates.decode) for length in preset.lengths)
        return Cost(len(study.served) * (grid * (1 + _OVERHEAD) + 2 * START_S))
