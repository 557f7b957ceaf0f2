"""How long `ec verify` takes on a run of the study's size.

    python tools/bench_verify.py [FOLDER]

The run is made by `ec run` on the tests' toy engine, and kept in FOLDER if one is given. Beside the time of
`ec verify` stands that of hashing and parsing the same files, which no verification can avoid.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "standins")]
from support import Ec, toy_study, toy_text  # noqa: E402

STUDY_SIZED = """
arms.relaunched = { relaunch_of = "fine" }
arms.control = { engine = "toy", settings = { noise = 0.3, seed = 3 } }
[panels.pa]
kind = "teacher"
teacher = "exact"
arms = ["fine", "relaunched", "rough"]
passes = { fine = 2, rough = 2 }
documents = ["texts"]
windows = 25
lengths = [2048]
[panels.pb]
like = "pa"
kind = "reference"
arms = ["fine", "relaunched", "rough", "control"]
windows = 64
lengths = [600, 2600, 8800]
scored_rows = 512
reference_top_k = 32
[panels.q2]
kind = "pair"
arms = ["fine", "rough"]
passes = { fine = 2 }
documents = ["texts"]
windows = 6
lengths = [4200, 5200, 6200]
scored_rows = 4096
[block_t]
arms = ["fine", "rough"]
lengths = [200, 256, 320, 400]
levels = [1, 2, 8, 16]
replicates = 3
max_tokens = 8
contents.prose = { tasks = ["short"], context = "texts" }
contents.code = { tasks = ["short"], context = "texts" }
contents.reasoning = { tasks = ["short"], context = "texts" }
warmup = { length = 200, content = "prose", level = 4 }
cached = { length = 256, content = "prose", requests = 4 }
drift = { lengths = [200] }
[block_l]
arms = ["fine", "rough"]
contents.prose = { tasks = ["short"] }
stages.L1 = { cap = 64, workers = 8, replicates = 50 }
[[comparisons]]
baseline = "fine"
candidate = "rough"
measures = ["pa.kl", "pb.kl", "pb.top1", "q2.nll", "t.decode", "t.ttft"]
"""
HASH_AND_PARSE = """
import csv, hashlib, json, pathlib, sys, numpy
for path in filter(pathlib.Path.is_file, pathlib.Path(sys.argv[1]).rglob("*")):
    data = path.read_bytes()
    hashlib.sha256(data).hexdigest()
    if path.suffix == ".json":
        json.loads(data)
    elif path.suffix == ".csv":
        list(csv.reader(data.decode().splitlines()))
    elif path.suffix == ".npz":
        dict(numpy.load(path))
"""


def build(ec):
    protocol = toy_study(ec, STUDY_SIZED, documents=0)
    for index in range(64):
        (protocol.parent / "texts" / f"doc{index:02}.txt").write_text(toy_text(index + 1, words=9000))
    ec("run", "--protocol", protocol, "--discard-rows")


def cpu_seconds(*arguments):
    """Of a whole Python process, the best of three."""
    times = []
    for _ in range(3):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(times)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    ec = Ec(folder.resolve())
    if not (ec.run / "findings.json").exists():
        build(ec)
    sizes = [path.stat().st_size for path in ec.run.rglob("*") if path.is_file()]
    print(ec("verify").out)
    print(f"{len(sizes)} files, {sum(sizes) / 1e6:.0f} MB")
    print(f"hashing and parsing: {cpu_seconds('-c', HASH_AND_PARSE, ec.run):.1f} s of CPU time")
    print(f"ec verify:           {cpu_seconds('-m', 'enginecompare', 'verify', ec.run):.1f} s of CPU time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
