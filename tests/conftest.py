import pytest
from hypothesis import settings
from support import Ec

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def ec(tmp_path):
    runner = Ec(tmp_path)
    yield runner
    runner.stop_servers()
