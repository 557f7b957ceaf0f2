"""Block T in `ec init`."""

import math

import psutil

from enginecompare.base.console import note
from enginecompare.base.gpus import has_gpu
from enginecompare.base.text import listing
from enginecompare.compare.intervals import FIRST_LOOK, LEVEL, level_at, looks, t_quantile, units_to_pass
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import MARGINS, START_S, Cost, Drafter, Study
from enginecompare.protocol.grid import OWN_LENGTH, Rounds

_CAP = Rounds().cap
_BYTES_PER_WEIGHT = 4
# A queue starts empty in each round, and needs many times the limit to show what it does.
_LOAD_S_PER_LIMIT, _LEAST_LOAD_S = 10, 10


def _fit_side_by_side(study: Study) -> bool:
    """Engines on a GPU take all of its memory. Of a command or an image, ec does not know what it takes."""
    weights = (study.model and study.model.weights) or 0
    if has_gpu() or any(arm.kind in ("command", "image") for arm in study.timed):
        return False
    return _BYTES_PER_WEIGHT * weights * len(study.timed) < psutil.virtual_memory().available / 2


def _load_seconds(study: Study) -> float:
    load = study.wishes.load
    assert load
    if load.seconds is not None:
        return load.seconds
    return max(_LEAST_LOAD_S, _LOAD_S_PER_LIMIT * (load.ttft_limit_s or 0))


def _lengths(study: Study) -> tuple[int, ...] | None:
    """The user's own prompts are sent as they are, unless lengths were asked for."""
    return study.wishes.lengths or (None if study.own_prompts or study.wishes.times_briefly else study.preset.lengths)


def _rounds_to_pass(study: Study) -> int:
    """The first look at which there are enough batches to pass on failures."""
    cells = len(_lengths(study) or [OWN_LENGTH]) * len(study.preset.levels)
    return next(
        size for size in looks(_CAP) if size * cells >= units_to_pass(MARGINS.errors, level_at(size, looks(_CAP)))
    )


class GridDrafter(Drafter):
    reads = "prompts"

    def suits(self, study: Study) -> bool:
        if unfit := [arm for arm in study.sent_to if arm.why_not_timed]:
            note(
                f"The speed of {listing(arm.name for arm in unfit)} is not measured: {unfit[0].why_not_timed}. Put the"
                " build that you serve with on PATH, or name it as in llama-server@FOLDER:file.gguf."
            )
        return bool(study.timed)

    def is_default(self, study: Study, is_alone: bool) -> bool:
        return self._is_wanted(study, is_alone) and self.suits(study)

    def _is_wanted(self, study: Study, is_alone: bool) -> bool:
        if study.wishes.load or study.wishes.lengths:
            return True
        if study.is_graded or study.wishes.recall:
            note("The answers are graded in Block L. For speed too, which takes far longer, name t among --blocks.")
            return False
        if is_alone or study.model is None:
            return True
        is_asked = study.wishes.prompts or study.wishes.times_briefly
        if study.model.file and not is_asked and all(arm.gives_rows for arm in study.arms):
            note("Only precision is measured. For speed too, which takes far longer, add --blocks q,t.")
            return False
        if study.model.has_chat_template:
            return True
        note(f"{study.model.repo} has no chat template, so only its precision is measured.")
        return False

    def write(self, draft: Draft, study: Study) -> None:
        preset, is_launched = study.preset, any(arm.kind != "url" for arm in study.timed)
        how = "\nSet side_by_side only if the arms fit in memory together, and an idle one costs the others nothing."
        lengths, nonce = _lengths(study), {"nonce": study.nonce_place} if study.nonce_place else {}
        is_brief = study.wishes.times_briefly
        rounds = {"side_by_side": _fit_side_by_side(study)} | (
            {"cap": FIRST_LOOK, "most_passes": 2} if is_brief else {}
        )
        filling = "filled up to each length" if lengths else "kept at their own length"
        draft.section(
            f"Block T: prompts are {filling}, and sent at each level of concurrency.\nThe arms take"
            f" turns in rounds, until every verdict is decided.{how if is_launched else ''}"
        )
        draft.table(
            "block_t",
            arms=[arm.name for arm in study.timed],
            lengths=lengths,
            levels=[1] if is_brief else preset.levels,
            max_tokens=preset.max_tokens,
            contents={"prompts": {"tasks": ["prompts"], **nonce}},
            rounds=rounds if is_launched else None,
        )
        if load := study.wishes.load:
            draft.section("Requests that arrive at random, at each of these rates a second.")
            draft.table(
                "block_t",
                "sustained",
                rates=load.rates,
                seconds=_load_seconds(study),
                ttft_limit_s=load.ttft_limit_s,
                token_limit_s=load.token_limit_s,
                length=lengths[0] if lengths else None,
                content="prompts",
            )

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        if baseline not in study.timed or candidate not in study.timed or study.wishes.times_briefly:
            return []
        return ["t.decode", "t.ttft", "t.goodput"] if study.wishes.load else ["t.decode", "t.ttft"]

    def sends(self, study: Study) -> list[str]:
        if (own := study.own_prompts) is None:
            return []
        how = (
            f"after filler up to {listing(study.wishes.lengths)} tokens"
            if study.wishes.lengths
            else "at their own length"
        )
        if study.nonce_place == "last-message":
            nonce = "the user's last message, so that a cache can hold only what comes before"
        else:
            nonce = "the first message, so that no cache can serve it"
            nonce += (
                ". To keep their shared opening cacheable, give --nonce last-message" if own.shares_a_prefix else ""
            )
        sentence = f"Block T takes the prompts in turn, {how}. A line of random digits opens {nonce}."
        return [sentence, *study.sent_of_all("Block T", study.prompt_count)]

    def reach(self, study: Study) -> list[str]:
        if len(study.timed) < 2:
            return []
        # Equal arms then pass in 39 runs of 40, or earlier.
        errors = t_quantile(level_at(_CAP, looks(_CAP)), _CAP - 1) + t_quantile(LEVEL, _CAP - 1)
        noise = math.log1p(MARGINS.speed) * math.sqrt(_CAP) / errors
        return [
            f"Block T can pass equal speeds if their ratio varies by up to {noise:.0%} from round to round. A pass"
            f" takes about {_rounds_to_pass(study)} of the {_CAP} rounds, and a clear regression {FIRST_LOOK}."
        ]

    def cost(self, study: Study) -> Cost:
        preset, rates, rounds = study.preset, study.rates, _rounds_to_pass(study)
        replies = [
            length / rates.prefill + preset.max_tokens / rates.decode
            for length in _lengths(study) or preset.lengths[:1]
        ]
        launches = sum(arm.kind != "url" for arm in study.served) * (START_S + replies[0])
        seconds = rounds * (len(study.served) * sum(replies) * sum(preset.levels) + launches)
        if load := study.wishes.load:
            seconds += FIRST_LOOK * len(study.served) * len(load.rates) * _load_seconds(study)
        return Cost(seconds)
