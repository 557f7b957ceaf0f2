"""`ec recipe`: measure the costs in a run of the cache, choose the mix, and confirm it in an ordinary study."""

import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from enginecompare.base.console import format_duration, hushed, note, progress
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import format_bytes, replacing, write_atomic
from enginecompare.base.gpus import has_gpu
from enginecompare.base.hashing import fingerprint
from enginecompare.base.text import counted, read_text
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.registry import load_protocol
from enginecompare.drafts.arm_forms import ArmSpec, Making, safe_name
from enginecompare.drafts.drafter import Rates, Wishes
from enginecompare.prompts.prompt_set import load_tokenizer
from enginecompare.protocol.bundle import PROTOCOL_FILE
from enginecompare.protocol.sources import GgufSource
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.runs.settings import load_settings
from enginecompare.schedule.scheduler import Scheduler, require_sound_arms
from enginecompare.schedule.step import RunOptions
from enginecompare.search.costs import CostSearch, trial_count
from enginecompare.search.mixing import Weights, best_types, mix_of
from enginecompare.search.records import COSTS, CostLog, Costs, GroupCost
from enginecompare.search.splicing import scratch
from enginecompare.search.trials import Reference, Trials, Variant
from enginecompare.sources.gguf_header import read_gguf
from enginecompare.sources.known_hashes import known_sha256
from enginecompare.sources.places import model_path, quantiser
from enginecompare.sources.quantising import MAX_CALIBRATION_BYTES, PROGRAM, Quantiser, is_imatrix
from enginecompare.sources.sketch_files import window_key
from enginecompare.workflow.build_prompts import build_prompts
from enginecompare.workflow.fetch import fetch, fetch_each
from enginecompare.workflow.init import init
from enginecompare.workflow.opening import RunChoice, open_run
from enginecompare.workflow.run_all import run_all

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


@dataclass(frozen=True)
class Made:
    run: Run
    summary: Summary
    pages: dict[str, bytes]
    imatrix: Path | None

    def hand_over(self, arm: str, wishes: RecipeWishes) -> str:
        """Copy an arm's file to where it is wanted. Gives the command that makes the same bytes."""
        assert self.summary.recipe
        with replacing(wishes.out) as partial:
            shutil.copyfile(model_path(self.run, self.run.protocol.arms[arm].model or ""), partial)
        if self.imatrix is None:
            return shlex.join(self.summary.recipe.arguments(arm, "", wishes.model, wishes.out))
        words = self.summary.recipe.arguments(arm, self.imatrix.name, wishes.model.absolute(), wishes.out.absolute())
        return f"(cd {shlex.quote(str(self.imatrix.parent))} && {shlex.join(words)})"


def _search_size() -> tuple[int, int]:
    """Windows, and the tokens that are taken of each."""
    return (32, 256) if has_gpu() else (8, 128)


def _require_possible(wishes: RecipeWishes, weights: Weights) -> None:
    if wishes.out.exists():
        raise InputError(f"{wishes.out} exists already. Give --out the name of a new file.")
    if weights.header.is_quantised or not weights.ladders:
        raise InputError(f"{wishes.model} has nothing to quantise. Give --model the GGUF in F16, BF16 or F32.")
    if wishes.max_size and wishes.max_size < (least := weights.file_bytes(-1)):
        smallest = f"{math.ceil(least / 1e4) / 100:g}MB"
        raise InputError(f"No mix of this model fits in {format_bytes(wishes.max_size)}. The smallest has {smallest}.")
    if wishes.imatrix not in (None, AUTO) and not Path(wishes.imatrix or "").expanduser().is_file():
        raise InputError(f"--imatrix takes an imatrix, a text or `{AUTO}`, and there is no file {wishes.imatrix}.")


@contextmanager
def _workshop(wishes: RecipeWishes, choice: RunChoice) -> Iterator[Run]:
    """A run that only draws the windows and holds the trials. It is in the cache, for any size and any later day."""
    cache_dir, windows = load_settings(choice.settings).cache_dir, _search_size()[0] + _CALIBRATION_WINDOWS
    files = [str(path and path.expanduser().resolve()) for path in (wishes.model, wishes.text)]
    folder = cache_dir / "recipes" / fingerprint(files, wishes.text_field, windows)[:16]
    if not (folder / "study" / PROTOCOL_FILE).is_file():
        init(
            folder / "study", replace(wishes.drafted([ArmSpec("Q8_0", "quantisation", "Q8_0")], windows), blocks=("q",))
        )
    with open_run(RunChoice(folder / "run", folder / "study", choice.settings)) as run, hushed():
        teacher = run.protocol.arms[run.protocol.panels["pa"].teacher or ""]
        fetch_each(run, run.protocol.with_origins([*run.protocol.prompt_sources, *teacher.sources]))
        build_prompts(run)
    with open_run(RunChoice(folder / "run", folder / "study", choice.settings)) as run:
        yield run


def _start_of(window: Window, tokens: int) -> Window:
    """Named after its content, since the text may change. A chat whose reply begins later stays whole."""
    if len(rows := window.rows[window.rows < tokens - 1]) >= tokens // 4:
        window = Window(window.id, window.tokens[: rows[-1] + 2], rows)
    return replace(window, id=window_key(window)[:16])


