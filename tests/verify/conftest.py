import shutil

import pytest
from support import Ec, toy_study
from verify_support import WHOLE_STUDY


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """One finished run with every kind of panel and both blocks. Tests change only copies of it."""
    ec = Ec(tmp_path_factory.mktemp("whole"))
    ec("run", "--protocol", toy_study(ec, WHOLE_STUDY))
    return ec


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole.run, tmp_path / "copy")
