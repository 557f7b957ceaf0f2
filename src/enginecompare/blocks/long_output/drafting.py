"""Block L in `ec init`."""

from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import Cost, Drafter, Study
from enginecompare.drafts.presets import START_S


class StagesDrafter(Drafter):
    reads = "prompts"

    def write(self, draft: Draft, study: Study) -> None:
        preset = study.preset
        window = min(4096, preset.caps[0] // 2)
        draft.section("Block L: long replies, in stages.")
        draft.table(
            "block_l",
            arms=[arm.name for arm in study.sent_to],
            contents={"prompts": {"tasks": ["prompts"]}},
            stages={
                f"L{n}": {"cap": cap, "replicates": preset.long_replicates} for n, cap in enumerate(preset.caps, 1)
            },
            analysis={"window": window, "ngram": min(50, window // 8), "rate_bucket": window // 2},
        )

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        return ["l.loops"] if baseline in study.sent_to and candidate in study.sent_to else []

    def cost(self, study: Study) -> Cost:
        tokens = study.preset.prompts * study.preset.long_replicates * sum(study.preset.caps)
        return Cost(len(study.served) * (tokens / study.rates.decode + START_S))
