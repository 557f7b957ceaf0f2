"""The machine and the server's counters, watched while requests run."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from enginecompare.base.gpus import read_gpus
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import optional_text

INTERVAL_S = 5.0

_COUNTER = re.compile(
    r"^([\w:]*(?:spec_decode|draft|prefix_cache|_cached)[\w:]*)(?:\{.*\})?[ \t]+([-+.\deE]+)", re.MULTILINE
)


class Telemetry:
    def __init__(self, endpoint: Endpoint, server_pid: int | None) -> None:
        self._endpoint, self._server_pid = endpoint, server_pid
        self._has_metrics = True

    def counters(self) -> dict[str, float]:
        """Draft and cache counters from /metrics, summed over their labels."""
        text = optional_text(self._endpoint, "/metrics") if self._has_metrics else None
        self._has_metrics = text is not None
        totals: dict[str, float] = {}
        for name, value in _COUNTER.findall(text or ""):
            if not name.endswith("_created"):
                with suppress(ValueError):
                    totals[name] = totals.get(name, 0.0) + float(value)
        return totals

    def _own_processes(self) -> list[psutil.Process] | None:
        with suppress(psutil.Error):
            if self._server_pid:
                server = psutil.Process(self._server_pid)
                return [psutil.Process(), server, *server.children(recursive=True)]
        return None

    @contextmanager
    def watching(self) -> Iterator[Json]:
        """Gives a record that is complete when the block ends."""
        own = self._own_processes()  # found once, and before the block: it walks the whole process table
        pids = {process.pid for process in own} if own else None
        record: Json = {"interval_s": INTERVAL_S, "samples": []}
        before, stop = self.counters(), threading.Event()
        started, busy_started, own_started = time.monotonic(), _busy_seconds(), _cpu_seconds(own)

        def sample() -> None:
            gpus = [{key: value for key, value in gpu.items() if key != "name"} for gpu in read_gpus(pids)]
            record["samples"].append(
                {"t": time.monotonic(), **({"gpus": gpus} if gpus else {"load_1min": round(os.getloadavg()[0], 2)})}
            )

        def keep_sampling() -> None:
            while not stop.wait(INTERVAL_S):
                sample()

        sample()
        thread = threading.Thread(target=keep_sampling, daemon=True)
        thread.start()
        try:
            yield record
        finally:
            stop.set()
            thread.join()
        seconds, busy = time.monotonic() - started, _busy_seconds() - busy_started
        sample()
        record |= {
            "seconds": seconds,
            "cores": os.cpu_count(),
            "busy_cores": busy / seconds,
            "foreign_cores": own and max(0.0, busy - _cpu_seconds(own) + own_started) / seconds,
            "counters": rise(before, self.counters()),
        }


def rise(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {name: value - before.get(name, 0.0) for name, value in after.items()}


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system + getattr(times, "nice", 0.0) + getattr(times, "steal", 0.0))


def _cpu_seconds(processes: list[psutil.Process] | None) -> float:
    total = 0.0
    for process in processes or ():
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total
