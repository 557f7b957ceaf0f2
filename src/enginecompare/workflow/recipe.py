"""`ec recipe`: measure the costs in a run of the cache, choose the mix, and confirm it in an ordinary study."""

import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.console import hushed, note
from enginecompare.base.errors import MachineError
from enginecompare.base.files import replacing
from enginecompare.base.hashing import fingerprint
from enginecompare.blocks.registry import load_protocol
from enginecompare.drafts.arm_forms import ArmSpec, Making
from enginecompare.engines.failures import Broken
from enginecompare.protocol.bundle import PROTOCOL_FILE
from enginecompare.protocol.sources import GgufSource
from enginecompare.report.summary import Summary
from enginecompare.runs.run import Run
from enginecompare.runs.settings import load_settings
from enginecompare.schedule.scheduler import require_sound_arms
from enginecompare.schedule.step import RunOptions
from enginecompare.search.making import Maker, RecipeWishes, require_possible, study_is_taken, windows_needed
from enginecompare.search.mixing import Weights, mix_of
from enginecompare.search.records import COSTS
from enginecompare.sources.gguf_header import read_gguf
from enginecompare.sources.places import model_path
from enginecompare.sources.quantising import PROGRAM
from enginecompare.workflow.build_prompts import build_prompts
from enginecompare.workflow.fetch import fetch, fetch_each
from enginecompare.workflow.init import init
from enginecompare.workflow.opening import RunChoice, open_run
from enginecompare.workflow.run_all import run_all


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


@contextmanager
def _workshop(wishes: RecipeWishes, choice: RunChoice) -> Iterator[Run]:
    """A run that only draws the windows and holds the trials. It is in the cache, for any size and any later day."""
    cache_dir, windows = load_settings(choice.settings).cache_dir, windows_needed()
    files = [str(path and path.expanduser().resolve()) for path in (wishes.model, wishes.text)]
    folder = cache_dir / "recipes" / fingerprint(files, wishes.text_field, windows)[:16]
    if not (folder / "study" / PROTOCOL_FILE).is_file():
        any_arm = ArmSpec("Q8_0", "quantisation", "Q8_0")  # a study needs one; it is never made
        init(folder / "study", replace(wishes.drafted([any_arm], windows), blocks=("q",)))
    own = RunChoice(folder / "run", folder / "study", choice.settings)
    with hushed(), open_run(own) as run:
        teacher = run.protocol.arms[run.protocol.panels["pa"].teacher or ""]
        fetch_each(run, run.protocol.with_origins([*run.protocol.prompt_sources, *teacher.sources]))
        build_prompts(run)
    with open_run(own) as run:
        yield run


def _draft(wishes: RecipeWishes, arms: list[ArmSpec]) -> None:
    if not (wishes.study / PROTOCOL_FILE).exists():
        margins = {"kl": wishes.margin} if wishes.margin else {}
        size = f"{wishes.max_size}B" if wishes.max_size else None
        drafted = replace(wishes.drafted(arms, wishes.windows), max_size=size, margins=margins)
        init(wishes.study, replace(drafted, times_briefly=True) if wishes.times else replace(drafted, blocks=("q",)))
    protocol = load_protocol(wishes.study).protocol
    made = [(one.quantisation, one.flags) for one in protocol.sources.values() if isinstance(one, GgufSource)]
    has_the_aim = protocol.max_size == wishes.max_size and wishes.margin in (None, protocol.margins.kl)
    if not (has_the_aim and made == [(arm.value, arm.making.flags) for arm in arms]):
        raise study_is_taken(wishes.study)


@contextmanager
def make_recipe(wishes: RecipeWishes, choice: RunChoice) -> Iterator[Made]:
    """The run stays locked while its result is used."""
    require_possible(wishes, weights := Weights(wishes.model))
    with _workshop(wishes, choice) as workshop:
        maker = Maker(wishes, workshop, weights)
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
        note("Making the files")
        with hushed():
            fetch(run)
        for name, mix in mixes.items():
            made = read_gguf(path := model_path(run, run.protocol.arms[name].model or ""))
            maker.weights.require_types({tensor.name: tensor for tensor in made.tensors}, mix)
            if path.stat().st_size > (wishes.max_size or math.inf):
                raise MachineError(f"{PROGRAM} has made a file of {path.stat().st_size:,} bytes, which does not fit.")
        with run.step("recipe"):
            run.write(COSTS.path(), costs, {})
        finished = run_all(run, RunOptions(deadline=wishes.deadline), None)
        # A broken file is a result: it is not ranked, and so is not chosen.
        failed = [error for error in finished.arm_errors if not isinstance(error, Broken)]
        require_sound_arms(failed, "The same command tries again.")
        yield Made(run, finished.summary, finished.pages, imatrix)
