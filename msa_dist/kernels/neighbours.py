"""The cheaper selection, as far as all backends must do it alike.

A block's queries are cut into runs of `NEIGHBOURS`. For each run a *scout* scores every earlier block, and
its best blocks are the run's candidates. Each query then chooses exactly among those.
"""

import torch
from torch import Tensor

from msa_dist.kernels.backend import SelectionRule, accumulator_dtype
from msa_dist.kernels.geometry import Documents

NEIGHBOURS = 8
MAX_CANDIDATES = 1024
# A rank is an int32: the upper half of a score's bits, above the block's number.
MAX_BLOCKS = 1 << 16


def is_scouted(documents: Documents, rule: SelectionRule) -> Tensor:
    """Host `[blocks]`: whether the block's queries have more to choose from than their candidates."""
    earlier = documents.block_place + 1 - rule.local_blocks
    if rule.candidates and int(earlier.max()) > MAX_BLOCKS:
        raise ValueError(
            f"a document has more than {MAX_BLOCKS:,} blocks of {documents.block_size}, which is the limit "
            "with candidates: raise block_size, or leave candidates at 0"
        )
    return (earlier > rule.candidates) & (rule.candidates > 0)


def scored_share(tokens: float, block_size: int, candidates: int) -> float:
    """Of the exact selection's scores on one document."""
    exact = min(1.0, candidates * block_size / tokens) if candidates and tokens else 1.0
    return exact**2 + (1 - exact**2) / NEIGHBOURS + 2 * exact * (1 - exact)


def scouts(index_q: Tensor, block_size: int) -> Tensor:
    """`[runs, heads, dim]`, from queries in whole blocks, of which the last may be short.

    A scout is the mean of the `NEIGHBOURS` queries that end at its run's first, so no later query changes it.
    In a block's first run it is that query alone, since the block before may be on another rank.
    """
    first = torch.arange(0, len(index_q), NEIGHBOURS, device=index_q.device)
    back = torch.arange(NEIGHBOURS, device=index_q.device)[:, None] * (first % block_size > 0)
    terms = index_q[first - back]
    # Pair by pair, since `sum` picks its order by the shape, and the bits must not depend on the layout.
    terms = terms[0::2].to(accumulator_dtype(index_q.dtype)).add_(terms[1::2])
    while len(terms) > 1:
        terms = terms[0::2] + terms[1::2]
    return (terms[0] / NEIGHBOURS).to(index_q.dtype)
