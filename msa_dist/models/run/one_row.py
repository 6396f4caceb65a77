"""Turns a backbone's batch into one row of its real tokens, or this rank's shard of those, and back."""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from msa_dist.nn.packing import Packing
from msa_dist.parallel import Layout

# They describe the whole batch, and no layer of a model that can be sharded reads them.
_UNUSED = ("attention_mask", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "logits_to_keep")
_UNUSED += ("labels", "shift_labels", "num_items_in_batch")  # type: ignore[assignment]


def unmovable(keywords: dict[str, Any], packing: Packing) -> list[str]:
    """The keywords that hold tensors, and not one entry for each token."""
    return [
        name
        for name, value in keywords.items()
        if name not in (*_UNUSED, "position_ids")
        and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
        and not (isinstance(value, Tensor) and value.shape[:2] == packing.shape)
    ]


def summed_over_ranks(share: Tensor, layout: Layout) -> Tensor:
    """Its gradient is as `unshard` would give, if all ranks go on to the same loss."""
    total = share.detach().clone()
    dist.all_reduce(total, group=layout.cp.group)
    return total + layout.cp.degree * (share - share.detach())


class OneRow:
    """Its `packing` is that of the row."""

    def __init__(self, batch: Packing, layout: Layout | None) -> None:
        self._batch, self._layout = batch, layout
        positions = batch.positions if layout is None else layout.shard(batch.positions, dim=1)
        cu_seqlens = batch.cu_seqlens if layout is None else None
        self.packing = Packing((1, positions.shape[1]), None, positions, cu_seqlens, one_document_a_row=False)

    def _moved(self, x: Tensor) -> Tensor:
        x = self._batch.pack(x)
        return x if self._layout is None else self._layout.shard(x, dim=1)

    def _restored(self, x: Tensor) -> Tensor:
        if x.shape[:2] != self.packing.shape:  # a router's logits have no batch axis
            return self._restored(x[None]).flatten(0, 1)
        return self._batch.unpack(x if self._layout is None else self._layout.unshard(x, dim=1))

    def rewrite(self, keywords: dict[str, Any]) -> None:
        if stuck := unmovable(keywords, self._batch):
            raise ValueError(
                f"{' and '.join(stuck)} cannot be divided among context-parallel ranks: use a degree of 1"
            )
        for name in _UNUSED:
            keywords.pop(name, None)
        rows, length = self._batch.shape
        positions = keywords.pop("position_ids", None)
        if positions is None:
            positions = torch.arange(length, device=self._batch.positions.device)
        keywords |= {name: self._moved(x) for name, x in keywords.items() if isinstance(x, Tensor)}
        if positions.dim() == 3:
            keywords["position_ids"] = torch.stack([self._moved(x.expand(rows, -1)) for x in positions])
        else:
            keywords["position_ids"] = self._moved(positions.expand(rows, -1))

    def restore(self, outputs: dict[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
        """The padding's entries are zero."""
        return {
            name: value if name in keep else tree_map_only(Tensor, self._restored, value)
            for name, value in outputs.items()
        }
