#!/usr/bin/env python
"""Run `ec init`, `ec run` and `ec gate` with their defaults several times, and say how each try ended.

Every argument that is not listed here goes to `ec init`.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory


def one_try(init_flags: list[str]) -> str:
    def ec(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([sys.executable, "-m", "enginecompare", *arguments], capture_output=True, text=True)

    with TemporaryDirectory() as folder:
        started, where = time.monotonic(), ["--run", f"{folder}/run"]
        for command in (["init", f"{folder}/study", *init_flags], ["run", "--protocol", f"{folder}/study", *where]):
            if (done := ec(*command)).returncode:
                return f"ec {command[0]} ended with status {done.returncode}: {done.stderr[-500:]}"
        gate, seconds = json.loads(ec("gate", "--json", *where).stdout), time.monotonic() - started
        rounds = json.loads(Path(folder, "run/t/summary.json").read_text())["rounds"]
    checks = "; ".join(f"{check['measure']} {check['difference']} {check['status']}" for check in gate["checks"])
    return f"{gate['status']} after {rounds} rounds and {seconds:.0f} s: {checks}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=3)
    parser.add_argument("--at-once", type=int, default=1, help="Only for servers that use no CPU.")
    options, flags = parser.parse_known_args()
    with ThreadPoolExecutor(options.at_once) as pool:
        for line in pool.map(one_try, [flags] * options.tries):
            print(line, flush=True)
