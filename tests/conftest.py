import signal

import pytest
from hypothesis import settings
from support import Ec

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")
# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def ec(tmp_path):
    runner = Ec(tmp_path)
    yield runner
    runner.stop_servers()
