"""The panel of generated text in `ec show`: the replies with the largest regret, token by token."""

from enginecompare.base.errors import EcError
from enginecompare.blocks.generated.course import Course
from enginecompare.blocks.generated.records import CONDITIONS, ReplyScore, Slot
from enginecompare.blocks.generated.regret import regrets_of
from enginecompare.blocks.generated.saved import SavedRows, load
from enginecompare.blocks.generated.scoring import Scoring
from enginecompare.display.exhibits import Choice, Exhibits, Passage, Token, token_texts
from enginecompare.runs.run import Run


def _passage(run: Run, course: Course, scoring: Scoring, slot: Slot, score: ReplyScore) -> Passage:
    saved, speller = load(run, score.rows_sha256 or "", SavedRows), scoring.speller
    rows, prompt = saved.passes[saved.scored], scoring.prompts.of(slot.content)[slot.prompt_index]
    texts = token_texts(speller.pieces[token] for token in rows.tokens)
    tokens = [
        Token(text, regret, speller.text(top[:1]), speller.text([token]))
        for text, regret, top, token in zip(texts, regrets_of(rows).tolist(), rows.top_ids, rows.tokens, strict=True)
    ]
    place = f"{prompt.entry.id}, {CONDITIONS[slot.condition]}"
    return Passage(
        score.arm, course.plan.panel.teacher, "regret", place, [Token(f"{prompt.chat.in_words()}\n\n"), *tokens]
    )


def _size(score: ReplyScore) -> tuple[float, float]:
    sums = score.known or score.from_text
    return (sums.blunder_regret / max(1, sums.blunders), sums.regret) if sums else (0, 0)


def regret_exhibits(run: Run, course: Course, choice: Choice) -> Exhibits:
    exhibits = Exhibits()
    arms = [arm for arm in course.participants if arm in choice.arms and "tokens" in choice.kinds]
    try:
        scoring = Scoring(run, course) if arms else None
        for arm in arms:
            assert scoring
            # The run knows only each reply's sums, so more are opened than will be shown.
            ranked = sorted(course.scored[arm].items(), key=lambda item: _size(item[1]), reverse=True)
            found = [_passage(run, course, scoring, *item) for item in ranked[: 20 * choice.limit] if _size(item[1])[1]]
            exhibits.passages += sorted(found, key=lambda one: -(one.tokens[one.worst].value or 0))[: choice.limit]
    except EcError as error:
        exhibits.notes.append(f"The generated text cannot be shown: {error}")
    return exhibits
