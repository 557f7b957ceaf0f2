import os
import shutil
import signal

import pytest
from docker_support import running_daemon
from gpu_study_support import World
from hypothesis import settings
from real_support import ec_among
from serving_support import with_grid
from support import Ec, serving_folder
from tiny_model import write_files

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")
# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    for lack in filter(None, (mark.kwargs.get("lacks") for mark in item.iter_markers("slow"))):
        if os.environ.get("EC_TEST_EVERYTHING"):
            pytest.fail(lack)
        pytest.skip(lack)


@pytest.fixture(scope="session", autouse=True)
def no_releases(tmp_path_factory):
    """No test asks GitHub."""
    with serving_folder(tmp_path_factory.mktemp("github")) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("EC_GITHUB_MIRROR", url)
        yield


@pytest.fixture(scope="session")
def tiny_files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("tiny"), shutil.which("llama-quantize"))


@pytest.fixture
def tiny(tmp_path, tiny_files):
    """`ec` among the files of the tiny model."""
    with ec_among(tiny_files, tmp_path) as runner:
        yield runner


@pytest.fixture
def ec(tmp_path):
    runner = Ec(tmp_path)
    yield runner
    runner.stop_servers()


@pytest.fixture
def grid(ec):
    return with_grid(ec)


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """The real Docker daemon. A test that takes it must be marked `needs_docker`."""
    with running_daemon(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="session")
def toy_k325(world):
    return world.toy_protocol("glm53-k325-r2")
