"""Here the toy world's images are real, and its launchers call the real `docker`."""

import json
import time

import pytest
from docker_support import PROGRAMS, PYTHON
from gpu_study_support import VLLM_PACKAGE, World
from support import toy_text


def _entry_point(program):
    return f"ENTRYPOINT {json.dumps(['python3', f'{PROGRAMS}/{program}.py'])}"


@pytest.fixture(scope="session")
def images(daemon):
    header = "# SPDX-License-Identifier: Apache-2.0\n"
    files = {f"{VLLM_PACKAGE}/core/m{n}.py": f"{header}# {toy_text(n, 700)}\n".encode() for n in range(40)}
    fork = daemon.image(
        files | {f"{VLLM_PACKAGE}/core/kernel.so": b"\x7fELF"}, _entry_point("fake_fork"), base=daemon.python
    )
    healthy = daemon.image({}, 'HEALTHCHECK --interval=1s CMD ["python3", "-c", "pass"]', base=fork)
    command = f"#!{PYTHON}\nimport runpy\nrunpy.run_path('{PROGRAMS}/fake_cuteafd.py', run_name='__main__')\n"
    cuteafd = daemon.image(
        {"/usr/bin/cuteafd": command.encode()},
        "ENV STANDIN_HUB=/hf/hub",
        base=daemon.python,
    )
    return {
        "vllm-image": daemon.push(fork, "fork"),
        "healthy-image": daemon.push(healthy, "fork", "healthy"),
        "cuteafd-image": daemon.push(cuteafd, "cuteafd-coordinator", "v3.0.1"),
        "newer-image": daemon.push(daemon.image({}, "ENV RELEASE=4", base=cuteafd), "cuteafd-coordinator", "v4.0.0"),
    }


@pytest.fixture(scope="session")
def world(tmp_path_factory, images, daemon):
    return World(tmp_path_factory.mktemp("world"), images, daemon)


@pytest.fixture(scope="session")
def toy_k325(world):
    return world.toy_protocol("glm53-k325-r2")


@pytest.fixture
def started(daemon):
    """Gives the containers that have started during the test. Those that it leaves are removed."""
    since = time.time()
    yield lambda: daemon.events("start", since)
    daemon.remove_containers()
