"""The site's pages: which there are, the method page, and the plot of precision against speed."""

import math
from collections.abc import Iterator
from itertools import chain, islice

from matplotlib.artist import Artist

from enginecompare.base import figures
from enginecompare.blocks.records import Records
from enginecompare.compare.decision import SIGNS
from enginecompare.compare.measure import margins_in_words
from enginecompare.display.canvas import (
    Canvas,
    linear_ticks,
    name_points,
    plot_settings,
    scale_from_zero,
    shortened,
)
from enginecompare.display.page import Card, Facts, Page, Plot, Section, listed, listed_settings, sentences
from enginecompare.protocol.freeze import Freeze
from enginecompare.protocol.model import Arm, Protocol
from enginecompare.report.searches import causes_page, recipe_page
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.redaction import hide_private


def _arm(arm: Arm) -> str:
    return sentences(
        f"Engine: {arm.engine}",
        f"A second launch of {arm.relaunch_of}" if arm.relaunch_of else "",
        f"Sources: {listed(arm.sources)}" if arm.sources else "",
        f"Launch file: {arm.config}" if arm.config else "",
        f"Settings: {listed_settings(arm.settings)}" if arm.settings else "",
        f"When capturing: {listed_settings(arm.capture_settings)}" if arm.capture_settings else "",
        "Rows are captured token by token" if arm.shape == "decode" else "",
    )


def _sampling(protocol: Protocol) -> Facts:
    sampling = protocol.sampling
    thinking = {True: "On", False: "Off", None: "As the server decides"}[sampling.thinking]
    return [("Temperature", f"{sampling.temperature:g}"), ("Top-p", f"{sampling.top_p:g}"), ("Thinking", thinking)]


def _reading_rule(records: Records) -> Facts:
    asked = {name for name, _ in records.declared}
    judged = (one for name, one in records.measures.items() if name in asked or one.gating not in ("by name", "never"))
    return [
        ("Worse", "The whole 95% interval lies beyond the margin, on the side of a loss."),
        ("Differs", "The same, where there is no teacher to say which arm is right."),
        ("Better", "The whole interval lies on the side of a gain, and reaches beyond the margin."),
        ("Within margin", "Otherwise, the interval rules out a loss beyond the margin."),
        ("Undecided", "None of these holds, or there is too little to go by."),
        ("Not checked", "An arm has not been measured whole, or a finding objects to the decision."),
        ("Noise floor", "The largest gap between repeats of one arm."),
        ("Margins", sentences(margins_in_words(judged))),
    ]


def _comparisons(protocol: Protocol) -> Facts:
    return [
        (f"{one.candidate} against {one.baseline}", f"{listed(one.measures)}. Unit for precision: the {one.unit}.")
        for one in protocol.comparisons
    ]


def _sources(protocol: Protocol) -> Facts:
    facts = []
    for key in protocol.used_sources:
        source = protocol.sources[key]
        made_from = [f"made from {origin}"] if (origin := source.pins().get("of")) else []
        # Not the URL, which may hold a key.
        shown = (value for name, value in source.pins().items() if name not in ("url", "of"))
        facts.append((key, sentences(source.about, listed([source.kind, *shown, *made_from]))))
    return facts


def _freeze(records: Records) -> Facts:
    freeze = Freeze.in_folder(records.folder / layout.PROTOCOL)
    if freeze is None:
        return []
    amendments = [(f"Amended {amendment.amended_at}", amendment.reason) for amendment in freeze.amendments]
    return [
        ("Protocol", freeze.name),
        ("Frozen", freeze.frozen_at),
        ("Note", freeze.note),
        *(amendments or [("Amendments", "None")]),
        ("SHA-256", freeze.history[-1]),
    ]


def method_facts(records: Records) -> dict[str, Facts]:
    """By heading. What the protocol lacks is left out."""
    protocol = records.protocol
    sections = {"Arms": [(name, _arm(protocol.arms[name])) for name in protocol.used_arms]}
    for results in records.results:
        sections |= results.method() if results.parts else {}
    sections |= {
        "Sampling": _sampling(protocol) if protocol.used_tasks else [],
        "Declared comparisons": _comparisons(protocol),
        "Reading rule": _reading_rule(records),
        "Sources": _sources(protocol),
        "Hardware": [("Machine", records.run.record.hardware), ("GPUs required", str(protocol.gpus or ""))],
        "Freeze": _freeze(records),
    }
    return {
        heading: [(term, hide_private(str(text))) for term, text in facts if text]
        for heading, facts in sections.items()
        if facts
    }


_SCATTER_HEIGHT, _SCATTER_WIDTH = 190, 290


