import deepspeed  # noqa: F401  (so that the ranks fork from a server that has imported it)
import pytest

from tests import ranks
from tests.train.runs import write_inputs

# DeepSpeed's first engine imports this module, and with it torch's whole compiler: seconds in every rank.
ranks._SLOW_IMPORTS["deepspeed"] += [
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "msa_dist.train.trainer",
]


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(folder)
    return folder
