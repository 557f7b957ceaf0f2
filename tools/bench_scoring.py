"""Time Block Q's scoring beside a plain scipy baseline and beside SHA-256 alone.

    python tools/bench_scoring.py [--parts kernel,command,jobs,panels,scale,window] [--scratch DIR]

Rows are synthetic float32 at the study's vocabulary, with a teacher and four arms. Windows are hard links to one
another, so the files stay in the page cache and the disk is not measured. Times are CPU time, except for --jobs.

Each speed is given against two timings of the one baseline. As a script of its own, it pays for the pages of its
temporaries on every row. With malloc told to keep them, it is at its best.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from enginecompare.base.hashing import sha256_file
from enginecompare.base.tensors import header_bytes
from enginecompare.base.windows import Array, Window, last_rows
from enginecompare.blocks.precision import pair_panel, reference_panel, teacher_panel
from enginecompare.blocks.precision.row_writer import write_reference_rows
from enginecompare.layouts.plans import plan_bytes
from enginecompare.layouts.reference_files import (
    describe_captured_teacher,
    read_reference_rows,
    write_reference_manifest,
)

VOCAB = 154_880
SIDES = ["teacher", "A", "B", "C", "D"]
ROWS = 128
WINDOWS = 8
DISTINCT_ROWS = 16

# A child's peak memory starts from its parent's, so a small process stands between this one and `ec`.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
_BASELINE = """
import sys
import numpy as np
from bench_scoring import baseline, least_cpu_ms
teacher, *arms = np.load(sys.argv[1])
print(least_cpu_ms(lambda: baseline(teacher, arms), len(teacher)))
"""
_KEEP_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


@dataclass(frozen=True)
class Usage:
    cpu_s: float
    wall_s: float
    peak_mb: float


def window_of(name: str, rows: int) -> Window:
    return Window(name, np.arange(rows + 1) % DISTINCT_ROWS, last_rows(rows + 1), {"doc_id": name, "domain": "text"})


def least_cpu_ms(work: Callable[[], object], rows: int, repeats: int = 5) -> float:
    """For each row, in the fastest of several tries."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times) * 1000 / rows


