"""Which key blocks each query attends to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import SelectionRule
from msa_dist.kernels.geometry import DEFAULT_BLOCK_SIZE
from msa_dist.op import arguments
from msa_dist.op.selected_blocks import Blocking, SelectedBlocks, run_selection
from msa_dist.op.tracing import OPERATOR_TAGS, as_graph_value, untraced
from msa_dist.parallel.layout import Layout


class Selection:
    """The blocks chosen for each token and index head. Get one from `select_blocks` or `from_indices`.

    It keeps the work lists and the exchange plan made from it, so layers that share it plan nothing.
    """

    def __init__(self, blocks: SelectedBlocks) -> None:
        self._blocks = blocks

    @property
    def indices(self) -> Tensor:
        """int32 `[..., tokens, index_heads, topk]`: blocks of the document, ascending, then -1.

        A copy, since the plans made from it could not follow a change. Pass a changed one to `from_indices`.
        """
        return self._blocks.indices.clone()

    @property
    def topk(self) -> int:
        return self._blocks.topk

    @property
    def index_heads(self) -> int:
        return self._blocks.index_heads

    @property
    def block_size(self) -> int:
        return self._blocks.blocking.block_size

    @classmethod
    @untraced
    def from_indices(
        cls,
        indices: Tensor,
        *,
        block_size: int | None = None,
        cu_seqlens: Sequence[int] | Tensor | None = None,
        layout: Layout | None = None,
    ) -> "Selection":
        """Wraps a selection made elsewhere. Checking it waits for the device.

        `indices` is `[..., tokens, index_heads, topk]`: distinct blocks of the token's document, up to its
        own, in any order, with -1 for an unused slot. A token with no block gives an output of zero.
        """
        if not isinstance(indices, Tensor) or indices.dtype not in (torch.int16, torch.int32, torch.int64):
            raise TypeError(
                f"indices is {getattr(indices, 'dtype', type(indices))}; it must be an int tensor"
            )
        if indices.dim() not in (3, 4) or 0 in indices.shape:
            raise ValueError(
                f"indices has shape {tuple(indices.shape)}; it must be [..., tokens, heads, topk]"
            )
        arguments.check_count("the last axis of indices", indices.shape[-1], arguments.MAX_TOPK)
        tokens = arguments.locate_tokens("indices", indices.shape[:-2], cu_seqlens, block_size, layout)
        queries = tokens.placement(indices.device)

        blocks = indices.flatten(0, -3).masked_fill((queries.own_block < 0)[:, None, None], -1)
        own_place = (queries.own_block - queries.first_block)[:, None, None]
        _refuse(
            (blocks < -1) | (blocks > own_place), blocks, "each must be -1 or a block up to the token's own"
        )
        last = torch.iinfo(torch.int32).max
        ordered = blocks.int().masked_fill(blocks < 0, last).sort(dim=-1).values
        _refuse(
            (ordered.diff(dim=-1) == 0) & (ordered[..., 1:] != last), blocks, "no block may be there twice"
        )
        ordered = ordered.masked_fill(ordered == last, -1).contiguous()
        return cls(SelectedBlocks(ordered.view(indices.shape), tokens))


def blocks_of(selection: object) -> SelectedBlocks | None:
    """None for anything but a `Selection`: a wrong type is refused later, on all ranks together."""
    return selection._blocks if isinstance(selection, Selection) else None


def _refuse(wrong: Tensor, blocks: Tensor, rule: str) -> None:
    if wrong.any():
        token, head, _ = wrong.nonzero()[0].tolist()
        raise ValueError(f"indices has {blocks[token, head].tolist()} for token {token}, head {head}; {rule}")


def select_blocks(
    index_q: Tensor,
    index_k: Tensor,
    *,
    topk: int | None = None,
    block_size: int | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    layout: Layout | None = None,
    local_blocks: int = 1,
    fp8: bool = False,
    candidates: int = 0,
    backend: str = "auto",
) -> Selection:
    """Takes each token's `local_blocks` most recent blocks, then the best earlier ones, `topk` in all.

    A block's score is the largest `index_q . index_k` over its tokens; ties go to the lower block. There is
    no gradient. `fp8` scores in scaled e4m3, which is faster on an H100 and changes a few close choices.
    With `candidates`, each eight neighbouring tokens first pick that many earlier blocks together, and each
    chooses among those: an approximation for very long documents. The other arguments are `msa_attention`'s.
    """
    rule = SelectionRule(arguments.DEFAULT_TOPK if topk is None else topk, local_blocks, fp8, candidates)
    if not torch.compiler.is_compiling() or layout is not None:
        return Selection(_select(index_q, index_k, cu_seqlens, block_size, layout, backend, rule))
    index_q, index_k = arguments.autocast("index_q", index_q), arguments.autocast("index_k", index_k)
    arguments.check_rule(rule)
    size, bounds = DEFAULT_BLOCK_SIZE if block_size is None else block_size, as_graph_value(cu_seqlens)
    indices, ticket = _select_op(index_q.detach(), index_k.detach(), bounds, size, backend, *rule)
    return Selection(SelectedBlocks(indices, Blocking(bounds, size), ticket))


@torch.library.custom_op("msa_dist::select", mutates_args=(), tags=OPERATOR_TAGS)
def _select_op(
    index_q: Tensor,
    index_k: Tensor,
    cu_seqlens: Tensor | None,
    block_size: int,
    backend: str,
    topk: int,
    local_blocks: int,
    fp8: bool,
    candidates: int,
) -> tuple[Tensor, Tensor]:
    rule = SelectionRule(topk, local_blocks, fp8, candidates)
    with torch.autocast(index_q.device.type, enabled=False):
        blocks = _select(index_q, index_k, cu_seqlens, block_size, None, backend, rule)
    return blocks.indices, blocks.ticket_that_holds()


@_select_op.register_fake
def _(
    index_q: Tensor, index_k: Tensor, bounds: Tensor | None, size: int, backend: str, topk: int, *_: object
) -> tuple[Tensor, Tensor]:
    indices = index_q.new_empty((*index_q.shape[:-1], topk), dtype=torch.int32)
    return indices, torch.empty((), dtype=torch.int64, device="cpu")


@untraced
def _select(
    index_q: Tensor,
    index_k: Tensor,
    cu_seqlens: Sequence[int] | Tensor | None,
    block_size: int | None,
    layout: Layout | None,
    backend: str,
    rule: SelectionRule,
) -> SelectedBlocks:
    with arguments.agreement("select_blocks", layout) as facts:
        index_q, index_k = arguments.autocast("index_q", index_q), arguments.autocast("index_k", index_k)
        kernels = load_backend(backend, index_q.device)
        tensors = {"index_q": index_q, "index_k": index_k}
        arguments.check_tensors(tensors, kernels)
        arguments.check_queries_and_keys("index_q", index_q, "index_k", index_k)
        arguments.check_rule(rule)
        tokens = arguments.locate_tokens("index_q", index_q.shape[:-2], cu_seqlens, block_size, layout)
        facts |= arguments.describe(tensors) | rule._asdict()
    return run_selection(kernels, index_q, index_k, tokens, rule)
