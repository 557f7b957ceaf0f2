"""Block L in `ec init`."""

from enginecompare.base.text import counted
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import Cost, Drafter, Study
from enginecompare.drafts.presets import MARGINS, START_S
from enginecompare.protocol.stages import AnalysisSizes
from enginecompare.stats.intervals import units_to_pass


def _prompts(study: Study) -> int:
    return min(study.preset.long_prompts, study.preset.prompts)


class StagesDrafter(Drafter):
    reads = "prompts"

    def write(self, draft: Draft, study: Study) -> None:
        preset = study.preset
        window = min(4096, preset.caps[0] // 2)
        draft.section("Block L: long replies, in stages. More prompts narrow the intervals; more replicates hardly do.")
        draft.table(
            "block_l",
            arms=[arm.name for arm in study.sent_to],
            contents={"prompts": {"tasks": ["prompts"]}},
            stages={f"L{n}": {"cap": cap, "prompts": _prompts(study)} for n, cap in enumerate(preset.caps, 1)},
            analysis={"window": window, "ngram": min(50, window // 8), "rate_bucket": window // 2},
        )

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        return ["l.loops"] if baseline in study.sent_to and candidate in study.sent_to else []

    def reach(self, study: Study) -> list[str]:
        prompts, cap, min_loop = _prompts(study), max(study.preset.caps), AnalysisSizes().min_loop
        sentences = []
        for name, margin in (("l.errors", MARGINS.errors), ("l.loops", MARGINS.loops)):
            needed = units_to_pass(margin)
            if name == "l.loops" and cap < min_loop:
                sentences.append(f"{name} cannot be decided: a loop takes {min_loop} tokens, and replies end at {cap}.")
            elif prompts < needed:
                sentences.append(
                    f"{name} cannot pass with {counted(prompts, 'prompt')}: its margin of {100 * margin:g} points takes"
                    f" {needed}. Give more with --prompts."
                )
            else:
                sentences.append(
                    f"{name} can pass with {prompts} prompts: its margin of {100 * margin:g} points takes {needed} if"
                    " the arms never disagree, and more if they do."
                )
        return sentences

    def cost(self, study: Study) -> Cost:
        tokens = _prompts(study) * sum(study.preset.caps)
        return Cost(len(study.served) * (tokens / study.rates.decode + START_S))
