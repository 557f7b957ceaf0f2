import pytest
from serving_support import with_grid


@pytest.fixture
def grid(ec):
    return with_grid(ec)
