"""The base of the ways to move keys between ranks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from msa_dist.kernels.backend import KeyGrads, Keys
from msa_dist.kernels.geometry import Placement
from msa_dist.parallel.peers import Arriving


class KeySource:
    """Streams keys to a backend. This one has only those that lie beside the queries, so nothing travels."""

    parts = 1

    def __init__(self, keys: Placement, kv_heads: int) -> None:
        self._heads, self._start = kv_heads, keys.start_per_head(kv_heads)
        self.block_part = torch.zeros_like(keys.start)

    def start(self, kv: Sequence[Tensor]) -> Arriving | None:
        """Starts the transfer that `stream` would have to wait for before its first keys, if there is one."""
        return None

    def stream(
        self, kv: Sequence[Tensor], grads: Sequence[Tensor] | None = None, first: Arriving | None = None
    ) -> Iterator[Keys]:
        """Yields every block that the route's work reads, from K and V, or from K alone if V is not read.

        Once exhausted, it has added all ranks' dK and dV to `grads`, which are contiguous.
        `first` is what `start` returned for the same `kv`.
        """
        key_grads = None if grads is None else KeyGrads(grads[0], grads[1], self._start)
        yield Keys(kv[0], kv[-1], self._start, part=0, kv_heads=range(kv[0].shape[1]), grads=key_grads)


def as_every_head(buffer: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """K and V with head stride 0, from `[rows, 2, dim]`. In `[rows, 1, dim]`, K stands in for V."""
    return buffer[:, :1].expand(-1, heads, -1), buffer[:, -1:].expand(-1, heads, -1)
