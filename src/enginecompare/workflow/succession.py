"""Steps in turn: an engine is launched once for those in a row, and one that will not start stops no other."""

from dataclasses import dataclass, field

from enginecompare.base.console import warn
from enginecompare.blocks.step import Step, Use
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.launches import launches, stop, stop_leftovers
from enginecompare.engines.unstarted import WillNotStart, record_unstarted
from enginecompare.runs.run import Run


@dataclass
class Succession:
    run: Run
    unstarted: dict[Use, WillNotStart] = field(default_factory=dict)
    """A failed start can take half an hour, so each is tried once."""
    _last: Use | None = None

    def take(self, step: Step) -> None:
        if not step.observes:  # an idle server does not disturb it
            step.complete()
            return
        step.unstarted = self.unstarted
        launch = step.uses and self._launch_of(step.uses)
        if launch in self.unstarted:
            return
        if launch != self._last or (step.uses and step.uses.afresh):
            self._stop_last()
        self._last, self.run.lingering = launch, launch is not None
        try:
            step.complete()
        except WillNotStart as error:
            if launch is None:
                raise
            warn(f"Arm {launch.arm} would not start. The others go on.")
            self.unstarted[launch] = error

    def _stop_last(self) -> None:
        for launch in launches(self.run):
            if Use(launch.arm, launch.state.capture) == self._last and not launch.state.kept:
                stop(self.run, launch)

    def _launch_of(self, use: Use) -> Use:
        """An engine without a capture mode gives rows from the server that it is timed on."""
        engine = arm_engine(self.run, use.arm)
        return Use(use.arm, use.capture and (engine.has_capture_mode or not engine.captures_through_server))

    def end(self) -> None:
        self.run.lingering = False
        self._stop_last()
        stop_leftovers(self.run)
        reasons = {launch.arm: error.reason for launch, error in self.unstarted.items()}
        record_unstarted(self.run, reasons)
