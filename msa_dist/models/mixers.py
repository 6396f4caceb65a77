"""The kinds of layer that mix tokens: how each runs, and whether it packs and shards.

`recurrent.py` has those that do not attend. For a new kind, add a `Mixer` and teach `probe/probe.py` to
recognise it. Its wrapper finds the call's documents and layout in the `ForwardPass`.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache

from msa_dist.models.anatomy import AttentionLayer, Mixer, Place, argument_at
from msa_dist.models.m3 import adopted_indexer
from msa_dist.models.overrides import Wrapper
from msa_dist.models.rotary import split_tables
from msa_dist.models.run.attention import (
    ATTEND,
    IMPLEMENTATION,
    SINKS,
    MaskRequest,
    attend_densely,
    check_keywords,
)
from msa_dist.models.run.cache import with_index_keys
from msa_dist.models.run.forward_pass import KEYWORD, ForwardPass
from msa_dist.models.temperature import has_temperature, move_temperature
from msa_dist.models.transformers_internals import attention_of, default_attention, set_attention
from msa_dist.nn.call import MSACall
from msa_dist.nn.decode import Decode
from msa_dist.nn.indexer import Index, run_indexer
from msa_dist.nn.rope import Rope
from msa_dist.op.tracing import untraced
from msa_dist.torch_internals import gather_before_backward


def find_pass(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ForwardPass | None:
    """Among a module's arguments. A few families hand down no keyword, but all hand down their mask."""
    masks = (x.forward_pass for x in (*args, *kwargs.values()) if isinstance(x, MaskRequest))
    return kwargs.get(KEYWORD) or next(masks, None)


