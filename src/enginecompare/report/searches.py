"""The tables and pages of a run's searches: why an arm is worse, and what went into a mix."""

import shlex
from collections.abc import Iterator, Sequence

from enginecompare.base import figures
from enginecompare.base.files import format_bytes
from enginecompare.display.page import Page, Plot, Section
from enginecompare.display.table import NOT_DECLARED, Cell, Table, count, figure
from enginecompare.search.causes import Explanation
from enginecompare.search.recipe import Recipe
from enginecompare.search.records import Group


def _name(one: Explanation) -> str:
    return f"{one.search.arm}-against-{one.search.baseline}"


def _trials(one: Explanation) -> Table:
    search, note = one.search, "A loss is the KL from the teacher."
    if search.method == "imitation":
        note = "A loss says how far the replies lie from what that variant of the model would have written."
    columns = ["Variant", "Loss on the searched text, nats", "Loss on the fresh text, nats"]
    table = Table(f"trials-{_name(one)}", f"The trials for {search.arm}", columns, note, detail=True)
    for key, label in search.variants.items():
        cells = [figure(search.loss(key, windows), figures.nats) for windows in (search.searched, search.fresh)]
        if any(cell.figures for cell in cells):
            table.add(label, *(cell if cell.figures else NOT_DECLARED for cell in cells))
    return table


def _shares(one: Explanation) -> Table:
    note = "Each group was changed alone, on the searched text, so the shares need not add up."
    table = Table(f"shares-{_name(one)}", f"The tensors of {one.search.arm}", ["Tensors", "Share"], note, detail=True)
    for group, share in zip(one.search.groups, one.shares, strict=False):
        table.add(str(group), figure(share, figures.whole_percent))
    return table


def explanation_tables(one: Explanation) -> list[Table]:
    return [table for table in (_shares(one), _trials(one)) if table.rows]


def _map(name: str, title: str, groups: Sequence[Group], shares: Sequence[float], caption: str) -> Iterator[Plot]:
    from enginecompare.display.layer_map import Stretch, layer_map

    if shares:
        stretches = [Stretch(group.kind, group.layers, share) for group, share in zip(groups, shares, strict=True)]
        yield layer_map(name, title, stretches, caption)


def causes_page(explanations: Sequence[Explanation]) -> Page:
    sections = []
    for one in explanations:
        caption = "The share of the gap that each group makes alone. A stronger colour is more for each layer."
        plots = list(_map(f"shares-{_name(one)}", "Where the loss arises", one.search.groups, one.shares, caption))
        heading, told = f"{one.search.arm} against {one.search.baseline}", [f"{a}: {b}" for a, b in one.lines()]
        sections.append(Section(heading, sentences=[one.found, *told], plots=plots, tables=explanation_tables(one)))
    return Page("causes", "Causes", "What ec explain has found, and the trials that it rests on.", sections)


def recipe_table(recipe: Recipe) -> Table:
    costs, note = recipe.costs, "A cost is the KL from the model if only that group is quantised, on the searched text."
    columns = ["Tensors", "Count", "Measured as", "Cost, nats", *(f"In {arm}" for arm in costs.mixes)]
    table = Table("costs", "What each group of tensors costs", columns, note, detail=True)
    for number, group in enumerate(costs.groups):
        types = (types[number] for types in costs.mixes.values())
        chosen = (Cell(f"{one}, {format_bytes(group.sizes[one])}") for one in types)
        table.add(
            str(group),
            count(len(group.tensors)),
            group.probed,
            figure(group.costs[group.probed], figures.nats),
            *chosen,
        )
    return table


def recipe_page(recipe: Recipe) -> Page:
    arm, sentence = recipe.choice
    costs = [group.costs[group.probed] for group in recipe.costs.groups]
    caption = "Each group's share of the loss, with 4 to 5 bits a weight. A stronger colour is more for each layer."
    plots = list(
        _map("costs", "Which tensors matter", recipe.costs.groups, [one / sum(costs) for one in costs], caption)
    )
    facts = [("Command", shlex.join(recipe.arguments(arm, "imatrix.gguf", "MODEL.gguf", "OUT.gguf")))] if arm else []
    sections = [
        Section("The file to take", sentences=[sentence], facts=facts),
        Section("The costs", plots=plots, tables=[recipe_table(recipe)]),
    ]
    return Page("recipe", "Recipe", "The mix of types that ec recipe has chosen, and why.", sections)
