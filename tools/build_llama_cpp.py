"""Build llama.cpp as its makers do for a release, and lay the archive out as GitHub serves it.

    python tools/build_llama_cpp.py --source     fetch its source into .tools/, in 10 MB. Only this needs the network
    python tools/build_llama_cpp.py [--cuda]     build it into .tools/releases/

The tests of releases and of GPUs serve that folder as EC_GITHUB_MIRROR. CMAKE_ARGS is passed on.
"""

import argparse
import json
import os
import shlex
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from enginecompare.base.gpus import cuda_version
from enginecompare.base.hashing import sha256_file
from enginecompare.protocol.sources import this_platform
from enginecompare.runs.settings import load_settings
from enginecompare.sources.gguf_conversion import CONVERTER
from enginecompare.sources.releases import REPO
from enginecompare.sources.web import download_package

TOOLS = Path(__file__).parent.parent / ".tools"
SOURCE, RELEASES = TOOLS / "llama.cpp-source.tar.xz", TOOLS / "releases"
TAG = "b1"
_NEEDED = "CMakeLists.txt LICENSE app cmake common ggml include licenses scripts src tools ui vendor"
_AS_RELEASED = """
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_RPATH=$ORIGIN -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON -DGGML_BACKEND_DL=ON
    -DGGML_NATIVE=OFF -DGGML_CPU_ALL_VARIANTS=ON -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_OPENSSL=OFF
    -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF
"""


def fetch_source() -> None:
    include = [f"vendor/llama.cpp/{name}{rest}" for name in _NEEDED.split() for rest in ("", "/**")]
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "package")
        download_package(CONVERTER.model_copy(update={"include": include}), folder, load_settings().cache_dir)
        TOOLS.mkdir(exist_ok=True)
        with tarfile.open(SOURCE, "w:xz", preset=1) as archive:
            archive.add(folder / "vendor/llama.cpp", ".")


def publish(programs: Path, variant: str, mirror: Path, tag: str = TAG) -> None:
    """`variant` is such as `ubuntu-x64`. The release holds every archive that was published under its tag."""
    (assets := mirror / REPO / "releases/download" / tag).mkdir(parents=True, exist_ok=True)
    with tarfile.open(assets / f"llama-{tag}-bin-{variant}.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(programs, f"llama-{tag}")
    listed = [
        {"name": path.name, "size": path.stat().st_size, "digest": f"sha256:{sha256_file(path)}"}
        for path in sorted(assets.iterdir())
    ]
    (tags := mirror / "repos" / REPO / "releases/tags").mkdir(parents=True, exist_ok=True)
    (tags / tag).write_text(json.dumps({"tag_name": tag, "prerelease": True, "assets": listed}))
    releases = [json.loads(path.read_text()) for path in sorted(tags.iterdir(), reverse=True)]
    tags.with_name("index.html").write_text(json.dumps(releases))


def build(for_cuda: bool) -> None:
    source, folder = TOOLS / "llama.cpp-source", TOOLS / f"llama.cpp-{'cuda' if for_cuda else 'cpu'}"
    with tarfile.open(SOURCE) as archive:
        archive.extractall(source, filter="data")
    flags = _AS_RELEASED.split() + ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"] * for_cuda
    flags += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    subprocess.run(["cmake", "-S", source, "-B", folder, *flags], check=True)
    targets = "--target", "llama-server", "llama-quantize"
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count()), *targets], check=True)
    machine = "x64" if this_platform().endswith("-64") else "arm64"
    publish(folder / "bin", f"ubuntu-{f'cuda-{cuda_version()}.0-' * for_cuda}{machine}", RELEASES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", action="store_true")
    parser.add_argument("--cuda", action="store_true")
    given = parser.parse_args()
    if given.source or not SOURCE.exists():
        fetch_source()
    if not given.source:
        build(given.cuda)
