"""Analysing a Block L receipt's saved replies, which needs no engine."""

from pathlib import Path

from enginecompare.base.console import progress, warn
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json
from enginecompare.base.version import ANALYSIS_VERSION
from enginecompare.prompts.prompt_set import load_prompts, load_tokenizer
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.serving.reply_judging import ReplyJudging, judge_for


def analysis_name(receipt: str | Path) -> str | Path:
    name = Path(receipt).with_name(layout.analysis_beside(Path(receipt).name))
    return name if isinstance(receipt, Path) else name.as_posix()


def analyse_replies(run: Run, name: str | Path, text_folder: Path, *, again: bool = False) -> Json | None:
    """Bring a receipt's analysis up to date. Replies that were left unchecked are tried again."""
    receipt, earlier = run.read(name, "block-l"), run.read(analysis_name(name), "reply-analysis")
    if receipt is None or run.protocol.block_l is None:
        return None
    sizes = run.protocol.block_l.analysis
    inputs = run.inputs(layout.prompt_index("l"), *([name] if isinstance(name, str) else []))
    settings = fingerprint(ANALYSIS_VERSION, sizes.declared(), inputs[layout.prompt_index("l")])
    usable = earlier["results"] if earlier and earlier["fingerprint"] == settings and not again else []
    results = {(result["request_id"], result["text_file_sha256"]): result for result in usable}
    requests = {(r["request_id"], r["text_file_sha256"]): r for stage in receipt["stages"] for r in stage["requests"]}
    todo = [
        key
        for key, request in requests.items()
        if key not in results
        or (results[key]["check"]["status"] == "unchecked" and (text_folder / request["text_file"]).is_file())
    ]
    if todo:
        checkers = {prompt.id: prompt.checker or {} for prompt in load_prompts(run, "l").prompts}
        judging = ReplyJudging(load_tokenizer(run), sizes, judge_for(run.bundle), checkers, text_folder)
        with progress(f"Analysing the replies of {receipt['label']}", len(todo)) as advance:
            for key in todo:
                results[key] = judging.result(requests[key])
                advance(1)
    kept = sorted((results[key] for key in requests), key=lambda result: result["request_id"])
    for reason in sorted({result["check"]["reason"] for result in kept if result["check"]["status"] == "unchecked"}):
        warn(f"Some replies are unchecked: {reason} Then run `ec block-l {receipt['label']} --analyse`.")
    body = {"label": receipt["label"], "fingerprint": settings, "sizes": sizes.model_dump(), "results": kept}
    run.write(analysis_name(name), "reply-analysis", body, inputs)
    return run.read(analysis_name(name), "reply-analysis")
