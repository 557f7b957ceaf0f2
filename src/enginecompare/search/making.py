"""From a model and a text to the mixes that are worth confirming, and the stock types to hold them against."""

import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from enginecompare.base.console import format_duration, note, progress
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import format_bytes, write_atomic
from enginecompare.base.gpus import has_gpu
from enginecompare.base.text import counted, read_text
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.drafts.arm_forms import ArmSpec, safe_name
from enginecompare.drafts.drafter import Rates, Wishes
from enginecompare.prompts.prompt_set import load_tokenizer
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.schedule.scheduler import Scheduler
from enginecompare.search.costs import CostSearch, trial_count
from enginecompare.search.mixing import Weights, best_types, mix_of
from enginecompare.search.records import CostLog, Costs, GroupCost
from enginecompare.search.splicing import scratch
from enginecompare.search.trials import Reference, Trials, Variant
from enginecompare.sources.known_hashes import known_sha256
from enginecompare.sources.places import quantiser
from enginecompare.sources.quantising import MAX_CALIBRATION_BYTES, PROGRAM, Quantiser, is_imatrix
from enginecompare.sources.sketch_files import window_key

AUTO = "auto"
_STOCK = """
    Q8_0 Q6_K Q5_1 Q5_K_M Q5_K_S Q5_0 Q4_1 Q4_K_M Q4_K_S Q4_0 IQ4_NL IQ4_XS Q3_K_L Q3_K_M IQ3_M Q3_K_S Q2_K
""".split()  # noqa: SIM905
_RIVALS, _CALIBRATION_WINDOWS = 3, 64
# Shares of a margin. A file has to be decidedly within it on other text, and how much room that takes is not known.
_AIMS = {"mix": 0.8, "mix-wider": 0.55}
_LOG = f"{layout.SEARCHES}/trials.json"


@dataclass(frozen=True, kw_only=True)
class RecipeWishes:
    model: Path
    out: Path
    text: Path | None = None
    text_field: str | None = None
    max_size: int | None = None
    margin: float | None = None
    imatrix: str | None = None
    """A file, a text to make one from, or `auto`."""
    windows: int = 32
    """Of the confirmation."""
    times: bool = True
    deadline: float = math.inf

    @property
    def study(self) -> Path:
        return self.out.with_name(f"{safe_name(self.out.stem)}-recipe")

    def drafted(self, arms: list[ArmSpec], windows: int) -> Wishes:
        return Wishes(arms=arms, model=str(self.model), text=self.text, text_field=self.text_field, windows=windows)


def windows_needed() -> int:
    return _search_size()[0] + _CALIBRATION_WINDOWS


def _search_size() -> tuple[int, int]:
    """Windows, and the tokens that are taken of each."""
    return (32, 256) if has_gpu() else (8, 128)


def require_possible(wishes: RecipeWishes, weights: Weights) -> None:
    if wishes.out.exists():
        raise InputError(f"{wishes.out} exists already. Give --out the name of a new file.")
    if weights.header.is_quantised or not weights.ladders:
        raise InputError(f"{wishes.model} has nothing to quantise. Give --model the GGUF in F16, BF16 or F32.")
    if wishes.max_size and wishes.max_size < (least := weights.file_bytes(-1)):
        limit, smallest = format_bytes(wishes.max_size, 4), f"{math.ceil(least / 1e4) / 100:g}MB"
        raise InputError(f"No mix of this model fits in {limit}. The smallest has {smallest}.")
    if wishes.imatrix not in (None, AUTO) and not Path(wishes.imatrix or "").expanduser().is_file():
        raise InputError(f"--imatrix takes an imatrix, a text or `{AUTO}`, and there is no file {wishes.imatrix}.")


def _start_of(window: Window, tokens: int) -> Window:
    """Named after its content, since the text may change. A chat whose reply begins later stays whole."""
    if len(rows := window.rows[window.rows < tokens - 1]) >= tokens // 4:
        window = Window(window.id, window.tokens[: rows[-1] + 2], rows)
    return replace(window, id=window_key(window)[:16])


