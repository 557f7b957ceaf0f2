"""The panel of generated text in `ec init`."""

import math

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, resolve_name
from enginecompare.blocks.generated.measures import PROMPT
from enginecompare.blocks.generated.plan import FIRST_LOOK, interval_level
from enginecompare.blocks.generated.records import ALONE, CONDITIONS
from enginecompare.compare.intervals import unseen_rate
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import MARGINS, START_S, Cost, Drafter, Study
from enginecompare.protocol.generated import GENERATED

_PROMPT_TOKENS = 64
_STREAMS = 4


def _conditions(study: Study) -> list[str]:
    known = [name for name in CONDITIONS if name != ALONE]
    return list(dict.fromkeys(resolve_name("condition", name, known) for name in study.wishes.conditions))


def _arms(study: Study) -> list[ArmSpec]:
    return [arm for arm in study.sent_to if arm != study.teacher] or study.sent_to


def _prompts(study: Study) -> int:
    return min(study.prompt_count, study.wishes.take or study.preset.generated_prompts)


def _long_tokens(study: Study) -> int:
    context = (study.model and study.model.context_tokens) or math.inf
    return int(min(study.preset.long_tokens, context - study.preset.generated_tokens))


class GeneratedDrafter(Drafter):
    reads = "prompts"
    has_teacher = True

    def suits(self, study: Study) -> bool:
        return study.generates

    def is_default(self, study: Study, is_alone: bool) -> bool:
        return study.generates

    def write(self, draft: Draft, study: Study) -> None:
        if study.teacher is None:
            raise InputError("Generated text is scored by a teacher. Give --model with its weights, or --teacher.")
        conditions = _conditions(study)
        draft.section(
            "Block Q, from generated text: the arms answer at temperature 0, and the teacher scores what they sent."
            + (
                ""
                if conditions
                else '\nAdd `conditions = ["cache", "load", "long"]` to ask whether those are lossless.'
            )
        )
        draft.table(
            "generated",
            teacher=study.teacher.name,
            arms=[arm.name for arm in _arms(study)],
            tasks=["prompts"],
            prompts=_prompts(study),
            max_tokens=study.preset.generated_tokens,
            conditions=conditions or None,
            streams=_STREAMS if "load" in conditions else None,
            long_tokens=_long_tokens(study) if "long" in conditions else None,
            # Each look starts the teacher again, and the arms that ec starts.
            stop_early=study.is_small or None,
        )

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        is_measured = candidate in _arms(study) and baseline in (study.teacher, *_arms(study))
        return [f"{GENERATED}.regret", f"{GENERATED}.blunders"] if is_measured else []

    def sends(self, study: Study) -> list[str]:
        return study.sent_of_all("The panel of generated text", _prompts(study))

    def reach(self, study: Study) -> list[str]:
        prompts, tokens, name = _prompts(study), study.preset.generated_tokens, f"{GENERATED}.regret"
        if prompts < PROMPT.fewest:
            return [f"{name} cannot be decided with {counted(prompts, 'prompt')}: it takes {PROMPT.fewest} or more."]
        needed = math.ceil(unseen_rate([1] * prompts, interval_level(prompts, prompts)) / MARGINS.kl)
        return [
            f"{name} can pass with {prompts} prompts if their replies have {needed} tokens or more, of at most"
            f" {tokens}. A clear loss shows after {min(prompts, FIRST_LOOK)}."
        ]

    def cost(self, study: Study) -> Cost:
        rates, reply, conditions = study.rates, study.preset.generated_tokens, _conditions(study)
        read = (1 + len(conditions)) * _PROMPT_TOKENS + ("long" in conditions) * _long_tokens(study)
        written = (1 + len(conditions)) * reply
        each = (2 * read + written) / rates.prefill + written / rates.decode
        return Cost(len(_arms(study)) * _prompts(study) * each + START_S)
