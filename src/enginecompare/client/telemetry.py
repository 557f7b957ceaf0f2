"""The machine and the server's counters, watched while requests run."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from enginecompare.base.gpus import Gpu, read_gpus
from enginecompare.base.stored import Number, Stored
from enginecompare.base.urls import is_local
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import metric_totals, optional_text

INTERVAL_S = 5.0


_COUNTERS = re.compile(r"[\w:]*(spec_decode|draft|prefix_cache|_cached)[\w:]*(?<!_created)")


class Sample(Stored):
    """The machine at one moment: its GPUs, or its load where it has none."""

    t: float
    gpus: list[Gpu] = []
    load_1min: float | None = None
    host_available_mib: int | None = None
    """Memory, where the server runs on this machine."""


class Watch(Stored):
    """The machine and the server's counters while some requests ran."""

    interval_s: float
    samples: list[Sample]
    seconds: float = 0.0
    cores: int | None = None
    busy_cores: float | None = None
    foreign_cores: float | None = None
    """Used by other programs; null where the server's own use is not known."""
    counters: dict[str, Number] = {}
    """How far the server's draft and cache counters rose."""


class Telemetry:
    def __init__(self, endpoint: Endpoint, server_pid: int | None, gpus: str = "all") -> None:
        """`gpus` is as an arm declares them."""
        self._endpoint, self._server_pid, self._gpus = endpoint, server_pid, gpus
        self._has_metrics = True

    def counters(self) -> dict[str, float]:
        """Draft and cache counters from /metrics, summed over their labels."""
        text = optional_text(self._endpoint, "/metrics") if self._has_metrics else None
        self._has_metrics = text is not None
        return metric_totals(text or "", _COUNTERS)

    def stop_asking(self) -> None:
        """Under a rate limit, a request for counters may take the place of one that is to be measured."""
        self._has_metrics = False

    def _own_processes(self) -> list[psutil.Process] | None:
        with suppress(psutil.Error):
            if self._server_pid:
                server = psutil.Process(self._server_pid)
                return [psutil.Process(), server, *server.children(recursive=True)]
        return None

    def _sample(self, pids: set[int] | None) -> Sample:
        """Only the server's GPUs: those that it has a process on, or else all that it may be using."""
        now, is_here = time.monotonic(), is_local(self._endpoint.url)
        declared = self._gpus.split(",")
        gpus = [gpu for gpu in read_gpus(pids) if is_here and (gpu.own or {"all", str(gpu.index)} & set(declared))]
        gpus = [gpu for gpu in gpus if gpu.own] or gpus
        for gpu in gpus:
            gpu.unset("name")
        sample = Sample(t=now, gpus=gpus) if gpus else Sample(t=now, load_1min=round(os.getloadavg()[0], 2))
        if is_here:
            sample.host_available_mib = psutil.virtual_memory().available // 2**20
        return sample

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        """Gives a record that is complete when the block ends."""
        ours = self._own_processes()  # found once, and before the block: it walks the whole process table
        pids = {process.pid for process in ours} if ours else None
        record = Watch(interval_s=INTERVAL_S, samples=[])
        before, stop = self.counters(), threading.Event()
        started, busy_started, ours_started = time.monotonic(), _busy_seconds(), _cpu_seconds(ours)

        def sample() -> None:
            record.samples.append(self._sample(pids))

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
        record.seconds, record.cores, record.busy_cores = seconds, os.cpu_count(), busy / seconds
        record.foreign_cores = max(0.0, busy - _cpu_seconds(ours) + ours_started) / seconds if ours else None
        record.counters = rise(before, self.counters())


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