def _replaced(kind: type, change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments, with `change` applied to those of this kind."""
    args = tuple(change(x) if isinstance(x, kind) else x for x in args)
    return args, {name: change(x) if isinstance(x, kind) else x for name, x in kwargs.items()}


def _in_order(table: Tensor, channels: tuple[int, ...]) -> Tensor:
    if channels == tuple(range(table.shape[-1])):
        return table
    pairs, first = channels[: len(channels) // 2], channels[0]
    step = pairs[1] - first if len(pairs) > 1 else 1
    evenly = pairs == tuple(range(first, first + len(pairs) * step, step or 1))
    # A slice, since a list of indices would have to reach the device first.
    return table[..., slice(first, first + len(pairs) * step, step) if evenly else list(pairs)].tile(2)


def _indexer_rope(this: ForwardPass, tables: Any, channels: tuple[int, ...]) -> Rope:
    """The tables in the indexer's channel order, made once for all layers that share them."""
    source = tables if isinstance(tables, Tensor) else tables[0]
    for known_source, known_channels, rope in this.ropes:
        if known_source is source and known_channels == channels:
            return rope
    rope = Rope(*(_in_order(table.detach(), channels) for table in split_tables(tables)))
    # FSDP casts the tables anew for each layer, and those must not pile up.
    this.ropes = [*this.ropes[-1:], (source, channels, rope)]
    return rope


class Attention(AttentionLayer):
    """Attention that the op computes: sparse, dense, windowed or chunked. It packs and shards."""

    def prepare(self, module: Any, loaded_with: str) -> Wrapper:
        set_attention(module.config, IMPLEMENTATION)
        module.indexer = adopted_indexer(module)
        return self.around

    def around(self, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The forward computes q, k and v, and calls `run.attention.attend`, which calls `_attend`."""
        if (this := find_pass(args, kwargs)) is None or not this.has_begun:
            raise RuntimeError(
                f"{self.name} was called without the {KEYWORD} keyword, which holds its packing and "
                "selections: call the model or its backbone, and let a patched forward pass its keywords on "
                "to the forward that was there"
            )

        def argument(place: Place | None) -> Any:
            return None if place is None else argument_at(place, *args, **kwargs)

        index = partial(self._index, this, module, argument(self.hidden), argument(self.tables))
        cached: list[Index | None] = []  # one entry once the layer has updated a cache
        attend = partial(self._attend, this, lambda: cached.pop() if cached else index())
        args, kwargs = _replaced(Cache, lambda cache: with_index_keys(cache, index, cached), args, kwargs)
        args, kwargs = _replaced(UserDict, this.lend_through, args, kwargs)
        return forward(*args, **kwargs | {ATTEND: attend})

    def _index(self, this: ForwardPass, module: Any, hidden: Tensor, tables: Any) -> Index | None:
        call = this.attention
        call.rope = None if tables is None else _indexer_rope(this, tables, self.table_channels)
        index = run_indexer(module.indexer, self.number, call.config, hidden, call.rope)
        if index is None or self.lender is None:
            return index
        return index[0], this.index_keys[call.config.indexer_of(self.lender)]

    @untraced
    def _attend(
        self, this: ForwardPass, find_index: Callable[[], Index | None], module: Any, *inputs: Any
    ) -> tuple[Tensor, Tensor | None]:
        call, packing = this.attention, this.packing
        this.attended.add(self.number)
        if self.window is not None and isinstance(call, Decode):
            # The cache holds only the window, and the family's mask knows which tokens those are.
            return attend_densely(module, *inputs)
        (q, k, v), (mask, keywords) = (x.transpose(1, 2) for x in inputs[:3]), inputs[3:]
        self._check(this, module, q, mask, keywords)
        features: dict[str, Any] = {"softmax_scale": keywords.get("scaling"), "sinks": keywords.get(SINKS)}
        features |= {} if self.window is None else {"chunk" if self.chunked else "window": self.window}
        if has_temperature(module) and (positions := this.positions) is not None:
            q = move_temperature(module, q, k.shape[1] - q.shape[1], positions)
        if (index := find_index()) is not None:
            this.lend_index_keys(self.number, index[1])
        if packing is None or packing.real is None:
            out = call.attend(self.number, q, k, v, index, **features)
        else:
            q, k, v = map(packing.pack, (q, k, v))
            index = index and (packing.pack(index[0]), packing.pack(index[1]))
            out = packing.unpack(call.attend(self.number, q, k, v, index, **features))
        if isinstance(call, MSACall) and call.running_kl is not None:
            # With a frozen backbone only the index loss gets a gradient, and it is no module's output.
            module = this.conversion.backbone
            for name in self.name.split("."):
                gather_before_backward(module, call.running_kl)
                module = getattr(module, name, None)
            gather_before_backward(module, call.running_kl)
        return out, None

    def _check(self, this: ForwardPass, module: Any, q: Tensor, mask: Any, keywords: dict[str, Any]) -> None:
        # Eager attention goes by the mask alone, so a family that has no other may leave the flag false.
        is_causal = (
            getattr(module, "is_causal", True) or default_attention(this.conversion.backbone) == "eager"
        )
        # MiniMax-M3 passes on what its call of the indexer returned, which is nothing.
        check_keywords({"is_causal": is_causal, **keywords}, {*this.passed_down, "block_indices"})
        if q.shape[2] != self.heads:
            raise ValueError(
                f"layer {self.number} has {q.shape[2]} of its {self.heads} heads here, as under tensor or "
                "sequence parallelism, which MSA does not support: use msa_dist's context parallelism"
            )
        if mask is None:
            return
        if not isinstance(mask, MaskRequest) or (this.user_code and not mask.has_padding_of(this.packing)):
            raise ValueError(f"layer {self.number} was given an attention mask of the model's own making")
        same = (self.window, self.chunked) == (mask.window, mask.is_chunked())
        if self.window is not None and not same and (mask.window is not None or mask.is_plain):
            raise ValueError(
                f"layer {self.number} was converted with a window of {self.window}, and now has "
                f"{mask.window}: change the config before converting"
            )
        if self.window is None and mask.window is not None and this.longest > mask.window:
            raise ValueError(
                f"a document has {this.longest} tokens, and the model's sliding window {mask.window}; layer "
                f"{self.number} was converted as full attention: shorten the documents, or turn the window "
                "off in the model's config"
            )
        mask.check_causal(this.packing, {self.window})


class OwnAttention(Mixer):
    """Attention that keeps the kernels it was loaded with: it has an unusual window, or such a layer's keys.

    A mask keeps its documents apart.
    """

    attends = True
    unshardable = "it has layers that keep their own attention, which MSA does not compute"

    def prepare(self, module: Any, loaded_with: str) -> Wrapper:
        module.config = copy.copy(module.config)
        set_attention(module.config, loaded_with)
        return self.around

    def around(self, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        packing, kernels = getattr(find_pass(args, kwargs), "packing", None), attention_of(module.config)
        if packing and not packing.one_document_a_row and kernels not in ("eager", "sdpa", "flex_attention"):
            raise ValueError(
                f"{self.name} cannot keep packed documents apart, since it runs on {kernels}, and not on "
                "sdpa or flex_attention, which take a mask: put one document in each row"
            )
        kwargs.pop(KEYWORD, None)
        args, kwargs = _replaced(MaskRequest, lambda mask: mask.build(kernels, packing), args, kwargs)
        return forward(*args, **kwargs)


class ChunkedAttention(OwnAttention):
    """A window that stands still, and is counted from the start of the row."""

    unpackable = "it has layers with chunked attention"


class SelfMaskedAttention(OwnAttention):
    unpackable = "it has layers that make their own attention masks"
