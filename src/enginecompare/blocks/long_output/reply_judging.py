"""Analysing and judging the saved replies of a receipt, which needs no engine."""

from pathlib import Path

from enginecompare.base.console import progress, warn
from enginecompare.base.files import inside
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import write_json
from enginecompare.blocks.long_output.analysis_record import Analyses, ReplyAnalysis, analyses_beside, by_text
from enginecompare.blocks.long_output.checkers.judge import Judge
from enginecompare.blocks.long_output.receipt import LongRequest, StagesReceipt
from enginecompare.blocks.long_output.reply_analysis import analyse_reply
from enginecompare.blocks.long_output.reply_texts import read_reply_text
from enginecompare.blocks.long_output.stages import declared_stages
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import load_prompts, load_tokenizer
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.sources import ImageSource
from enginecompare.runs.run import Run

# Raised when a reply would be analysed otherwise, so that stored analyses are made again.
_METHOD = 1


def sandbox_image(protocol: Protocol) -> str | None:
    image = protocol.sources.get(protocol.block_l.sandbox_image or "") if protocol.block_l else None
    return image.reference if isinstance(image, ImageSource) else None


class ReplyJudging:
    def __init__(self, run: Run) -> None:
        self._checkers = {prompt.entry.id: prompt.checker for prompt in load_prompts(run, "l").prompts}
        self._tokenizer, self._sizes = load_tokenizer(run), declared_stages(run.protocol).analysis
        self._judge = Judge(run.bundle.under, sandbox_image(run.protocol))

    def analysis(self, request: LongRequest, text_folder: Path) -> ReplyAnalysis:
        text = read_reply_text(inside(text_folder, request.text_file), request.text_file_sha256)
        analysis = analyse_reply(text, request.finish_reason, request.completion_tokens, self._tokenizer, self._sizes)
        analysis.request_id, analysis.text_file_sha256 = request.request_id, request.text_file_sha256
        checker = self._checkers[request.prompt_id]
        assert checker
        # What came before an error is not an answer: it is judged as empty, so no code of it runs.
        content, calls = ("", []) if request.error else (text.content, text.tool_calls)
        analysis.check = self._judge.judge(checker, content, text.reasoning, calls)
        return analysis


def analyse_replies(run: Run, name: str | Path, text_folder: Path, *, again: bool = False) -> None:
    """Bring a receipt's analysis up to date. Replies that were left unchecked are tried again."""
    if (receipt := run.read(name, StagesReceipt)) is None:
        return
    place, index, sizes = analyses_beside(Path(name)), PROMPT_INDEX.path("l"), declared_stages(run.protocol).analysis
    inputs = run.inputs(index, name) if isinstance(name, str) else run.inputs(index)
    settings, earlier = fingerprint(_METHOD, sizes.declared(), inputs[index]), run.read(place, Analyses)
    known = by_text(earlier.results if earlier and earlier.fingerprint == settings and not again else [])

    results, todo = [], []
    for request in receipt.requests:
        analysis = known.get((request.request_id, request.text_file_sha256))
        if analysis is None or (analysis.check.is_unchecked and (text_folder / request.text_file).is_file()):
            todo.append(request)
        else:
            results.append(analysis)
    if todo:
        judging = ReplyJudging(run)
        with progress(f"Analysing the replies of {receipt.label}", len(todo)) as advance:
            for request in todo:
                analysis = judging.analysis(request, text_folder)
                if (published := analysis.check.published()) != analysis.check:
                    write_json(
                        inside(text_folder, request.text_file.replace(".json.gz", ".check.json")), analysis.check
                    )
                analysis.check = published
                results.append(analysis)
                advance(1)
    results.sort(key=lambda analysis: analysis.request_id)
    for reason in sorted({analysis.check.reason for analysis in results if analysis.check.is_unchecked}):
        remedy = run.command("block-l", receipt.label, "--analyse")
        warn(f"Some replies are unchecked: {reason} Then, for this arm and any later one: {remedy}", cause=str(reason))
    run.write(
        place, Analyses(label=receipt.label, fingerprint=settings, sizes=sizes.model_dump(), results=results), inputs
    )
