"""What the attention layers share in a forward pass that continues a cache."""

from torch import Tensor

from msa_dist.kernels.backend import SelectionRule
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Index
from msa_dist.nn.rope import Rope
from msa_dist.op.decode import DecodingStep


class Decode:
    """Attends from the last `new` tokens of `real`, `[batch, cached and new tokens]`, to all of them."""

    def __init__(self, config: MSAConfig, real: Tensor, new: int, dense: bool) -> None:
        self.config, self._dense, self._shape = config, dense, real.shape
        self.rope: Rope | None = None
        self._real, self._new = real, new
        self._step = DecodingStep(real, new, config.block_size, config.backend)
        self._rule = SelectionRule(config.topk, config.local_blocks, bool(config.index_fp8))
        self._indices: Tensor | None = None  # of the last F layer

    @property
    def positions(self) -> Tensor:
        """`[batch, new tokens]`: their places in their documents."""
        return self._real.cumsum(1)[:, -self._new :] - 1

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
        if index is not None and not self._dense:
            self._indices = self._step.select(*index, self._rule)
        indices = None if self.config.pattern[layer] == "D" else self._indices
        return self._step.attend(q, k, v, indices, softmax_scale, sinks)

    def finish(self) -> None:
        """Cached decoding has no index loss."""