class Maker:
    def __init__(self, wishes: RecipeWishes, run: Run, weights: Weights) -> None:
        self.wishes, self.run, self.weights = wishes, run, weights
        if (program := quantiser(run)) is None:
            raise MachineError(f"A recipe is made by {PROGRAM}, and this build of llama.cpp has none.")
        self.quantiser, self.state, (count, tokens) = Quantiser(program), PanelState(run, "pa"), _search_size()
        windows = self.state.all_windows
        # At least half of a short text is left for the confirmation.
        self.taken = windows[: len(windows) // 2 if self.state.plan.draw and self.state.plan.draw.is_whole else None]
        self.searched = [_start_of(one, tokens) for one in self.taken[:count]]
        self.taken = self.taken if wishes.imatrix == AUTO else self.taken[:count]
        if len(self.taken) < count + 4 * (wishes.imatrix == AUTO):
            raise InputError(f"The text gives only {counted(len(windows), 'window')}. Bring more, or leave out --text.")

    def _spelt(self, windows: list[Window]) -> bytes:
        pieces = load_tokenizer(self.run).pieces()
        texts = (b"".join(pieces[token] for token in one.tokens).decode(errors="ignore") for one in windows)
        return "\n\n".join(texts).replace("\0", "").encode()

    @property
    def _trial_bytes(self) -> int:
        """The spliced model, and the widest file that it takes tensors from."""
        return self.weights.header.size_bytes + self.weights.file_bytes(0)

    def announce(self) -> None:
        weights, rates = self.weights, Rates.of(self.weights.header.weights)
        count, model = trial_count(weights), weights.header.size_bytes
        trials = count * (sum(len(one.tokens) for one in self.searched) / rates.prefill + model / 1e9)
        trials += sum(len(one.tokens) for one in self.taken[len(self.searched) :]) / rates.prefill  # the imatrix
        confirming = (_RIVALS + 2) * self.wishes.windows * 256 / rates.prefill
        size = self.wishes.max_size or weights.file_bytes(0)
        note(
            f"{counted(count, 'trial')} take up to {format_duration(trials)} on {rates.assumes}, unless they are kept"
            f" from before, and confirming {format_duration(confirming)}. The trials need"
            f" {format_bytes(self._trial_bytes)} of disk until they end, and the files that are compared"
            f" {format_bytes((_RIVALS + 2) * size)}."
        )

    def prepare(self) -> tuple[Path, Path | None]:
        """Into the study's folder go the text that must not be scored, and the imatrix."""
        wishes, cache_dir = self.wishes, self.run.settings.cache_dir
        given = Path(wishes.imatrix).expanduser() if wishes.imatrix and wishes.imatrix != AUTO else None
        seen, imatrix = self._spelt(self.taken), given if given and is_imatrix(given) else None
        if wishes.imatrix and not imatrix:
            if given is None:
                write_atomic(given := self.run.data / "calibration.txt", self._spelt(self.taken[len(self.searched) :]))
            else:
                seen += b"\n\n" + read_text(given, MAX_CALIBRATION_BYTES).encode()
            imatrix = self.quantiser.imatrix_from(wishes.model, known_sha256(wishes.model, cache_dir), given, cache_dir)
        _keep(wishes.study / "seen.txt", seen)
        if imatrix:
            _keep(own := wishes.study / "imatrix.gguf", imatrix.read_bytes())
            self.quantiser = Quantiser(self.quantiser.program, own.absolute())
        return wishes.study / "seen.txt", self.quantiser.imatrix

    def measure(self) -> Costs:
        run, wishes = self.run, self.wishes
        log = run.read(_LOG, CostLog) or CostLog(variants={}, trials=[], fixed={})
        with scratch(run.data / layout.SEARCHES, self._trial_bytes) as folder, Scheduler(run) as scheduler:
            trials = Trials(scheduler, "recipe", _LOG, log, self.state.plan.vocab, wishes.deadline)
            model = Variant.of(run, self.state.spec.teacher or "")
            probes = cache(lambda: Reference(trials, model).probes(self.searched))
            search = CostSearch(trials, log, self.weights, model, self.quantiser, probes, folder)
            self.weights = search.weights
            require_possible(wishes, self.weights)
            with progress("Measuring what each group of tensors costs", trial_count(self.weights)) as advance:
                groups = search.measure(advance)
            if wishes.max_size:
                mixes = {"mix": best_types(groups, most_bytes=wishes.max_size - self.weights.other_bytes)}
            else:
                mixes = {name: _within(search, groups, aim * (wishes.margin or 0)) for name, aim in _AIMS.items()}
        # At the very limit, nothing but the narrowest or the widest types will do.
        utmost = [[*group.costs][-1 if wishes.max_size else 0] for group in groups]
        distinct = {tuple(types or utmost): name for name, types in reversed(mixes.items())}
        return Costs(
            groups=groups, mixes={name: list(types) for types, name in sorted(distinct.items(), key=lambda one: one[1])}
        )

    def rivals(self, costs: Costs) -> list[str]:
        """The largest stock types that fit. For a margin, those around the mix."""
        weights, offered = self.weights, self.quantiser.types
        header = weights.header.size_bytes - sum(tensor.size_bytes for tensor in weights.header.tensors)
        sizes = {name: header + self.quantiser.tensor_bytes(weights.path, name) for name in _STOCK if name in offered}
        limit = self.wishes.max_size or weights.other_bytes + weights.bytes_of(mix_of(costs.groups, costs.mixes["mix"]))
        rising = sorted(sizes, key=sizes.__getitem__)
        end = sum(sizes[name] <= limit + 5500 for name in rising) + (0 if self.wishes.max_size else _RIVALS - 1)
        return rising[max(0, min(end, len(rising)) - _RIVALS) : max(1, end)][::-1]


def _within(search: CostSearch, groups: list[GroupCost], kl: float) -> list[str] | None:
    """Costs do not quite add up, so a first mix is measured whole, and the aim is corrected by that."""
    if (types := best_types(groups, most_kl=kl)) is None:
        return None
    mix, summed = mix_of(groups, types), sum(group.costs[one] for group, one in zip(groups, types, strict=True))
    return best_types(groups, most_kl=kl * summed / search.kl(mix, list(mix)))


def _keep(path: Path, data: bytes) -> None:
    if path.exists() and path.read_bytes() != data:
        raise study_is_taken(path.parent)
    if not path.exists():
        write_atomic(path, data)


def study_is_taken(study: Path) -> InputError:
    return InputError(f"{study} holds another recipe. Give --out another name, or delete that folder and its run.")
