"""Finds the documents in a backbone's batch, and hands the layers the tokens that they should work on."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from msa_dist.kernels.backend import CachedTokens
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.rates import warmup_length
from msa_dist.models.run.attention import MaskRequest
from msa_dist.models.run.cache import cached_tokens, replayable
from msa_dist.models.run.forward_pass import ForwardPass, autocast_dtype
from msa_dist.models.run.interface import batch_inputs, cache_of, text_positions
from msa_dist.nn.call import MSACall
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.decode import Decode
from msa_dist.nn.packing import Packing, padding_mask
from msa_dist.parallel import Layout
from msa_dist.parallel.agreement import digest
from msa_dist.parallel.shards import cut_documents

# They describe the whole batch, and no layer of a model that can be sharded reads them.
_UNUSED = {"attention_mask", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k"}
_UNUSED |= {"labels", "shift_labels", "num_items_in_batch"}
_CHOICES = ("dense", "selection")  # of the attention, by the caller
# The image features that early layers add have a row for each token that a mask marks.
_FEATURES, _MARKS = "deepstack_visual_embeds", "visual_pos_masks"
_ONE_DOCUMENT = "a cache needs exactly one document in each row, on one rank: pass use_cache=False"


def _unmovable(keywords: dict[str, Any], packing: Packing) -> list[str]:
    """The keywords that hold tensors, and not one entry for each token."""
    features = [_FEATURES] if getattr(keywords.get(_MARKS), "shape", None) == packing.shape else []
    return [
        name
        for name, value in keywords.items()
        if name not in (*_UNUSED, *features, "position_ids")
        and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
        and not (isinstance(value, Tensor) and value.shape[:2] == packing.shape)
    ]


class OneRow:
    """Turns a batch into one row of its real tokens, or this rank's shard of those, and back.

    Its `packing` is that of the row.
    """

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
        if stuck := _unmovable(keywords, self._batch):
            raise ValueError(
                f"{' and '.join(stuck)} cannot be divided among context-parallel ranks: use a degree of 1"
            )
        for name in _UNUSED:
            keywords.pop(name, None)
        rows, length = self._batch.shape
        positions = keywords.pop("position_ids", None)
        if positions is None:
            positions = torch.arange(length, device=self._batch.positions.device)
        if keywords.get(_FEATURES):
            marks = keywords[_MARKS]
            own = self._moved(marks.flatten().cumsum(0).view_as(marks) - 1)[self._moved(marks)]
            keywords[_FEATURES] = [x[own] for x in keywords[_FEATURES]]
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


def start(this: ForwardPass, keywords: dict[str, Any]) -> OneRow | None:
    """Fills in the pass, and rewrites the backbone's `keywords`. Returns what restores its outputs."""
    backbone, config = this.conversion.backbone, this.conversion.settings
    keywords.pop("logits_to_keep", None)  # with it, layers that borrow keys would get only some queries
    if "index_share" in this.options:
        config = config.with_index_share(this.options["index_share"])
        this.conversion.anatomy.check_pattern(config.pattern)
    # As in transformers, layers that will be recomputed cannot write to a cache.
    recomputed = getattr(backbone, "gradient_checkpointing", False)
    recomputed = recomputed and backbone.training and torch.is_grad_enabled()
    cache = cache_of(keywords)
    generating = cache is not None or (bool(keywords.get("use_cache")) and not recomputed)
    if generating and ("layout" in this.options or recomputed):
        raise ValueError("a cache works neither with a layout nor with gradient checkpointing in training")
    if replayable.get():
        _continue_replayably(this, keywords, config, cache.layers[0])
        return None
    if (past := cached_tokens(cache)) or (cache is not None and _is_all_padding(this, keywords)):
        _continue_cache(this, keywords, config, past)
        return None
    row = _arrange(this, keywords, config, generating)
    this.attention = _new_call(this, keywords, config, generating)
    return row


def _read_mask(this: ForwardPass, keywords: dict[str, Any]) -> tuple[list[MaskRequest], Any]:
    """The masks that a multimodal model has asked for ahead of its backbone, and the padding."""
    mask = keywords.get("attention_mask")
    given = mask.values() if isinstance(mask, dict) else [mask]
    requests = [request for request in given if isinstance(request, MaskRequest)]
    return requests, None if this.made_mask else requests[0].padding if requests else mask


def _is_all_padding(this: ForwardPass, keywords: dict[str, Any]) -> bool:
    """A prompt's first chunk may be."""
    padding = _read_mask(this, keywords)[1]
    return isinstance(padding, Tensor) and not padding.any()


