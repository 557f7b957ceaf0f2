"""Whether saving an item costs the same however many came before: the CPU time of a step at two sizes.

python tools/bench_saving.py [--requests 1000 10000]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench_client import cpu_seconds_of

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "standins"))
from scripted_server import ScriptedServer, steady

STUDY = """
format = 1
title = "Saving benchmark"
arms.scripted = {{ engine = "url", url = "{url}" }}
tasks.short = {{ file = "stage0/small/throughput.toml", take = 4 }}
"""
# A replicate is 100 requests: four in each of five contents, at five lengths or in five stages.
CONTENTS = "".join(f'contents.c{number} = {{ tasks = ["short"] }}\n' for number in range(5))
BLOCKS = {
    "block-t": """
[block_t]
arms = ["scripted"]
lengths = [256, 264, 272, 280, 288]
levels = [4]
replicates = {replicates}
max_tokens = 8
""",
    "block-l": """
[block_l]
arms = ["scripted"]
stages.L1 = {{ cap = 8, workers = 4, replicates = {replicates} }}
stages.L2 = {{ cap = 8, workers = 4, replicates = {replicates} }}
stages.L3 = {{ cap = 8, workers = 4, replicates = {replicates} }}
stages.L4 = {{ cap = 8, workers = 4, replicates = {replicates} }}
stages.L5 = {{ cap = 8, workers = 4, replicates = {replicates} }}
""",
}


def step_seconds(command, url, requests, folder):
    (folder / "study").mkdir()
    protocol = (STUDY + BLOCKS[command]).format(url=url, replicates=requests // 100) + CONTENTS
    (folder / "study/protocol.toml").write_text(protocol)
    ec = [sys.executable, "-m", "enginecompare"]
    cpu_seconds_of([*ec, "build-prompts", "--protocol", "./study"], folder)
    seconds = cpu_seconds_of([*ec, command, "scripted", "--no-probe"], folder)
    [receipt] = folder.glob(f"run/*/scripted-{command}.json")
    if (saved := receipt.read_text().count('"t_send"')) != requests:
        raise SystemExit(f"ec {command} saved {saved} requests, not {requests}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[1000, 10_000])
    options = parser.parse_args()
    print("command  requests  CPU, s  times the first")
    for command in BLOCKS:
        seconds = []
        for requests in options.requests:
            with ScriptedServer(steady(0, 0)) as server, tempfile.TemporaryDirectory() as folder:
                seconds.append(step_seconds(command, server.url, requests, Path(folder)))
            print(f"{command} {requests:9,} {seconds[-1]:7.1f} {seconds[-1] / seconds[0]:16.1f}", flush=True)


if __name__ == "__main__":
    main()