def precision_against_speed(records: Records) -> Iterator[Plot]:
    """The headline's KL against its decode rate, if any arm has both."""
    kl = next(filter(None, (results.divergences() for results in records.results)), None)
    decode = next(filter(None, (results.decode_rates() for results in records.results)), None)
    if kl is None or decode is None:
        return
    parts = [results.headline().part for results in records.results if results.divergences() or results.decode_rates()]
    means = {arm: mean for arm, mean in kl.means.items() if not any(records.has_void_figures(p, arm) for p in parts)}
    finite = {arm: mean for arm, mean in means.items() if math.isfinite(mean)}
    speeds = {arm: spread for arm, spread in decode.rates.items() if arm in finite}
    if not speeds:
        return
    canvas = Canvas("Precision against speed", "Decode, tokens/s a stream", "Mean KL, nats", _SCATTER_HEIGHT)
    legend: dict[str, Artist] = {}
    axes, places = canvas.axes, {}
    scale_from_zero(axes, "y", finite.values())
    axes.set_ylim(top=(axes.transAxes + axes.transData.inverted()).transform((0, 1.08))[1])  # room for a name
    axes.set_xlim(0, 1.15 * max(speed.max for speed in speeds.values()) or 1)
    linear_ticks(axes.xaxis)
    for arm, mean in finite.items():
        look = records.look(arm)
        if speed := speeds.get(arm):
            name = f"{shortened(arm, 24)} (teacher)" if arm == kl.teacher else shortened(arm, 24)
            axes.plot([speed.min, speed.max], [mean, mean], color=look["color"], clip_on=False, zorder=3)
            (legend[name],) = axes.plot(speed.median, mean, markersize=8, clip_on=False, zorder=4, **look)
            places[name] = speed.median, mean
        else:
            name = f"{shortened(arm, 20)} (not timed)"
            legend[name] = axes.axhline(mean, color=look["color"], linestyle=":", linewidth=1.2)
            places[name] = axes.get_xlim()[1], mean
    unnamed = name_points(axes, places, _SCATTER_WIDTH, _SCATTER_HEIGHT)
    points = (
        f"{arm}, {figures.nats(finite[arm])} nats at {speed.median:.1f} tokens/s" for arm, speed in speeds.items()
    )
    caption = f"Lower and further right is better. {kl.scope}; {decode.scope}; bars span the replicates."
    if infinite := [arm for arm in means if arm not in finite]:
        caption += f" Infinite, and so not drawn: {'; '.join(infinite)}."
    alt = f"Mean KL against decode rate: {'; '.join(points)}."
    yield canvas.finish("precision-speed", alt, caption, {name: legend[name] for name in unnamed})


def _overview(records: Records, blocks: list[Page], card_plot: Plot | None) -> Page:
    """With the one plot that carries the answer: of a ladder its sizes, and else of the measure that matters most."""
    plots = [plot for page in blocks for plot in page.plots]
    telling = sorted(records.declared_decisions, key=lambda one: list(SIGNS).index(one.outcome))
    names = [f"difference-{one.measure.part}-{one.measure.metric}" for one in telling]
    paired = (plot for name in names for plot in plots if plot.name == name)
    choices = chain(
        [card_plot] if records.ladder and card_plot else [], precision_against_speed(records), paired, plots
    )
    return Page("index", "Overview", sections=[Section("At a glance", plots=[*islice(choices, 1)])], template="answer")


def _method(summary: Summary) -> Page:
    sections = [
        Section(heading, lead=summary.arms if heading == "Arms" else [], facts=facts)
        for heading, facts in method_facts(summary.records).items()
    ]
    return Page("method", "Method", "What was measured and how it is read, from this run's protocol.", sections)


def _card(card: Card, plot: Plot | None, conclusions: list[str], caveats: list[str]) -> Page:
    sections = [
        Section("Size against precision", plots=[plot] if plot else []),
        Section("The files", lead=[card.table], sentences=conclusions, tables=card.further),
        Section("Caveats", sentences=caveats),
        Section("How it was measured", facts=card.facts),
    ]
    about = f"To paste elsewhere, take {layout.CARD} and {layout.CARD_PLOT}."
    return Page("card", card.table.title, about, sections, template="card")


def site_pages(summary: Summary, card_plot: Plot | None) -> list[Page]:
    with plot_settings():
        pages = (results.page(tables) for results, tables in summary.block_tables.items())
        blocks = [page for page in pages if page.sections]
        overview = _overview(summary.records, blocks, card_plot)
        searches = [causes_page(summary.explanations)] if summary.explanations else []
        searches += [recipe_page(summary.recipe)] if summary.recipe else []
    return [
        overview,
        *([_card(summary.card, card_plot, summary.card_conclusions, summary.card_caveats)] if summary.card else []),
        *searches,
        *blocks,
        Page("findings", "Findings", "What the audit of this run's records shows.", template="findings"),
        _method(summary),
        Page("reproduce", "Reproduce", "Check these figures, or measure them again.", template="reproduce"),
    ]
