"""What the attention layers of one forward pass share: packing, selections and the index loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.memory.kept import Run, current_checkpoint, current_segment, kept_result
from msa_dist.memory.storage import offload
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Index
from msa_dist.nn.rope import Rope
from msa_dist.op.arguments import resolve_window
from msa_dist.op.attention import attend
from msa_dist.op.call import InputTensors, Options
from msa_dist.op.index_keys import SharedKeys
from msa_dist.op.selection import Selection, blocks_of, select_blocks
from msa_dist.op.tracing import untraced
from msa_dist.parallel import Layout
from msa_dist.parallel.agreement import already_agreed
from msa_dist.parallel.shards import cut_documents
from msa_dist.scope import setting


class LayerTrace(NamedTuple):
    """One layer as an observer sees it: tensors `[tokens, heads, dim]` after RoPE, as the op took them."""

    layer: int
    q: Tensor
    k: Tensor
    v: Tensor
    index_q: Tensor | None  # an S layer shows its F layer's; None in a D layer
    index_k: Tensor | None
    selection: Selection | None  # None where the layer ran dense
    kl: Tensor | None  # None in a D layer and on the fast path
    call: "MSACall"


def detached(x: Tensor) -> Tensor:
    """It still asks for a gradient, so that recomputation saves the same tensors as the forward did."""
    return x.detach().requires_grad_(x.requires_grad)


class SharedIndex:
    """Hands an indexer's queries and keys to the S layers that it serves, also when they are recomputed.

    Made in the F layer's first run.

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
            self._index = detached(self._index[0]), detached(self._index[1])


