"""The panel of generated text in `ec init`."""

import math
from typing import get_args

from enginecompare.base.console import format_duration
from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, enumerated, resolve_name
from enginecompare.blocks.generated.measures import PROMPT
from enginecompare.blocks.generated.plan import FIRST_LOOK, interval_level, reply_tokens, ways_of
from enginecompare.changes.change import PATHS
from enginecompare.compare.intervals import unseen_rate
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import MARGINS, START_S, Cost, Drafter, Study
from enginecompare.protocol.generated import GENERATED, Condition

_PROMPT_TOKENS = 64
_STREAMS = 4


_KNOWN: tuple[Condition, ...] = get_args(Condition)


def _asked(study: Study) -> list[str]:
    return [resolve_name("condition", name, _KNOWN) for name in study.wishes.conditions]


def _conditions(study: Study) -> list[str]:
    called_for = {path for paths in study.by_text.values() for path in paths}
    return list(dict.fromkeys([*_asked(study), *(name for name in _KNOWN if name in called_for)]))


def _optional(study: Study) -> list[str]:
    """Those that are tried only because anything may differ in a server."""
    needed = {path for pair, paths in study.by_text.items() if "stopping" not in paths for path in paths}
    return [name for name in _conditions(study) if name in ("cache", "load") and name not in {*needed, *_asked(study)}]


def _arms(study: Study) -> list[ArmSpec]:
    if not study.generates:
        return list(dict.fromkeys(arm for pair in study.by_text for arm in pair if arm != study.teacher))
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

    def is_called_for(self, study: Study) -> bool:
        return bool(study.by_text)

    def write(self, draft: Draft, study: Study) -> None:
        if study.teacher is None:
            raise InputError("Generated text is scored by a teacher. Give --model with its weights, or --teacher.")
        conditions = _conditions(study)
        draft.section(
            "Block Q, from generated text: the arms answer at temperature 0, and the teacher scores what they sent."
            + ("" if conditions else '\nAdd `conditions = ["cache", "load", "long", "sampling"]` to check those too.')
        )
        draft.table(
            "generated",
            teacher=study.teacher.name,
            arms=[arm.name for arm in _arms(study)],
            tasks=["prompts"],
            prompts=_prompts(study),
            max_tokens=study.preset.generated_tokens,
            conditions=conditions or None,
            optional_conditions=_optional(study) or None,
            streams=_STREAMS if "load" in conditions else None,
            long_tokens=_long_tokens(study) if "long" in conditions else None,
            # Each look starts the teacher again, and the arms that ec starts.
            stop_early=study.is_small or None,
        )

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        is_measured = candidate in _arms(study) and baseline in (study.teacher, *_arms(study))
        is_needed = study.generates or (baseline, candidate) in study.by_text
        return [f"{GENERATED}.regret", f"{GENERATED}.blunders"] if is_measured and is_needed else []

    def sends(self, study: Study) -> list[str]:
        return study.sent_of_all("The panel of generated text", _prompts(study))

    def reach(self, study: Study) -> list[str]:
        prompts, tokens, name = _prompts(study), study.preset.generated_tokens, f"{GENERATED}.regret"
        if prompts < PROMPT.fewest:
            return [f"{name} cannot be decided with {counted(prompts, 'prompt')}: it takes {PROMPT.fewest} or more."]
        needed = math.ceil(unseen_rate([1] * prompts, interval_level(prompts, prompts)) / MARGINS.kl)
        paths = [PATHS[path] for path in PATHS if any(path in own for own in study.by_text.values())]
        added, seconds = [], format_duration(self.cost(study).seconds)
        if not study.generates:
            added = [f"What differs acts on {enumerated(paths)}, so generated text is added for that ({seconds})."]
        return [
            *added,
            f"{name} can pass with {prompts} prompts if their replies have {needed} tokens or more, of at most"
            f" {tokens}. A clear loss shows after {min(prompts, FIRST_LOOK)}.",
        ]

    def cost(self, study: Study) -> Cost:
        rates, reply, conditions = study.rates, study.preset.generated_tokens, _conditions(study)
        read = len(ways_of(conditions)) * _PROMPT_TOKENS + ("long" in conditions) * _long_tokens(study)
        written = sum(reply_tokens(way, reply) for way in ways_of(conditions))
        each = (2 * read + written) / rates.prefill + written / rates.decode
        usual = min(_prompts(study), 2 * FIRST_LOOK) if study.is_small else _prompts(study)
        return Cost(len(_arms(study)) * usual * each + START_S)