class _Maker:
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

    def announce(self) -> None:
        weights, rates = self.weights, Rates.of(self.weights.header.weights)
        count, model = trial_count(weights), sum(file.stat().st_size for file in weights.header.files)
        trials = count * (sum(len(one.tokens) for one in self.searched) / rates.prefill + model / 1e9)
        confirming = (_RIVALS + 2) * self.wishes.windows * 256 / rates.prefill
        size = self.wishes.max_size or weights.file_bytes(0)
        note(
            f"{counted(count, 'trial')} take up to {format_duration(trials)} on {rates.assumes}, unless they are kept"
            f" from before, and confirming {format_duration(confirming)}. The trials need"
            f" {format_bytes(model + weights.file_bytes(0))} of disk until they end, and the files that are compared"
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
        needed = sum(file.stat().st_size for file in self.weights.header.files) + self.weights.file_bytes(0)
        with scratch(run.data / layout.SEARCHES, needed) as folder, Scheduler(run) as scheduler:
            trials = Trials(scheduler, "recipe", _LOG, log, self.state.plan.vocab, wishes.deadline)
            model = Variant.of(run, self.state.spec.teacher or "")
            probes = cache(lambda: Reference(trials, model).probes(self.searched))
            search = CostSearch(trials, log, self.weights, model, self.quantiser, probes, folder)
            self.weights = search.weights
            _require_possible(wishes, self.weights)
            with progress("Measuring what each group of tensors costs", trial_count(self.weights)) as advance:
                groups = search.measure(advance)
            if wishes.max_size:
                mixes = {"mix": best_types(groups, most_bytes=wishes.max_size - self.weights.other_bytes)}
            else:
                mixes = {name: _within(search, groups, aim * (wishes.margin or 0)) for name, aim in _AIMS.items()}
        widest = [next(iter(group.costs)) for group in groups]
        distinct = {tuple(types or widest): name for name, types in reversed(mixes.items())}
        return Costs(
            groups=groups, mixes={name: list(types) for types, name in sorted(distinct.items(), key=lambda one: one[1])}
        )

    def rivals(self, costs: Costs) -> list[str]:
        """The largest stock types that fit. For a margin, those around the mix."""
        weights, offered = self.weights, self.quantiser.types
        header = sum(file.stat().st_size for file in weights.header.files)
        header -= sum(tensor.size_bytes for tensor in weights.header.tensors)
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
        raise _taken(path.parent)
    if not path.exists():
        write_atomic(path, data)


def _taken(study: Path) -> InputError:
    return InputError(f"{study} holds another recipe. Give --out another name, or delete that folder and its run.")


def _draft(wishes: RecipeWishes, arms: list[ArmSpec]) -> None:
    if not (wishes.study / PROTOCOL_FILE).exists():
        margins = {"kl": wishes.margin} if wishes.margin else {}
        size = f"{wishes.max_size}B" if wishes.max_size else None
        blocks = () if wishes.times else ("q",)
        init(wishes.study, replace(wishes.drafted(arms, wishes.windows), max_size=size, margins=margins, blocks=blocks))
    protocol = load_protocol(wishes.study).protocol
    made = [(one.quantisation, one.flags) for one in protocol.sources.values() if isinstance(one, GgufSource)]
    if made != [(arm.value, arm.making.flags) for arm in arms] or protocol.max_size != wishes.max_size:
        raise _taken(wishes.study)


@contextmanager
def make_recipe(wishes: RecipeWishes, choice: RunChoice) -> Iterator[Made]:
    """The run stays locked while its result is used."""
    _require_possible(wishes, weights := Weights(wishes.model))
    with _workshop(wishes, choice) as workshop:
        maker = _Maker(wishes, workshop, weights)
        maker.announce()
        seen, imatrix = maker.prepare()
        costs = maker.measure()
        rivals = maker.rivals(costs)
    mixes = {name: mix_of(costs.groups, types) for name, types in costs.mixes.items()}
    arms = []
    for name, mix in mixes.items():
        quantisation, flags = maker.weights.arguments(mix)
        arms.append(ArmSpec(name, "quantisation", quantisation, making=Making(tuple(flags), imatrix, seen)))
    _draft(wishes, [*arms, *(ArmSpec(name, "quantisation", name, making=Making(imatrix=imatrix)) for name in rivals)])
    with open_run(replace(choice, protocol=wishes.study)) as run:
        fetch(run)
        for name, mix in mixes.items():
            made = read_gguf(path := model_path(run, run.protocol.arms[name].model or ""))
            maker.weights.require_types({tensor.name: tensor for tensor in made.tensors}, mix)
            if path.stat().st_size > (wishes.max_size or math.inf):
                raise MachineError(f"{PROGRAM} has made a file of {path.stat().st_size:,} bytes, which does not fit.")
        with run.step("recipe"):
            run.write(COSTS.path(), costs, {})
        finished = run_all(run, RunOptions(deadline=wishes.deadline), None)
        require_sound_arms(finished.arm_errors, "The same command tries again.")
        yield Made(run, finished.summary, finished.pages, imatrix)
