"""The published Flash-MSA kernels as a backend, for whole sequences on one device.

They compute the attention and all five gradients. Our kernels supply the index loss's value, which they
lack, and the selection, since they round the scores to 16 bits before ranking them.
"""

from torch import Tensor

from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import SelectionRule
from msa_dist.kernels.flash_msa.limits import check
from msa_dist.kernels.flash_msa.passes import BatchPlan as plan
from msa_dist.kernels.flash_msa.passes import backward, forward
from msa_dist.kernels.geometry import Placement

__all__ = ["backward", "check", "forward", "plan", "select"]


def select(
    index_q: Tensor, queries: Placement, index_k: Tensor, keys: Placement, rule: SelectionRule
) -> Tensor:
    return load_backend("auto", index_q.device).select(index_q, queries, index_k, keys, rule)
