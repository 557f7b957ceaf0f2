"""Block Q in `ec init`."""

from enginecompare.base.console import note
from enginecompare.blocks.precision.differences import MIN_CLUSTERS, what_documents_miss
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import Cost, Drafter, Study, Wishes, texts_in
from enginecompare.drafts.presets import START_S
from enginecompare.protocol.bundle import DEFAULT_PROTOCOL, find_protocol, load_bundle
from enginecompare.protocol.sources import Source


def _default_text() -> Source:
    return load_bundle(find_protocol(DEFAULT_PROTOCOL)).protocol.sources["docutils"]


class PanelDrafter(Drafter):
    reads = "text"

    def is_default(self, study: Study, is_alone: bool) -> bool:
        return study.has_weights and any(arm.gives_rows for arm in study.arms)

    def write(self, draft: Draft, study: Study) -> None:
        _write_documents(draft, study.wishes)
        teacher = study.teacher
        assert teacher
        draft.section(
            "Block Q: each arm's next-token distributions against the teacher's. Add `passes = { ARM = 2 }` for a noise"
            " floor."
        )
        draft.table(
            "panels",
            "pa",
            kind="teacher",
            teacher=teacher.name,
            arms=[arm.name for arm in study.arms if arm is not teacher] or [teacher.name],
            documents=["text"],
            lengths=[study.preset.window_tokens],
            windows=study.preset.windows,
        )

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        return ["pa.kl", "pa.top1"] if baseline.gives_rows and candidate.gives_rows else []

    def reach(self, study: Study) -> list[str]:
        wishes, windows = study.wishes, study.preset.windows
        texts = texts_in(wishes.text, wishes.text_field) if wishes.text else _default_text().model_dump()["include"]
        documents = min(windows, len(texts))
        if documents < MIN_CLUSTERS:
            return [
                f"pa.kl and pa.top1 can pass only if the text fills {MIN_CLUSTERS} windows of"
                f" {study.preset.window_tokens} tokens; {what_documents_miss(documents)}."
            ]
        return [
            "pa.kl and pa.top1 pass arms whose rows are the same, and decide a gap that lies well within or beyond"
            f" its margin; {what_documents_miss(documents)}."
        ]

    def cost(self, study: Study) -> Cost:
        captured = sum(arm.gives_rows for arm in study.arms)
        tokens = study.preset.windows * study.preset.window_tokens * captured
        vocab = study.model.config.get("vocab_size", 0) if study.model else 0
        return Cost(tokens / study.rates.prefill + START_S * captured, 4 * vocab * tokens)


def _write_documents(draft: Draft, wishes: Wishes) -> None:
    if wishes.text:
        draft.few_documents = len(texts_in(wishes.text, wishes.text_field)) < MIN_CLUSTERS
        if draft.few_documents:
            note(
                f"{wishes.text} holds fewer than four documents, so intervals are by window and speak for this text"
                " only."
            )
        draft.section("Your text: a document for each file, or for each record of a JSON Lines or CSV file.")
        draft.local_source("text", wishes.text)
        draft.table("documents", "text", source="text", field=wishes.text_field)
        return
    draft.section(
        "Public-domain prose and code. Your own text would say more about your own use: see `ec init --text`."
    )
    draft.table("sources", "text", **_default_text().model_dump(exclude_defaults=True))
    draft.table("documents", "text", source="text", skip_chars=4096)