def _continue_cache(this: ForwardPass, keywords: dict[str, Any], config: MSAConfig, past: int) -> None:
    if "selection" in this.options or "observer" in this.options:
        raise ValueError("selection and observer do not work on cached tokens: pass use_cache=False")
    inputs, (_, padding) = batch_inputs(keywords), _read_mask(this, keywords)
    shape = len(inputs), past + inputs.shape[1]
    real = (
        inputs.new_ones(shape).bool() if padding is None else padding_mask(padding, shape).to(inputs.device)
    )
    tokens = CachedTokens.of(real, inputs.shape[1], config.block_size)
    if this.conversion.anatomy.windows and tokens.slots is not None and real.any():
        _check_windows(this, Packing.of(real, real, None, None))
    if (positions := text_positions(keywords)) is not None and _restarts(positions, tokens.positions):
        raise ValueError(_ONE_DOCUMENT)
    this.attention = Decode(config, tokens, shape[1], this.options.get("dense", False))
    this.longest = shape[1]


def _restarts(positions: Tensor, places: Tensor) -> bool:
    """Whether a row's later token begins a document. `places` count real tokens, and are -1 at padding."""
    highest = positions.to(places.device).where(places >= 0, 0).cummax(1).values
    return bool(((highest == F.pad(highest, (1, -1))) & (places > 0)).any())


def _continue_replayably(this: ForwardPass, keywords: dict[str, Any], config: MSAConfig, layer: Any) -> None:
    """One new token on a static cache, of which `layer` is the first. A mask covers its whole length."""
    rows, real = len(batch_inputs(keywords)), keywords["attention_mask"]
    tokens = CachedTokens.at(layer.cumulative_length.expand(rows, 1), real, config.block_size)
    this.longest = layer.max_cache_len
    this.attention = Decode(config, tokens, this.longest, this.options.get("dense", False))


def _arrange(
    this: ForwardPass, keywords: dict[str, Any], config: MSAConfig, generating: bool
) -> OneRow | None:
    backbone, anatomy = this.conversion.backbone, this.conversion.anatomy
    inputs, (requests, padding) = batch_inputs(keywords), _read_mask(this, keywords)
    layout: Layout | None = this.options.get("layout")
    if this.step is not None and layout is not None:
        raise ValueError("after prepare_trainer the model shards its inputs itself: leave layout out")
    cp = None if this.step is None else this.step.cp

    packing = Packing.of(inputs, padding, text_positions(keywords), layout)
    bounds = packing.cu_seqlens if layout is None else layout.documents.bounds
    assert bounds is not None
    this.tokens, this.longest = int(bounds[-1]), int(bounds.diff().max())
    if layout is not None and layout.local_tokens == layout.total_tokens and not layout.distributed:
        packing = replace(packing, cu_seqlens=bounds, one_document_a_row=this.longest == this.tokens)
    this.caller_packing = this.packing = packing
    this.bounds, this.dense = bounds, this.options.get("dense", False)
    if (
        this.step is not None
        and this.step.warms_up
        and not generating
        and this.options.keys().isdisjoint(_CHOICES)
    ):
        this.bounds, this.dense = cut_documents(bounds, warmup_length(config)), True
    _check_documents(this, keywords, packing, sharded=cp is not None or packing.cu_seqlens is None)

    can_cache = packing.one_document_a_row and cp is None
    if generating and not can_cache:
        raise ValueError(_ONE_DOCUMENT)
    by_default = keywords.get("use_cache") is None and not backbone.training and layout is None
    keywords["use_cache"] = generating or (
        by_default and can_cache and getattr(backbone.config, "use_cache", False)
    )

    movable = _number_positions(anatomy, keywords, packing, layout)
    if cp is not None and not movable:
        raise ValueError("under context parallelism this model needs position_ids, or padding at the right")
    # The user's hooks must see the batch's own shape.
    drops_padding = packing.real is not None and movable and not anatomy.unshardable and not this.user_code
    drops_padding = drops_padding and not anatomy.recurrences  # whose state decays over the padding
    row = None
    if cp is not None or (drops_padding and not keywords["use_cache"] and not _unmovable(keywords, packing)):
        for request in requests:
            request.check_causal(packing, {None, *anatomy.windows})
        this.own_layout = None if cp is None else cp.layout(this.bounds, config.block_size)
        row = OneRow(packing, this.own_layout)
        row.rewrite(keywords)
        this.packing = row.packing
    if (row is not None or (padding is None and not requests)) and not anatomy.unpackable:
        # Without a mask, transformers would wait for the device to look for documents itself.
        keywords["attention_mask"] = inputs.new_ones(this.packing.shape, dtype=torch.bool)
    return row


