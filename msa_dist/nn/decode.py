"""What the attention layers share in a forward pass that continues a cache."""

from typing import Any

import torch
from torch import Tensor

from msa_dist.kernels.backend import CachedTokens, SelectionRule
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Index
from msa_dist.nn.rope import Rope
from msa_dist.op.decode import DecodingStep
from msa_dist.op.prefill import PrefillStep

# New tokens from which the training kernels take over. They read a block once for all queries that chose it.
PREFILL_FROM = 512


def _unbroken_lengths(tokens: CachedTokens) -> list[int] | None:
    """The rows' real tokens, if all padding is at their left. It waits for the device."""
    lengths, slots = tokens.positions.amax(1) + 1, tokens.slots
    if slots is not None and ((slots[:, 0] + lengths != slots.shape[1]) & (lengths > 0)).any():
        return None
    return lengths.clamp(min=1).tolist()  # nothing reads what a row of padding gives


class Decode:
    """Attends from the new `tokens` to all of a cache of `length`, which holds them too."""

    def __init__(self, config: MSAConfig, tokens: CachedTokens, length: int, dense: bool) -> None:
        self.config, self._dense, self._shape = config, dense, (len(tokens.positions), length)
        self.rope: Rope | None = None
        self.positions = tokens.positions  # `[batch, new tokens]`: their places in their documents
        self._step = DecodingStep(tokens, config.backend)
        is_chunk = tokens.positions.shape[1] >= PREFILL_FROM and not torch.is_grad_enabled()
        lengths = is_chunk and config.backend != "flash_msa" and _unbroken_lengths(tokens)
        self._prefill = PrefillStep(tokens, lengths, config.backend) if lengths else None
        self._indices: Any = None  # of the last F layer

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: Index | None,
        softmax_scale: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """As `MSACall.attend`, with keys, values and index keys of the cached tokens too."""
        if any(cached.shape[:2] != self._shape for cached in (k, v, *(index or ())[1:])):
            raise ValueError(
                f"the cache lacks keys of layer {layer}: it must come from this converted model, "
                "with the same index_share"
            )
        config, prefill = self.config, self._prefill if sinks is None else None
        if index is not None and not self._dense:
            fp8 = config.selects_in_fp8(index[0]) if prefill else bool(config.index_fp8)
            self._indices = (prefill or self._step).select(
                *index, SelectionRule(config.topk, config.local_blocks, fp8)
            )
        indices = None if config.pattern[layer] == "D" else self._indices
        if prefill:
            return prefill.attend(q, k, v, indices, softmax_scale)
        return self._step.attend(q, k, v, indices, softmax_scale, sinks)

    def finish(self) -> None:
        """Cached decoding has no index loss."""
