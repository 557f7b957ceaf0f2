"""The search where both arms give rows: the arm's changes are made to the baseline, some at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.text import counted, enumerated
from enginecompare.changes.weights import main_type, tensors_of_gguf
from enginecompare.drafts.arm_forms import build_name
from enginecompare.search.differences import SPREAD, Differences, Piece, in_words
from enginecompare.search.leads import Lead, Outcome, with_override
from enginecompare.search.narrowing import LEAST_SHARE, Narrowing, first_bad
from enginecompare.search.splicing import in_groups
from enginecompare.search.trials import Probe, Trials, Variant

# With fewer, the shares of single stretches of layers are mostly noise, and the map is by kind of tensor alone.
_ROWS_FOR_LAYERS = 200
_REMEDIES = {
    "build": "Stay on the earlier build, and report this to its makers",
    "header": "Convert the model again, or set {name} to {first}",
    "tensor": "Download or quantise the file again",
    "rounding": "Take a larger type, or have `ec recipe` mix the types for this size",
    "weights": "These are not the baseline's weights. Check which checkpoint the file was made from",
    "file": "Check how that checkpoint was made",
}


def _remedy(piece: Piece) -> str:
    if piece.kind == "setting":
        return f"Leave out {piece.name}" if piece.first == "the default" else f"Set {piece.name} to {piece.first}"
    if piece.kind in ("tensor", "rounding") and piece.first not in (piece.second, "none") and piece.second != "none":
        return f"Give that tensor a wider type, as with `--tensor-type {piece.name}={piece.first.lower()}`"
    return _REMEDIES["tensor" if piece.kind in SPREAD else piece.kind].format_map(vars(piece))


@dataclass
class TakingApart:
    trials: Trials
    differences: Differences
    probes: Sequence[Probe]
    builds: Sequence[Path] = ()
    """Those that lie between the baseline's and the arm's, in order."""

    def gap_of(self, pieces: Sequence[Piece]) -> float:
        return self._gap(self.differences.variant(pieces), must_run=len(pieces) == len(self.differences.pieces))

    def _gap(self, variant: Variant, *, must_run: bool = False) -> float:
        start = self.trials.loss(self.differences.variant([]), self.probes, must_run=True)
        return self.trials.loss(variant, self.probes, must_run=must_run) - start

    def search(self) -> Outcome:
        pieces, variant = self.differences.pieces, self.differences.variant
        outcome = Outcome(variant(pieces), variant([]))
        sets = Narrowing(self.gap_of, lambda one: one.kind in SPREAD).smallest_sets(pieces)
        outcome.leads += map(self._lead, sets)
        spread = [one for one in pieces if one.kind in SPREAD and not any(one in found for found in sets)]
        if spread and self.gap_of(spread) >= LEAST_SHARE * self.gap_of(pieces) > 0:
            outcome.leads.append(self._spread_lead(spread))
            outcome.groups = self._groups(spread)
        return outcome

    def _lead(self, pieces: Sequence[Piece]) -> Lead:
        differences, first = self.differences, pieces[0]
        few = [one for one in pieces if one.kind not in SPREAD] or pieces
        text = in_words(pieces) if len(pieces) == 1 else f"{enumerated(self._named(pieces))}, only together"
        # A change of engine is what lets that engine's settings act, so they say more.
        telling = few[-1] if first.kind == "build" and few[-1].kind == "setting" else first
        kind = "tensor" if telling.kind in SPREAD else telling.kind
        worse, better = differences.variant(pieces), differences.variant([])
        lead = Lead(worse, better, kind, [one.name for one in few], text, _remedy(telling), self._shown(pieces))
        return self._among_builds(lead, pieces) if first.kind == "build" and self.builds else lead

    def _named(self, pieces: Sequence[Piece]) -> Iterator[str]:
        yield from (one.in_words() for one in pieces if one.kind not in SPREAD)
        if spread := [one for one in pieces if one.kind in SPREAD]:
            yield in_words(spread)

    def _shown(self, pieces: Sequence[Piece]) -> tuple[Variant, Variant]:
        """The two arms of a reproduction, which have to do without splicing."""
        differences = self.differences
        of_running = [one for one in pieces if one.kind in ("build", "setting")]
        if differences.ggufs and len(keys := [one for one in pieces if one not in of_running]) == 1:
            value = differences.ggufs[1].values.get(name := keys[0].name)
            if overridden := name not in differences.ggufs[1].arrays and with_override(
                differences.variant(of_running), name, value
            ):
                return differences.variant([]), overridden
        of_file = [one for one in differences.pieces if one.kind not in ("build", "setting") and pieces != of_running]
        return differences.variant([]), differences.variant([*of_running, *of_file])

    def _among_builds(self, lead: Lead, pieces: Sequence[Piece]) -> Lead:
        between = [replace(lead.worse, label=f"the build {one.name}", build=one) for one in self.builds]
        variants = [self.differences.variant(pieces[1:]), *between, lead.worse]
        names = [pieces[0].first, *map(build_name, self.builds), pieces[0].second]
        half = self.gap_of(pieces) / 2
        bad = first_bad(len(variants), lambda place: self._gap(variants[place], must_run=True) > half)
        worse, better = variants[bad], variants[bad - 1]
        text = f"the build: {names[bad]} is the first bad one, after {names[bad - 1]}"
        return replace(lead, worse=worse, better=better, text=text, names=[names[bad]], shown=(better, worse))

    def _spread_lead(self, spread: Sequence[Piece]) -> Lead:
        assert self.differences.ggufs
        first, second = (main_type(tensors_of_gguf(one)) for one in self.differences.ggufs)
        kind, tensors = spread[0].kind, counted(len(spread), "tensor")
        types = f" ({second} for {first})" if first != second else ""
        what = f"ordinary rounding of {tensors}{types}" if kind == "rounding" else f"other values in {tensors}"
        worse, better = self.differences.variant(spread), self.differences.variant([])
        return Lead(worse, better, kind, [], f"{what}, with no single cause", _REMEDIES[kind], self._shown(spread))

    def _groups(self, spread: Sequence[Piece]) -> dict[tuple[str, ...], Variant]:
        by_name = {one.name: one for one in spread}
        is_short = sum(len(probe.window.rows) for probe in self.probes) < _ROWS_FOR_LAYERS
        parts = in_groups(by_name, depths=1) if is_short else in_groups(by_name)
        groups = {tuple(names): self.differences.variant([by_name[one] for one in names]) for names in parts}
        for variant in groups.values():
            self._gap(variant)
        return groups