def _number_positions(
    anatomy: Anatomy, keywords: dict[str, Any], packing: Packing, layout: Layout | None
) -> bool:
    """Returns whether the tokens keep their positions when they are moved into one row.

    Only the family knows absolute positions: some count the padding before a token, and some do not.
    """
    if layout is not None and anatomy.unpackable:
        given = keywords.get("position_ids")
        if given is not None and (given != layout.placement(given.device).position).any():
            raise ValueError(
                f"under a layout this model counts positions itself, since {anatomy.unpackable}: leave "
                "position_ids out of the batch"
            )
        keywords["position_ids"] = None  # those of a lone document, which the family counts its way
    elif layout is not None and keywords.get("position_ids") is None:
        keywords["position_ids"] = packing.positions
    if packing.real is None or keywords.get("position_ids") is not None or not anatomy.absolute_positions:
        return True
    return torch.equal(packing.real % packing.shape[1], packing.positions[0])


def _check_windows(this: ForwardPass, packing: Packing) -> None:
    name, windows = this.conversion.backbone.config.model_type, this.conversion.anatomy.windows
    if windows and packing.has_gaps(wider_than=min(windows)):
        raise ValueError(
            f"a document has padding between its tokens, which {name}'s window would count and "
            "MSA skips: pad at the left or the right only, and for generation at the left"
        )


def _check_documents(this: ForwardPass, keywords: dict[str, Any], packing: Packing, sharded: bool) -> None:
    name, anatomy = this.conversion.backbone.config.model_type, this.conversion.anatomy
    if sharded and anatomy.unshardable:
        raise ValueError(
            f"{name} cannot run under context parallelism, since {anatomy.unshardable}: use a degree of 1"
        )
    if not packing.one_document_a_row and anatomy.unpackable:
        raise ValueError(
            f"{name} cannot keep packed documents apart, since {anatomy.unpackable}: "
            "put one document in each row"
        )
    _check_windows(this, packing)
    if anatomy.recurrences and (sharded or not packing.one_document_a_row) and packing.has_gaps(wider_than=0):
        raise ValueError(
            f"a document has padding between its tokens, which {name}'s recurrent layers count only in rows "
            "of one document, on one rank: pad at the left or the right only"
        )
    stated, found = keywords.get("cu_seq_lens_q"), packing.cu_seqlens
    if stated is not None and found is not None and stated.unique().tolist() != found.tolist():
        raise ValueError("cu_seq_lens_q and position_ids mark different documents")


def _new_call(this: ForwardPass, keywords: dict[str, Any], config: MSAConfig, generating: bool) -> MSACall:
    options, step, layout = this.options, this.step, this.options.get("layout", this.own_layout)
    wanted = (step is None or step.wants_index_loss()) and (torch.is_grad_enabled() or not generating)
    call = MSACall(
        config,
        cu_seqlens=this.bounds if layout is None else None,
        layout=layout,
        dense=this.dense,
        selection=options.get("selection"),
        observer=options.get("observer"),
        index_loss=options.get("index_loss", True) and wanted,
        defer_kl="kl_scale" in options or (step is not None and step.defers_kl),
    )
    if layout is not None and layout.distributed:
        call.agree_once(_describe(this, batch_inputs(keywords)))
    return call


def _describe(this: ForwardPass, inputs: torch.Tensor) -> dict[str, object]:
    """What else decides the shapes and the order of the layers' transfers."""
    conversion, backbone = this.conversion, this.conversion.backbone
    # Not their shapes: FSDP's first version shows each rank its own part.
    weights = [(name, x.dtype, x.requires_grad) for name, x in backbone.named_parameters()]
    recomputed = [
        n for n, layer in enumerate(conversion.layers) if getattr(layer, "gradient_checkpointing", False)
    ]
    keeps = conversion.recomputation is not None and conversion.recomputation.keeps_or_skips
    return {
        "inputs": (tuple(inputs.shape), inputs.dtype, inputs.device.type, inputs.requires_grad),
        "weights": f"{sum(x[-1] for x in weights)} of {len(weights)} train, digest {digest(weights)}",
        "attention layers": digest(conversion.anatomy.layers),
        "autocast": autocast_dtype(inputs) or False,
        "recomputed layers": backbone.training and recomputed,
        "recomputation": conversion.recomputation,
        "hooked or patched": keeps and digest([x in this.user_code for x in conversion.layers.modules()]),
    }
