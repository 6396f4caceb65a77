"""The published Flash-MSA kernels as a backend, for whole sequences on one device.

They compute the attention and all five gradients. Our kernels supply decoding and the index loss's value,
which they lack, and the selection, since they round the scores to 16 bits before ranking them.
"""

from torch import Tensor

from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import CachedTokens, SelectionRule
from msa_dist.kernels.flash_msa.limits import check
from msa_dist.kernels.flash_msa.passes import BatchPlan as plan
from msa_dist.kernels.flash_msa.passes import backward, forward
from msa_dist.kernels.geometry import Placement

__all__ = ["backward", "check", "decode_attend", "decode_select", "forward", "plan", "select"]


def select(
    index_q: Tensor, queries: Placement, index_k: Tensor, keys: Placement, rule: SelectionRule
) -> Tensor:
    return load_backend("auto", index_q.device).select(index_q, queries, index_k, keys, rule)


def decode_select(index_q: Tensor, index_k: Tensor, tokens: CachedTokens, rule: SelectionRule) -> Tensor:
    return load_backend("auto", index_q.device).decode_select(index_q, index_k, tokens, rule)


def decode_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor | None,
    tokens: CachedTokens,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    return load_backend("auto", q.device).decode_attend(q, k, v, indices, tokens, scale, sinks)
