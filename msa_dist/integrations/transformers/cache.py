"""Generation with a transformers cache. The prompt goes through the op, later tokens through plain torch."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from msa_dist.kernels.torch.select import fp8_inputs
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Index
from msa_dist.nn.rope import Rope

_SCORES_AT_ONCE = 2**26
# What beam search and assisted generation do to a layer of the cache.
_REARRANGING = ("batch_repeat_interleave", "batch_select_indices", "crop", "reorder_cache", "reset")


def cached_tokens(cache: Any) -> int:
    if cache is None:
        return 0
    cache = getattr(cache, "self_attention_cache", cache)
    if not isinstance(cache, DynamicCache):
        raise ValueError(
            f"a converted model cannot use a {type(cache).__name__}: leave cache_implementation unset, "
            "or pass a DynamicCache"
        )
    return cache.get_seq_length()


def _on_both(layer: Any, method: str, *args: Any, **kwargs: Any) -> None:
    getattr(type(layer), method)(layer, *args, **kwargs)
    getattr(layer.msa_index_keys, method)(*args, **kwargs)


def append_index_keys(cache: Any, number: int, index_k: Tensor) -> Tensor:
    """Adds `[batch, tokens, heads, dim]` beside a layer's keys, and returns all of its index keys so far."""
    layer = getattr(cache, "self_attention_cache", cache).layers[number]
    if not hasattr(layer, "msa_index_keys"):
        layer.msa_index_keys = DynamicLayer()
        for method in _REARRANGING:
            setattr(layer, method, partial(_on_both, layer, method))
    keys = index_k.transpose(1, 2)
    return layer.msa_index_keys.update(keys, keys[..., :1])[0].transpose(1, 2)


class Decode:
    """Attends from the last tokens of `real`, `[batch, cached and new tokens]`, to all of them."""

    def __init__(self, config: MSAConfig, real: Tensor, dense: bool) -> None:
        self.config, self._real, self._dense = config, real, dense
        self.rope: Rope | None = None
        self._block = (real.cumsum(1) - 1).clamp(min=0) // config.block_size
        self._heads = 0
        self._chosen: list[Tensor] = []  # the last F layer's blocks, for each chunk of queries

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, index: Index | None, softmax_scale: float | None
    ) -> Tensor:
        """As `MSACall.attend`, with keys, values and index keys of the cached tokens too."""
        if any(keys.shape[1] != self._real.shape[1] for keys in (k, *(index or ())[1:])):
            raise ValueError(
                f"the cache lacks keys of layer {layer}: it must come from this converted model, "
                "with the same index_share"
            )
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        (rows, new, heads, _), total = q.shape, k.shape[2]
        self._heads = self._heads or heads  # layers that share blocks must share chunks
        sparse = not self._dense and self.config.pattern[layer] != "D"
        if index is not None:
            self._chosen = []
            index = self._as_scored(index[0], index[1].transpose(1, 2))
        slots = torch.arange(total, device=q.device)
        step = max(1, _SCORES_AT_ONCE // (rows * self._heads * total))
        outputs = []
        for chunk, start in enumerate(range(0, new, step)):
            queries = slice(start, start + step)
            own = slots[total - new :][queries, None]
            # A padding query sees itself, so that its unused row stays finite.
            visible = ((slots <= own) & self._real[:, None, None, :]) | (slots == own)
            if sparse:
                if index is not None:
                    self._chosen.append(self._choose(index[0][:, queries], index[1], visible, own))
                chosen = self._chosen[chunk]
                visible = visible & chosen.gather(
                    -1, self._block[:, None, None].expand(*chosen.shape[:3], -1)
                )
                visible = visible.repeat_interleave(heads // chosen.shape[1], dim=1)
            outputs.append(
                F.scaled_dot_product_attention(
                    q[:, queries].transpose(1, 2), k, v, visible, scale=softmax_scale, enable_gqa=True
                )
            )
        return torch.cat(outputs, dim=2).transpose(1, 2)

    def _as_scored(self, index_q: Tensor, index_k: Tensor) -> Index:
        """Rounds as the prompt's selection did. A block that competes is complete, so its scale is final."""
        if not self.config.index_fp8:
            return index_q, index_k
        rows, total = self._real.shape
        keys = index_k.transpose(1, 2).where(self._real[:, :, None, None], 0).flatten(0, 1)
        block = self._block + total * torch.arange(rows, device=keys.device)[:, None]
        index_q, keys = fp8_inputs(index_q, keys, block.flatten())
        return index_q, keys.unflatten(0, (rows, total)).transpose(1, 2)

    def _choose(self, index_q: Tensor, index_k: Tensor, visible: Tensor, own: Tensor) -> Tensor:
        """Boolean `[batch, index heads, queries, blocks]`; blocks after the query's own may be set too."""
        dtype = torch.promote_types(index_q.dtype, torch.float32)
        grouped = index_q.unflatten(2, (index_k.shape[1], -1)).to(dtype)
        with torch.autocast(index_q.device.type, enabled=False):
            scores = torch.einsum("bqgrd,bgkd->bgrqk", grouped, index_k.to(dtype)).flatten(1, 2)
        scores.masked_fill_(~visible, -torch.inf)
        blocks = torch.arange(-(-scores.shape[-1] // self.config.block_size), device=scores.device)
        best = scores.new_full((*scores.shape[:3], len(blocks)), -torch.inf)
        best.scatter_reduce_(-1, self._block[:, None, None].expand_as(scores), scores, "amax")
        age = self._block[:, None, own] - blocks
        best.masked_fill_((age >= 0) & (age < self.config.local_blocks), torch.inf)
        top = best.argsort(dim=-1, descending=True, stable=True)[..., : self.config.topk]
        return torch.zeros_like(best, dtype=torch.bool).scatter_(-1, top, True)

    def finish(self) -> None:
        """Cached decoding has no index loss."""
