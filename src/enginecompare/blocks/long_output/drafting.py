"""Block L in `ec init`."""

from statistics import fmean

from enginecompare.base.text import counted
from enginecompare.compare.intervals import units_to_pass
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import MARGINS, START_S, Cost, Drafter, Study
from enginecompare.protocol.stages import AnalysisSizes
from enginecompare.protocol.tasks import Recall

_ANSWER_TOKENS, _RECALL_TOKENS = 512, 64


def _prompts(study: Study) -> int:
    """Every graded one is sent."""
    return (
        study.prompt_count
        if study.is_graded or study.wishes.take
        else min(study.preset.long_prompts, study.prompt_count)
    )


def _sends_prompts(study: Study) -> bool:
    return bool(study.own_prompts or not study.wishes.recall)


def _has_answers(study: Study) -> bool:
    return study.is_graded or not _sends_prompts(study)


def _caps(study: Study) -> tuple[int, ...]:
    if not _has_answers(study):
        return study.preset.caps
    context = (study.model and study.model.context_tokens) or 2**20
    return (min(max(_ANSWER_TOKENS, *study.preset.caps), context // 2),)


def _recall_prompts(study: Study) -> int:
    return sum(len(recall.depths) * recall.per_depth for recall in (Recall(length=n) for n in study.wishes.recall))


class StagesDrafter(Drafter):
    reads = "prompts"

    def is_default(self, study: Study, is_alone: bool) -> bool:
        return study.is_graded or bool(study.wishes.recall)

    def reads_prompts(self, study: Study) -> bool:
        return _sends_prompts(study)

    def write(self, draft: Draft, study: Study) -> None:
        caps, arms = _caps(study), [arm.name for arm in study.sent_to]
        nonce = {"nonce": study.nonce_place} if study.nonce_place and not study.is_graded else {}
        contents: dict[str, object] = {"prompts": {"tasks": ["prompts"], **nonce}} if _sends_prompts(study) else {}
        for length in study.wishes.recall:
            draft.section(f"Facts that are planted at several depths of a prompt of {length:,} tokens.")
            draft.table("tasks", f"recall-{length}", recall={"length": length})
            contents[f"recall-{length}"] = {"tasks": [f"recall-{length}"]}
        if _has_answers(study):
            draft.section(
                "Block L: graded answers. The first arm is asked twice, to show how many change by themselves."
            )
            stage = {"cap": caps[0]}
            stages = {"answers": stage} | ({"repeat": stage | {"arms": arms[:1]}} if len(arms) > 1 else {})
        else:
            draft.section(
                "Block L: long replies, in stages. More prompts narrow the intervals; more replicates hardly do."
            )
            most = max(_prompts(study), _recall_prompts(study))
            stages = {f"L{n}": {"cap": cap, "prompts": most} for n, cap in enumerate(caps, 1)}
        draft.table("block_l", arms=arms, contents=contents, stages=stages)

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        if baseline not in study.sent_to or candidate not in study.sent_to:
            return []
        return ["l.passed"] if _has_answers(study) else ["l.loops", *(["l.passed"] if study.wishes.recall else [])]

    def sends(self, study: Study) -> list[str]:
        if study.own_prompts is None:
            return []
        where = "the user's last message" if study.nonce_place == "last-message" else "the first message"
        how = (
            "at temperature 0, with nothing added"
            if study.is_graded
            else f"with a line of random digits to open {where}"
        )
        return [f"Block L sends the prompts {how}.", *study.sent_of_all("Block L", _prompts(study))]

    def reach(self, study: Study) -> list[str]:
        prompts = _prompts(study) * _sends_prompts(study) + _recall_prompts(study)
        cap, min_loop, sentences = max(_caps(study)), AnalysisSizes().min_loop, []
        main = ("l.passed", MARGINS.passed) if _has_answers(study) else ("l.loops", MARGINS.loops)
        for name, margin in (("l.errors", MARGINS.errors), main):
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
                    f"{name} can pass with {prompts:,} prompts: its margin of {100 * margin:g} points takes {needed} if"
                    " the arms never disagree, and more if they do."
                )
        return sentences

    def cost(self, study: Study) -> Cost:
        rates, wishes = study.rates, study.wishes
        reply_tokens = _caps(study)[0] // 4 if _has_answers(study) else sum(_caps(study))
        seconds = _prompts(study) * _sends_prompts(study) * reply_tokens / rates.decode
        if wishes.recall:
            seconds += _recall_prompts(study) * (fmean(wishes.recall) / rates.prefill + _RECALL_TOKENS / rates.decode)
        return Cost((len(study.served) + _has_answers(study)) * seconds + len(study.served) * START_S)
