"""Hands an indexer's queries and keys to the S layers that it serves, also when they are recomputed."""

from torch import Tensor

from msa_dist.memory.kept import Run, current_checkpoint, current_segment
from msa_dist.nn.indexer import Index
from msa_dist.op.index_keys import SharedKeys


def _detached(x: Tensor) -> Tensor:
    """It still asks for a gradient, so that recomputation saves the same tensors as the forward did."""
    return x.detach().requires_grad_(x.requires_grad)


class SharedIndex:
    """Made in the F layer's first run.

    Attributes:
        keys: Under context parallelism, moves the keys once for the backward of all these layers.
    """

    def __init__(self, index: Index, pools_keys: bool) -> None:
        self.keys = SharedKeys() if pools_keys and index[1].requires_grad else None
        self._index: Index | None = index[0], self.keys.pass_through(index[1]) if self.keys else index[1]
        # While all readers lie in the F layer's segment, the backward runs that layer again before them.
        self._segment = current_segment()

    def read(self, first_run: bool, last_reader: bool, needs_backward: bool) -> Index:
        index = self._index
        assert index is not None, "an S layer is recomputed before the F layer of its segment has run again"
        if first_run and current_segment() is not self._segment:
            self._segment = None
        if first_run and last_reader and (self._segment is not None or not needs_backward):
            self._index = None
        return index

    def recomputed(self, index: Index) -> None:
        if self._segment is not None and (checkpoint := current_checkpoint.get()) is not None:
            self._index = index if checkpoint.run is Run.FOR_OUTPUT else None
            self.leave_graph()

    def leave_graph(self) -> None:
        """A checkpointed layer's graph refers to this object. Tensors of that graph kept here beyond the
        forward would close a cycle that Python cannot collect, so recomputation gets detached ones."""
        if self._index is not None:
            self._index = _detached(self._index[0]), _detached(self._index[1])
