import deepspeed  # noqa: F401  (so that the ranks fork from a server that has imported it)
import pytest

from tests.train.runs import write_inputs


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(folder)
    return folder