class MSACall:
    """Make one for each forward pass, give it to every `MSAttention`, and end with `finish()`.

    It lives as long as that pass's graph, so recomputation finds its selections again, and micro-batches
    in flight together cannot mix. A pipeline stage makes its own, over whole IndexShare groups.

    Args:
        config: the model's settings, or a variant of them with fewer indexers in use.
        rope: the tables for this call's tokens.
        cu_seqlens: the documents packed into the batch's tokens, counted row after row.
        layout: under context parallelism, in place of `cu_seqlens`.
        dense: warm-up; every layer sees every earlier token, and the indexers still learn.
        kl_scale: the fast path. The layers' backward delivers the gradient of
            `kl_scale * index_loss_weight * kl`, and fills in the tensor that `finish()` returned.
        selection: fixed blocks for every sparse layer, in place of the indexers' choice.
        observer: called once for each layer, not again in recomputation.
        index_loss: False skips the index loss, for inference.
        defer_kl: the fast path for a caller who learns the weight only in the backward. `finish()` returns
            a zero whose gradient is that weight, and the backward fills in `deferred_kl`.
    """

    def __init__(
        self,
        config: MSAConfig,
        *,
        rope: tuple[Tensor, Tensor] | None = None,
        cu_seqlens: Sequence[int] | Tensor | None = None,
        layout: Layout | None = None,
        dense: bool = False,
        kl_scale: float | Tensor | None = None,
        selection: Selection | None = None,
        observer: Callable[[LayerTrace], None] | None = None,
        index_loss: bool = True,
        defer_kl: bool = False,
    ) -> None:
        if dense and selection is not None:
            raise ValueError("dense=True attends to every block, so it cannot be given a selection")
        self.config = config
        self.rope = None if rope is None else Rope(*rope)
        # One wait for the device here, rather than one in every layer.
        self.cu_seqlens = cu_seqlens.cpu() if isinstance(cu_seqlens, Tensor) else cu_seqlens
        self.layout = layout
        self.dense = dense
        self._needs_backward = torch.is_grad_enabled()
        self._kl_scale = kl_scale if self._needs_backward else None
        self._defers = self._needs_backward and (defer_kl or kl_scale is not None)
        self._fixed_selection = selection
        self._observer = observer
        self._index_loss = index_loss
        self._visited: set[int] = set()
        self._finished = False
        self._selections: dict[int, Selection] = {}
        self._shared: dict[int, SharedIndex] = {}
        self._chunked: dict[int, tuple[Tensor | None, Layout | None]] = {}
        self._ranks_agree = False
        self.running_kl: Tensor | None = None
        self.deferred_kl: Tensor | None = None

    @untraced
    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: Index | None,
        softmax_scale: float | None = None,
        *,
        window: int | None = None,
        sinks: Tensor | None = None,
        chunk: int | None = None,
    ) -> Tensor:
        """Runs one layer on `[batch, tokens, heads, dim]`; `index` comes from an F layer's indexer.

        `window`, for a D layer, and `sinks` are those of `msa_attention`. With `chunk` in place of
        `window`, a query sees only its own run of that many tokens, counted from its document's start.
        """
        first_run = self._enter(layer)
        rows = q.shape[:2]
        if self.cu_seqlens is None and self.layout is None:
            self.cu_seqlens = [row * rows[1] for row in range(rows[0] + 1)]
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)

        index_q = index_k = selection = shared = None
        served = 0  # layers over which this one's indexer averages its loss; none without a loss
        if self.config.pattern[layer] != "D":
            source = self.config.indexer_of(layer)
            index_q, index_k = self._index(layer, source, index, first_run)
            with setting(already_agreed, self._ranks_agree):
                selection = self._selection(source, index_q, index_k)
            served = len(self.config.served_by(source)) if self._index_loss else 0
            shared = self._shared.get(source)

        if served and self._defers and self.deferred_kl is None:
            self.deferred_kl = q.new_zeros((), dtype=accumulator_dtype(q.dtype))
        weight = None if self._kl_scale is None else self._kl_scale * self.config.index_loss_weight
        inputs = InputTensors(q, k, v, index_q if served else None, index_k if served else None)
        cu_seqlens, layout = (self.cu_seqlens, self.layout) if chunk is None else self._in_chunks(chunk)
        options = Options(
            topk=None,
            block_size=self.config.block_size,
            cu_seqlens=cu_seqlens,
            selection=selection,
            dense=selection is None,
            layout=layout,
            kl_weight=weight if served else None,
            kl_out=None,
            softmax_scale=softmax_scale,
            index_scale=None,
            backend=self.config.backend,
            window=resolve_window(chunk or window),  # a rank then fetches only the blocks of its chunks
            sinks=sinks,
            kept=kept_result(layer),
            shared_keys=None if shared is None else shared.keys,
            served_layers=served or 1,
            deferred_kl=self.deferred_kl if served else None,
        )
        with setting(already_agreed, self._ranks_agree):
            out, kl = attend(inputs, options)
        if first_run and kl is not None:
            self.running_kl = kl if self.running_kl is None else self.running_kl + kl
        if first_run and self._observer is not None:
            own_kl = None if kl is None or self._defers else served * kl
            self._observer(LayerTrace(layer, q, k, v, index_q, index_k, selection, own_kl, self))
        return out.unflatten(0, rows)

    def finish(self) -> Tensor | None:
        """Returns the index loss, unweighted: the sum over indexers of the mean over the layers served.

        It is this rank's share under a layout, and None if no layer had an index loss.
        """
        self._finished = True
        for shared in self._shared.values():
            shared.leave_graph()
        kl, self.running_kl = self.running_kl, None
        return kl if self._kl_scale is None else self.deferred_kl

    def agree_once(self, model: Mapping[str, object]) -> None:
        """Collective. Compares what decides all the layers' calls, so that none has to wait for that."""
        if self.layout is not None:
            blocks = blocks_of(self._fixed_selection)
            with self.layout.agreement("a converted model") as facts:
                facts |= {**vars(self.config), **model, "dense": self.dense, "index_loss": self._index_loss}
                facts["selection"] = blocks and f"top {blocks.topk}, {blocks.describe()}"
                facts["gradients, kl_scale given"] = self._needs_backward, self._defers
            self._ranks_agree = True

    def _in_chunks(self, chunk: int) -> tuple[Tensor | None, Layout | None]:
        """`cu_seqlens` and `layout`, with each chunk as a document."""
        if chunk not in self._chunked:
            cu_seqlens = None if self.cu_seqlens is None else cut_documents(self.cu_seqlens, chunk)
            self._chunked[chunk] = cu_seqlens, self.layout and self.layout._in_chunks(chunk)
        return self._chunked[chunk]

    def _enter(self, layer: int) -> bool:
        if self._needs_backward and not torch.is_grad_enabled():
            raise RuntimeError(
                f"layer {layer} runs without gradients in a call that has them, as under reentrant "
                "checkpointing, which would lose the indexers' gradients: pass use_reentrant=False"
            )
        first_run = layer not in self._visited
        if not first_run and not ModuleTracker().is_bw:
            raise RuntimeError(
                f"layer {layer} already ran in this MSACall: make a new one for each forward pass, "
                "and give each MSAttention its own layer number"
            )
        if first_run and self._finished:
            raise RuntimeError(f"layer {layer} runs after finish(), so its index loss would be lost")
        self._visited.add(layer)
        return first_run

    def _index(self, layer: int, source: int, own: Index | None, first_run: bool) -> Index:
        served = self.config.served_by(source)
        if own is not None:
            own = own[0].flatten(0, 1), own[1].flatten(0, 1)
            if len(served) == 1:
                return own
            if not first_run:
                self._shared[source].recomputed(own)
                return own
            # An observer may ask for the gradient of the keys that it sees, so that must pass through them.
            pools_keys = self.layout is not None and self.layout.distributed and self._observer is None
            self._shared[source] = SharedIndex(own, pools_keys)
        if source not in self._shared:
            raise RuntimeError(
                f"layer {layer} shares the indexer of layer {source}, which has not run in this MSACall"
            )
        return self._shared[source].read(first_run, layer == served[-1], self._needs_backward)

    def _selection(self, source: int, index_q: Tensor, index_k: Tensor) -> Selection | None:
        if self.dense or self._fixed_selection is not None:
            return self._fixed_selection
        self._make_room(source)
        if source not in self._selections:
            if not self._needs_backward:
                self._selections.clear()
            self._selections[source] = select_blocks(
                index_q,
                index_k,
                topk=self.config.topk,
                block_size=self.config.block_size,
                local_blocks=self.config.local_blocks,
                cu_seqlens=self.cu_seqlens,
                layout=self.layout,
                fp8=self.config.selects_in_fp8(index_q),
                candidates=self.config.index_candidates,
                backend=self.config.backend,
            )
        return self._selections[source]

    def _make_room(self, source: int) -> None:
        """In a segment, memory is so short that only one plan may live. The few shared selections stay."""
        if (checkpoint := current_checkpoint.get()) is None or checkpoint.segment is None:
            return
        offloads = checkpoint.offloads and self._observer is None  # an observer may keep what it sees
        for other, selection in self._selections.items():
            if other != source and (blocks := blocks_of(selection)) is not None:
                blocks.forget_plans()
                if offloads and self.config.served_by(other) == [other]:
                    blocks.offload(offload)
