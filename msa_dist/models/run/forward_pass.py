"""The object that one keyword carries to every attention layer of a call, also into its recomputation."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from msa_dist.models.anatomy import AttentionLayer
from msa_dist.models.layers.fused import rope_kind
from msa_dist.models.probe.projections import split_tables
from msa_dist.models.run.attention import SINKS, Visit, check_keywords
from msa_dist.models.run.masks import MaskRequest
from msa_dist.nn.call import MSACall
from msa_dist.nn.decode import Decode
from msa_dist.nn.indexer import Index, run_indexer
from msa_dist.nn.packing import Packing
from msa_dist.nn.rope import Rope
from msa_dist.op.tracing import untraced


@dataclass(eq=False)
class _Tables:
    source: Tensor
    channels: tuple[int, ...]
    rope: Rope


def _in_order(table: Tensor, channels: tuple[int, ...]) -> Tensor:
    if channels == tuple(range(table.shape[-1])):
        return table
    pairs, first = channels[: len(channels) // 2], channels[0]
    step = pairs[1] - first if len(pairs) > 1 else 1
    evenly = pairs == tuple(range(first, first + len(pairs) * step, step or 1))
    # A slice, since a list of indices would have to reach the device first.
    return table[..., slice(first, first + len(pairs) * step, step) if evenly else list(pairs)].tile(2)


class ForwardPass:
    """Not a dataclass, whose fields FSDP would copy and cast.

    Args:
        call: Computes the attention: on the real tokens as one row, or from cached tokens on.
        packing: Of the tensors that the layers work on; None with cached tokens.
        longest: The longest document's tokens.
        passed_down: The keywords that the backbone was given.
    """

    def __init__(
        self,
        call: MSACall | Decode,
        packing: Packing | None,
        longest: int,
        passed_down: Collection[str],
    ) -> None:
        self.call, self.packing = call, packing
        self._longest, self._passed_down = longest, passed_down
        self._tables: list[_Tables] = []

    def leaves_to_transformers(self, layer: AttentionLayer) -> bool:
        """A cache holds only the window of a windowed layer, and the family's mask knows which tokens."""
        return layer.window is not None and isinstance(self.call, Decode)

    @untraced
    def attend(
        self, module: Any, visit: Visit, q: Tensor, k: Tensor, v: Tensor, mask: Any, keywords: dict[str, Any]
    ) -> Tensor:
        """All tensors are `[batch, tokens, heads, dim]`."""
        layer: AttentionLayer = module.msa_layer
        self._check(layer, q, mask, keywords)
        features: dict[str, Any] = {"softmax_scale": keywords.get("scaling"), "sinks": keywords.get(SINKS)}
        features |= {} if layer.window is None else {"window": layer.window}
        attend = partial(self.call.attend, layer.number, **features)
        index = visit.cached_index.pop() if visit.cached_index else self.index(module, visit)
        if self.packing is None or self.packing.real is None:
            return attend(q, k, v, index)
        pack = self.packing.pack
        index = None if index is None else (pack(index[0]), pack(index[1]))
        return self.packing.unpack(attend(pack(q), pack(k), pack(v), index))

    def index(self, module: Any, visit: Visit) -> Index | None:
        layer, call = module.msa_layer, self.call
        call.rope = None
        if layer.tables is not None:
            call.rope = rope_kind(module)(*self._rope(visit.tables, layer.table_channels))
        return run_indexer(module.indexer, layer.number, call.config, visit.hidden, call.rope)

    def _check(self, layer: AttentionLayer, q: Tensor, mask: Any, keywords: dict[str, Any]) -> None:
        # MiniMax-M3 passes on what its call of the indexer returned, which is nothing.
        check_keywords(keywords, {*self._passed_down, "block_indices"})
        if isinstance(mask, MaskRequest):
            self._check_window(layer, mask)
            mask.check_causal(self.packing, {layer.window})
        elif mask is not None:
            raise ValueError(f"layer {layer.number} was given an attention mask of the model's own making")
        if q.shape[2] != layer.heads:
            raise ValueError(
                f"layer {layer.number} has {q.shape[2]} of its {layer.heads} heads here, as under tensor or "
                "sequence parallelism, which MSA does not support: use msa_dist's context parallelism"
            )

    def _check_window(self, layer: AttentionLayer, mask: MaskRequest) -> None:
        window = mask.window
        if layer.window not in (None, window) and (window is not None or mask.is_plain):
            raise ValueError(
                f"layer {layer.number} was converted with a sliding window of {layer.window}, and now has "
                f"{window}: change the config before converting"
            )
        if layer.window is None and window is not None and self._longest > window:
            raise ValueError(
                f"a document has {self._longest} tokens, and the model's sliding window {window}; layer "
                f"{layer.number} was converted as full attention: shorten the documents, or turn the window "
                "off in the model's config"
            )

    def _rope(self, tables: Any, channels: tuple[int, ...]) -> Rope:
        """The layer's tables in the indexer's channel order, made once for all layers that share them."""
        source = tables if isinstance(tables, Tensor) else tables[0]
        for known in self._tables:
            if known.source is source and known.channels == channels:
                return known.rope
        rope = Rope(*(_in_order(table, channels) for table in split_tables(tables)))
        # FSDP casts the tables anew for each layer, and those must not pile up.
        self._tables = [*self._tables[-1:], _Tables(source, channels, rope)]
        return rope
