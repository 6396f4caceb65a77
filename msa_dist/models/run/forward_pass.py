"""The context of one call of a converted model."""

from collections import UserDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from msa_dist.memory.recompute import CheckpointedLayers
from msa_dist.models.conversion import Conversion
from msa_dist.nn.call import MSACall, detached
from msa_dist.nn.decode import Decode
from msa_dist.nn.packing import Packing
from msa_dist.nn.rope import Rope
from msa_dist.parallel import ContextParallel, Layout
from msa_dist.parallel.contiguous import ContiguousShards
from msa_dist.parallel.peers import ALONE
from msa_dist.recurrent import Scans, load_scans
from msa_dist.scope import setting

KEYWORD = "msa_pass"  # carries the pass to every layer, and so into its recomputation

_MEMORY_NOTE = (
    "To save memory, call the model with return_logits=False, and use msa_dist.nn.recompute_layers (with a "
    "lower keep_gib, then offload=True) and msa_dist.nn.tile_mlp, or a higher context-parallel degree."
)


class TrainerStep(Protocol):
    """What `prepare_trainer` tells the calls inside one of its trainer's steps."""

    cp: ContextParallel | None  # shares each call's tokens; its ranks all get the whole result
    wants_logits: bool  # of a call with labels
    defers_kl: bool  # nothing reads `kl` before the backward
    label_repeats: int  # how often `num_items_in_batch` counts each label

    @property
    def warms_up(self) -> bool:
        """Whether attention is dense, within short pieces of each document."""

    def wants_index_loss(self) -> bool: ...

    def record(self, kl: Tensor, tokens: int) -> Callable[[], float | Tensor]:
        """Takes this rank's share of the index loss over `tokens`. The result gives that share's factor."""


current_step: ContextVar[TrainerStep | None] = ContextVar("msa_trainer_step", default=None)
# For the code that the family passes no keyword to: some backbones, the mask functions and the head.
current_pass: ContextVar["ForwardPass | None"] = ContextVar("msa_forward_pass", default=None)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """None if autocast is off on this tensor's device."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def summed_over_ranks(share: Tensor, layout: Layout) -> Tensor:
    """Its gradient is as `unshard` would give, if all ranks go on to the same loss."""
    total = share.detach().clone()
    dist.all_reduce(total, group=layout.cp.group)
    return total + layout.cp.degree * (share - share.detach())


class ForwardPass:
    """Made by the outermost converted module that is called. No dataclass, which FSDP would copy and cast."""

    # `batch.start` sets these when the backbone is called.
    attention: MSACall | Decode  # the selections and the index loss
    caller_packing: Packing | None = None  # the documents in the caller's tensors; None with cached tokens
    packing: Packing | None = None  # those in the layers' tensors
    own_layout: Layout | None = None  # if the pass, and not its caller, shards the batch
    bounds: Tensor  # of the documents that attention sees, on all ranks
    dense = False
    tokens = longest = 0  # real ones on all ranks, and those of the longest document

    def __init__(self, conversion: Conversion, options: dict[str, Any]) -> None:
        self.conversion, self.options, self.step = conversion, options, current_step.get()
        self.has_begun = self.has_ended = False  # of the backbone
        self.user_code: set[nn.Module] = set()  # the modules that hold a hook, patch or class of the user's
        self.passed_down: Collection[str] = ()  # the backbone's keywords
        self.attended: set[int] = set()  # the layers whose attention has reached the op
        self.ropes: list[tuple[Tensor, tuple[int, ...], Rope]] = []  # the indexers', by their source
        self.index_keys: dict[int, Tensor] = {}  # by layer, those that a later indexer borrows
        self._lent: UserDict[Any, Any] | None = None  # the family's store of keys that later layers borrow

        # Set by a caller of the backbone that makes the loss.
        self.keeps_shards = False  # the last hidden state is not gathered from `own_layout`
        self.made_mask = False  # the attention mask is not the user's, and marks no padding
        self.after_backbone: Callable[[], None] | None = None
        self.chunked_head: tuple[nn.Module, Callable[[Tensor], Tensor]] | None = None

        # These lead into the graph, which holds this object, so they last only as long as the forward.
        self.checkpoints: CheckpointedLayers | None = None
        self.kl: Tensor | None = None

    @cached_property
    def positions(self) -> Tensor | None:
        """`[batch, length]`: the layers' tokens' places in their documents. None if those in their rows."""
        if isinstance(self.attention, Decode):
            return self.attention.positions
        batch = self.caller_packing
        assert batch is not None
        if (layout := self.options.get("layout")) is not None:
            return layout.placement(batch.positions.device).position[None]
        if self.packing is batch:
            return None if batch.one_document_a_row and batch.real is None else batch.unpack(batch.places())
        return batch.places() if self.own_layout is None else self.own_layout.shard(batch.places(), dim=1)

    def lend_through(self, store: UserDict[Any, Any]) -> UserDict[Any, Any]:
        """The store for one layer's call. A recomputed layer must not put its second graph into it."""
        self._lent = store
        return store.copy() if self.has_ended else store

    def lend_index_keys(self, layer: int, keys: Tensor) -> None:
        config, lenders = self.attention.config, self.conversion.anatomy.lenders
        wanted = (config.indexer_of(lender) for x, lender in lenders.items() if config.pattern[x] == "F")
        if not self.has_ended and layer in wanted:
            self.index_keys[layer] = keys

    def finish(self) -> None:
        """Ends the backbone's call. What is lent leaves the graph, which holds it for recomputation."""
        self.kl = self.attention.finish()
        for store in filter(None, (self._lent, self.index_keys)):
            store.update(tree_map_only(Tensor, detached, dict(store)))

    @cached_property
    def scanning(self) -> tuple[Scans, ContiguousShards | None]:
        """For the recurrent layers: the scans, and under a layout the shards that those work on."""
        batch, layout = self.caller_packing, self.options.get("layout", self.own_layout)
        assert batch is not None
        # Not `bounds`, which a warm-up cuts short for attention's sake.
        bounds = self.options["layout"].documents.bounds if batch.cu_seqlens is None else batch.cu_seqlens
        backend, device = self.conversion.settings.backend, batch.positions.device
        if layout is None or (not layout.distributed and layout.local_tokens == layout.total_tokens):
            return load_scans(backend, bounds.unique(), ALONE, device), None
        shards = layout.contiguous(device)
        bounds = F.pad(bounds, (0, 1), value=shards.rows * layout.cp.degree).unique()
        return load_scans(backend, bounds, layout.cp.peers, device), shards

    def shard(self, x: Tensor, pad_value: int) -> Tensor:
        """This rank's tokens of `[batch, length, ...]`, if the last hidden state has only those too."""
        if self.own_layout is None or self.caller_packing is None or not self.keeps_shards:
            return x
        return self.own_layout.shard(self.caller_packing.pack(x), dim=1, pad_value=pad_value)

    def unshard(self, x: Tensor) -> Tensor:
        """The inverse of `shard`."""
        if self.own_layout is None or self.caller_packing is None or not self.keeps_shards:
            return x
        return self.caller_packing.unpack(self.own_layout.unshard(x, dim=1))

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with setting(current_pass, self):
                yield
        except torch.OutOfMemoryError as error:
            if _MEMORY_NOTE not in getattr(error, "__notes__", ()):
                error.add_note(_MEMORY_NOTE)
            raise
        finally:
            self.checkpoints = self.kl = self.after_backbone = self.chunked_head = None
