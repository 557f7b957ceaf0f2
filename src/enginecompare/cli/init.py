from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.text import ec_command
from enginecompare.cli import options
from enginecompare.cli.output import emit

_ARM_HELP = (
    "A transformers dtype (float16), a quantisation to make (Q4_0) with any flags of llama-quantize, a .gguf file or "
    "a quoted pattern of them, a URL or "
    "URL#MODEL, ADAPTER[@VERSION]:MODEL [--setting value ...], image:REFERENCE [ARGUMENTS] or command:COMMAND. Repeat"
    " it for each arm; the first is the baseline."
)


def _rates(given: list[str] | None) -> tuple[float, ...]:
    try:
        return tuple(sorted({float(rate) for rate in options.names(given)}))
    except ValueError:
        raise InputError(
            f"--rates takes requests a second, such as 0.5,1,2, and not {' '.join(given or ())!r}."
        ) from None


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the protocol goes.")],
    arm: Annotated[list[str] | None, typer.Option(metavar="[NAME=]FORM", help=_ARM_HELP)] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="ID|DIR", help="A Hub id, with @REVISION if you like; a folder; or a .gguf file."),
    ] = None,
    text: options.Text = None,
    prompts: Annotated[
        Path | None,
        options.path_option("--prompts", "PATH", "Prompts to send, in the same forms. Any answers in them are graded."),
    ] = None,
    field: options.Field = None,
    answer_field: Annotated[str | None, typer.Option(metavar="NAME", help="The one that holds the answer.")] = None,
    check: Annotated[
        str | None,
        typer.Option(
            metavar="HOW", help="exact, contains, pattern, number, choice, tools or none. Default: by the answer."
        ),
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="HOW", help="What is one prompt of a text file: lines, paragraphs or whole.")
    ] = None,
    take: Annotated[
        int | None, options.count_option("--take", "Send this many prompts. Default: by --size, or all graded ones.")
    ] = None,
    nonce: Annotated[
        str | None, typer.Option(metavar="PLACE", help="start, or last-message to keep a shared prefix cacheable.")
    ] = None,
    lengths: Annotated[
        list[str] | None, typer.Option(metavar="N,N", help="Time the prompts after filler, at these lengths in tokens.")
    ] = None,
    recall: Annotated[
        list[str] | None,
        typer.Option(metavar="N,N", help="Ask for facts that are planted in prompts of these lengths."),
    ] = None,
    size: Annotated[str, typer.Option(metavar="PRESET", help="small, medium or large.")] = "small",
    blocks: Annotated[
        list[str] | None, typer.Option(metavar="q,t,l", help="Default: Q and T, as far as the arms allow.")
    ] = None,
    teacher: Annotated[
        str | None,
        typer.Option(metavar="ARM|FORM", help="Of Block Q: an arm, a sketch or `none`. Default: the model."),
    ] = None,
    windows: Annotated[
        str | None, typer.Option(metavar="N|all", help="Score so many windows. Default: as many as --size takes.")
    ] = None,
    window_tokens: Annotated[int | None, options.count_option("--window-tokens", "The length of a window.")] = None,
    like_llama_perplexity: Annotated[
        bool, typer.Option("--like-llama-perplexity", help="Score the rows that llama-perplexity scores.")
    ] = False,
    exact_rows: Annotated[
        bool, typer.Option("--exact-rows", help="Store every row whole, in place of the teacher's sketch.")
    ] = False,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Pick the closest file that is no larger, such as 4.5GB.")
    ] = None,
    margin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=N", help="Set a margin, such as kl=0.05 or top1=2%, and pick the smallest file within it."
        ),
    ] = None,
    generated: Annotated[
        bool, typer.Option("--generated", help="Score the arms' greedy replies, even where they give rows.")
    ] = False,
    conditions: Annotated[
        list[str] | None,
        typer.Option(
            metavar="cache,load,long,sampling", help="Ask whether these change the precision of generated text."
        ),
    ] = None,
    rates: Annotated[
        list[str] | None, typer.Option(metavar="N,N", help="Also send requests at random, at these rates a second.")
    ] = None,
    ttft_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="With --rates: the limit on the time to the first token.")
    ] = None,
    token_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="With --rates: the limit on the time per token.")
    ] = None,
    load_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="With --rates: how long each lasts in a round.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the protocol for a study of your own."""
    from enginecompare.drafts.arm_forms import parse_arms
    from enginecompare.drafts.drafter import LoadWishes, Wishes
    from enginecompare.workflow.init import init

    has_limit = ttft_limit is not None or token_limit is not None
    if bool(rates) != has_limit or (load_seconds is not None and not rates):
        raise InputError("Sustained load needs --rates and a limit, as in: --rates 1,2,4 --ttft-limit 2")
    load = LoadWishes(rates=_rates(rates), ttft_limit_s=ttft_limit, token_limit_s=token_limit, seconds=load_seconds)
    sample = options.windows(windows)
    wishes = Wishes(
        arms=parse_arms(arm or []),
        model=model,
        text=text,
        prompts=prompts,
        text_field=field,
        size=size,
        blocks=options.names(blocks),
        load=load if rates else None,
        teacher=teacher,
        windows=None if sample == "all" else sample,
        whole_text=sample == "all",
        window_tokens=window_tokens,
        like_llama_perplexity=like_llama_perplexity,
        exact_rows=exact_rows,
        max_size=options.size(max_size),
        margins=options.margins(margin),
        generated=generated,
        answer_field=answer_field,
        check=check,
        split=split,
        take=take,
        nonce=nonce,
        lengths=tuple(sorted(set(options.counts("--lengths", lengths)))),
        recall=tuple(sorted(set(options.counts("--recall", recall)))),
        conditions=options.names(conditions),
    )
    made = init(folder.expanduser(), wishes)
    what = f"arms {', '.join(made.arms)}; Block {', '.join(made.blocks).upper()}"
    emit(as_json, made, [*made.understood, f"Wrote {made.protocol}: {what}.", made.cost_in_words(), *made.reach])
    note(f"Next: {ec_command('run', '--protocol', folder)}")
