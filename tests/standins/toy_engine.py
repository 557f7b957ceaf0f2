"""An engine that needs no model: seeded rows that favour the actual next token, and the scripted server."""

import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from enginecompare.engines.adapter import Engine, Scorer
from enginecompare.engines.options import as_flags
from enginecompare.engines.processes import ProcessServer


def toy_version():
    """`TOY_VERSION="toy 2"` is an upgrade, with twice the noise."""
    return os.environ.get("TOY_VERSION", "toy 1")


def toy_rows(window, vocab, noise=0.0, seed=0):
    shared = np.random.default_rng(int(window.sha256[:8], 16))
    rows = shared.normal(size=(len(window.rows), vocab))
    rows[np.arange(len(rows)), window.next_tokens] += shared.uniform(2, 9, len(rows))
    own = np.random.default_rng([int(window.sha256[:8], 16), seed])
    return (rows + noise * own.normal(size=rows.shape)).astype(np.float32)


class ToyScorer(Scorer):
    """Settings: `noise`, `skew`, `seed`, `dtype`, `window_pause`, `nan_in`. TOY_LOG names a file that lists each
    window with the row files then on disk; TOY_KILL_AT is the number of the window in the middle of which the process
    kills itself.
    """

    def __init__(self, setup):
        self.setup, self.asked = setup, 0

    def facts(self):
        return {"version": toy_version(), "settings": self.setup.settings(True)}

    def begin(self, job):
        self.job = job

    def rows(self, window):
        settings = self.setup.settings(True)
        self.asked += 1
        if log := os.environ.get("TOY_LOG"):
            held = len(
                list((self.setup.work.parent.parent / "rows" / self.job.panel / self.job.label).glob("*.safetensors"))
            )
            with Path(log).open("a") as file:
                print(self.job.panel, self.job.label, window.id, held, file=file)
        noise = settings.get("noise", 0.0) * int(toy_version().split()[-1])
        noise *= np.exp(settings.get("skew", 0) * np.random.default_rng(int(window.sha256[8:16], 16)).normal())
        rows = toy_rows(window, self.job.vocab, noise, settings.get("seed", 0))
        time.sleep(settings.get("window_pause", 0))
        if window.id == settings.get("nan_in"):
            rows[1, 2] = np.nan
        rows = rows.astype(settings.get("dtype", "float32"))
        yield rows[: len(rows) // 2]
        if os.environ.get("TOY_KILL_AT") == f"{self.job.label}:{self.asked}":
            os.kill(os.getpid(), signal.SIGKILL)
        yield rows[len(rows) // 2 :]


class ToyEngine(Engine):
    def build_stamp(self):
        return toy_version()

    def scorer(self, endpoint):
        return nullcontext(ToyScorer(self.setup))

    def server(self, capture):
        flags = {name: value for name, value in self.setup.arm.settings.items() if name.endswith("_s")}
        script = str(Path(__file__).with_name("scripted_server.py"))
        command = [sys.executable, script, *as_flags({"port": self.setup.machine.port} | flags)]
        return ProcessServer(
            setup=self.setup, command=command, describe=lambda _: {"version": toy_version(), "settings": flags}
        )
