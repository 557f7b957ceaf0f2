import pytest
from gpu_study_support import World


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="session")
def toy_k325(world):
    return world.toy_protocol("glm53-k325")