def baseline(teacher: Array, arms: list[Array]) -> list[list[float]]:
    """Each arm on its own, row by row, in float64. It gives KL only, and reads and hashes nothing."""

    def kl(first: Array, second: Array) -> float:
        log_p, log_q = log_softmax(first.astype(np.float64)), log_softmax(second.astype(np.float64))
        return float(np.sum(np.exp(log_p) * (log_p - log_q)))

    return [list(map(kl, teacher, arm)) for arm in arms]


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.window = scratch, window_of("w", DISTINCT_ROWS)
        generator = np.random.default_rng(1)
        teacher = 2.5 * generator.standard_normal((DISTINCT_ROWS, VOCAB), np.float32)
        teacher[np.arange(DISTINCT_ROWS), self.window.next_tokens] = generator.uniform(9, 18, DISTINCT_ROWS)
        self.sides = [teacher] + [teacher + 0.3 * generator.standard_normal(teacher.shape, np.float32) for _ in "ABCD"]

    @cached_property
    def baseline_ms(self) -> list[float]:
        """As a plain script, and at its best."""
        np.save(rows := self.scratch.absolute() / "sides.npy", self.sides)
        command = [sys.executable, "-c", _BASELINE, rows]
        return [
            float(subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | extra))
            for extra in ({}, _KEEP_PAGES)
        ]

    def speed(self, ms: float, arms: int = 4) -> str:
        plain, best = (own * arms / 4 / ms for own in self.baseline_ms)
        return f"{ms:.2f} ms a row, {plain:.1f}x the plain baseline's speed and {best:.1f}x its best"

    def blocks(self, sides: slice) -> Iterator[tuple[slice, Array]]:
        return ((slice(row, row + 1), block[sides]) for row, block in enumerate(self._by_row))

    @cached_property
    def _by_row(self) -> Array:
        return np.stack(self.sides, axis=1)[:, :, None]

    def rows_file(self, side: int, rows: int) -> Path:
        path = self.scratch / f"{side}-{rows}.safetensors"
        if not path.exists():
            with path.open("wb") as file:
                file.write(header_bytes({"logits": ("F32", (rows, VOCAB)), "rows": ("I32", (rows,))}, {}))
                for row in range(rows):
                    file.write(self.sides[side][row % DISTINCT_ROWS])
                file.write(np.arange(rows, dtype="<i4"))
        return path

    def lay_out(self, count: int, rows: int = ROWS, distinct_sides: int = len(SIDES)) -> tuple[Path, list[Window]]:
        folder, windows = Path(tempfile.mkdtemp(dir=self.scratch)), [window_of(f"w{i}", rows) for i in range(count)]
        for index, side in enumerate(SIDES):
            (folder / side).mkdir()
            for window in windows:
                os.link(
                    self.rows_file(min(index, distinct_sides - 1), rows), folder / side / f"{window.id}.safetensors"
                )
        describe_captured_teacher(folder / "teacher", windows, "synthetic")
        return folder, windows

    def ec(self, folder: Path, source: str = "--teacher=teacher", arms: str = "ABCD", jobs: int = 1) -> Usage:
        flags = [source, *(f"--arm={arm}={arm}" for arm in arms), f"--jobs={jobs}", f"--out=out{jobs}"]
        command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "enginecompare", "score", *flags]
        started = time.monotonic()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        cpu_s, peak = map(float, done.stdout.split())
        return Usage(cpu_s, time.monotonic() - started, peak / 1e6)

    def sha256_ms(self, sides: int) -> float:
        """Reading and hashing a row of each side, and nothing else."""
        paths = [self.rows_file(side, ROWS) for side in range(sides)]
        return least_cpu_ms(lambda: list(map(sha256_file, paths)), ROWS, 3)

    def kernel(self) -> Iterator[str]:
        def work() -> list[dict[str, Array]]:
            return teacher_panel.score_blocks(SIDES, self.window, VOCAB, self.blocks(slice(None)))

        gap = np.abs(np.array([arm["kl"] for arm in work()]) - baseline(self.sides[0], self.sides[1:])).max()
        ms = least_cpu_ms(work, DISTINCT_ROWS, 30)
        yield "baseline: {:.2f} ms a row as a plain script, {:.2f} at its best".format(*self.baseline_ms)
        yield f"P-A kernel, every metric: {self.speed(ms)}, KL within {gap:.0e}"

    def _whole(self, name: str, usage: Usage, rows: int, sides: int = len(SIDES), arms: int = 4) -> str:
        ms, floor = usage.cpu_s * 1000 / rows, self.sha256_ms(sides)
        return (
            f"{name}, {rows} rows: {usage.cpu_s:.2f} s, {self.speed(ms, arms)}, "
            f"{ms / floor:.2f}x the time of SHA-256 alone ({floor:.2f} ms), peak {usage.peak_mb:.0f} MB"
        )

    def command(self) -> Iterator[str]:
        yield f"start-up, on two rows: {self.ec(self.lay_out(1, 2)[0]).cpu_s:.2f} s"
        usage = self.ec(self.lay_out(4 * WINDOWS)[0])
        yield self._whole("P-A command", usage, 4 * WINDOWS * ROWS)

    def jobs(self) -> Iterator[str]:
        folder, _ = self.lay_out(5 * WINDOWS)
        one, two = (self.ec(folder, jobs=jobs) for jobs in (1, 2))
        same = all(
            path.read_bytes() == (folder / "out2" / path.name).read_bytes() for path in (folder / "out1").iterdir()
        )
        yield (
            f"--jobs 2, {5 * WINDOWS * ROWS} rows: {one.wall_s:.1f} s against {two.wall_s:.1f} s by the clock,"
            f" {one.wall_s / two.wall_s:.2f}x faster, peak {two.peak_mb:.0f} MB, {'identical' if same else 'DIFFERENT'}"
            " bytes"
        )

    def panels(self) -> Iterator[str]:
        """Against the same baseline: four arms for P-B, and one direction of one pair for Q2."""
        folder, windows = self.lay_out(4 * WINDOWS)
        rows, first = len(windows) * ROWS, folder / "reference" / "w0.safetensors"
        file = write_reference_rows(first, windows[0], [self.sides[0]] * (ROWS // DISTINCT_ROWS), 1024, VOCAB)
        for window in windows[1:]:
            os.link(first, first.with_stem(window.id))
        write_reference_manifest(first.parent, windows, {window.id: file for window in windows}, VOCAB, "synthetic")
        (folder / "plan.json").write_bytes(plan_bytes(VOCAB, windows))
        write_reference_rows(folder / "short", self.window, [self.sides[0]], 1024, VOCAB)
        reference = read_reference_rows(folder / "short", self.window, VOCAB)

        def one_arm() -> None:
            copies = ((span, block.copy()) for span, block in self.blocks(slice(1, 2)))  # the scorer overwrites them
            reference_panel.score_blocks("A", self.window, VOCAB, copies, reference)

        def one_pair() -> None:
            pair_panel.score_blocks(SIDES[1:3], self.window, VOCAB, self.blocks(slice(1, 3)))

        for name, work in (("P-B kernel, one arm", one_arm), ("Q2 kernel, both KLs and JS", one_pair)):
            ms = least_cpu_ms(work, DISTINCT_ROWS, 20)
            yield f"{name}: {self.speed(ms, arms=1)}"
        yield self._whole("P-B command", self.ec(folder, "--reference=reference"), rows, sides=4)
        yield self._whole("Q2 command", self.ec(folder, "--plan=plan.json", "AB"), rows, sides=2, arms=1)

    def scale(self) -> Iterator[str]:
        for count in (WINDOWS, 10 * WINDOWS):
            yield self._whole("P-A command", self.ec(self.lay_out(count)[0]), count * ROWS)

    def window_of_real_size(self) -> Iterator[str]:
        usage = self.ec(self.lay_out(1, 2047, distinct_sides=2)[0])
        yield self._whole("P-A command, one window", usage, 2047)


PARTS = {
    "kernel": Bench.kernel,
    "command": Bench.command,
    "jobs": Bench.jobs,
    "panels": Bench.panels,
    "scale": Bench.scale,
    "window": Bench.window_of_real_size,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--scratch", type=Path, help="a folder with 3 GB free")
    arguments = parser.parse_args()
    parts = arguments.parts.split(",")
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {min(unknown)}")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        bench = Bench(Path(scratch))
        bench.ec(bench.lay_out(1, 2)[0])  # compiles the kernel if it is not cached
        for part in parts:
            for line in PARTS[part](bench):
                print(line, flush=True)


if __name__ == "__main__":
    main()
