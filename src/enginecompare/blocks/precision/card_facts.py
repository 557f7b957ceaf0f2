"""What a model card was measured on, so that a stranger can tell which other figures it may stand beside."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from enginecompare.base import figures
from enginecompare.base.text import listing
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.records import PANEL_PLAN, TextShare
from enginecompare.blocks.precision.standings import Standing
from enginecompare.blocks.precision.tables import describe_size
from enginecompare.blocks.records import Records
from enginecompare.display.page import Facts, listed, listed_settings, sentences
from enginecompare.protocol.model import Arm, Protocol

_HOW_IT_RUNS = ("engine", "build", "image", "checkout", "drafter", "config", "shape")


def _settings(arm: Arm) -> Mapping[str, object]:
    return arm.settings | arm.capture_settings


def changes(protocol: Protocol, first: str, second: str) -> str:
    """How the second of two arms is run otherwise than the first."""

    def described(name: str) -> Mapping[str, object]:
        arm = protocol.arms[name]
        command = {"command": " ".join(arm.command)} if arm.command else {}
        return {**arm.declared(*_HOW_IT_RUNS), **command, **arm.env, **_settings(arm)}

    before, after = described(first), described(second)
    changed = {name: value for name, value in after.items() if before.get(name) != value}
    return listed_settings(changed | {name: "its default" for name in before if name not in after})


def describe_share(share: TextShare) -> str:
    part = share.characters_taken / share.characters
    amount = figures.percent(part) if part >= 0.001 else "under 0.1%"
    if share.documents == 1:
        return f"the first {amount} of {share.characters:,} characters"
    documents = f"{share.documents_taken:,} of {share.documents:,} documents"
    return f"{amount} of {share.characters:,} characters, from the start of {documents}"


def _model(records: Records, arms: Sequence[Standing]) -> str:
    checkpoints = [arm.checkpoint for arm in arms if arm.checkpoint]
    if not checkpoints:
        return ""
    origin = records.origin_of(checkpoints[0].key) or checkpoints[0]
    weights = next((one.facts.weights for one in checkpoints if one.facts.weights), None)
    return origin.description + (f", {weights:,} weights" if weights else "")


def _text(records: Records, panel: str) -> str:
    spec, plan = records.protocol.panels[panel], records.run.find(PANEL_PLAN, panel)
    documents = (records.protocol.documents[name] for name in spec.documents)
    keys = dict.fromkeys(one.source or records.protocol.pools[one.pool or ""].source for one in documents)
    named = listed(records.sources[key].description for key in keys or [spec.source] if key in records.sources)
    return sentences(named, f"The windows hold {describe_share(plan.text)}" if plan and plan.text else "")


def _rows(records: Records, derived: PanelFigures) -> str:
    panel, spec = derived.panel, records.protocol.panels[derived.panel.name]
    shortest, *_, longest = sorted([window.n_tokens for window in panel.windows] * 2)
    tokens = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    which = f"the last {spec.scored_rows:,} rows are" if spec.scored_rows else "every row is"
    if records.protocol.scores_chats(panel.name):
        which = "in conversations only the assistant's turns are"
    elif spec.cut == "llama-perplexity":
        which = f"the second half is, as by llama-perplexity -c {longest},"
    return sentences(
        describe_size(panel), f"A window has {tokens} tokens" + f", and {which} scored" * (not spec.source)
    )


def _build(records: Records, name: str) -> str:
    facts = records.build_facts(name)
    found = (next((str(one[key]) for one in facts if one.get(key)), "") for key in ("version", "build"))
    return listed(filter(None, found)) or records.protocol.arms[name].engine


def _by_arm(names: Sequence[str], describe: Callable[[str], str]) -> Iterator[str]:
    """Each description once, with the arms that it is of unless it is of all."""
    described = {name: describe(name) for name in names}
    for text in filter(None, dict.fromkeys(described.values())):
        own = [name for name in names if described[name] == text]
        yield text if len(own) == len(names) else f"{text} ({listing(own, 8)})"


def card_facts(records: Records, derived: PanelFigures, teacher: Standing, arms: Sequence[Standing]) -> Facts:
    protocol, panel = records.protocol, derived.panel
    names = [name for name in dict.fromkeys(arm.name for arm in (teacher, *arms)) if name in protocol.arms]
    published = protocol.panels[panel.name].source
    facts = {
        "Model": _model(records, [teacher, *arms]),
        "Baseline" if panel.kind == "pair" else "Teacher": f"the rows in {published}" if published else teacher.name,
        "Text": _text(records, panel.name),
        "Rows": _rows(records, derived),
        "Build": "; ".join(_by_arm(names, lambda name: _build(records, name))),
        "Settings": "; ".join(_by_arm(names, lambda name: listed_settings(_settings(protocol.arms[name])))),
    }
    return [(term, sentences(text)) for term, text in facts.items() if text]
