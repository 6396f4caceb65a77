"""Stands around a backbone's forward: finds the documents, starts the forward pass and ends it."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.memory.checkpoint import setting
from msa_dist.memory.recompute import recomputing
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.conversion import decoder_layers
from msa_dist.models.layers import fused as fusion
from msa_dist.models.run import fsdp
from msa_dist.models.run import keywords as calls
from msa_dist.models.run.attention import IMPLEMENTATION, KEYWORD
from msa_dist.models.run.cache import cached_tokens
from msa_dist.models.run.forward_pass import ForwardPass
from msa_dist.models.run.masks import MaskRequest, current_pass
from msa_dist.models.run.one_row import OneRow, summed_over_ranks, unmovable
from msa_dist.models.run.outputs import extended_output, tie
from msa_dist.nn.call import MSACall
from msa_dist.nn.decode import Decode
from msa_dist.nn.packing import Packing, padding_mask
from msa_dist.op.tracing import untraced
from msa_dist.parallel import Layout
from msa_dist.parallel.agreement import digest

_TORCH_CP = "torch.distributed.tensor.experimental._context_parallel._attention"


@torch._disable_dynamo(recursive=False)
def around_backbone(backbone: Any, forward: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    run = _BackboneRun(backbone, keywords)
    try:
        with setting(current_pass, run.forward_pass), recomputing(backbone):
            output = forward(**run.keywords)
    finally:
        kl = run.forward_pass.call.finish()
    return run.finish(output, kl)


def batch_inputs(keywords: dict[str, Any]) -> Tensor:
    input_ids, inputs_embeds = keywords.get("input_ids"), keywords.get("inputs_embeds")
    inputs, dims = (input_ids, 2) if inputs_embeds is None else (inputs_embeds, 3)
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    if inputs.dim() != dims or not inputs.numel():
        raise ValueError(f"the inputs have shape {tuple(inputs.shape)}; they must start with [batch, tokens]")
    return inputs


def text_positions(position_ids: Tensor | None) -> Tensor | None:
    """mRoPE's three axes stand still or go back within an image, so only a fourth before them counts."""
    if position_ids is None or position_ids.dim() != 3:
        return position_ids
    return position_ids[0] if len(position_ids) == 4 else None


def _refuse_unsupported(backbone: Any, keywords: dict[str, Any]) -> None:
    if F.scaled_dot_product_attention in getattr(sys.modules.get(_TORCH_CP), "_replaced_functions", ()):
        raise RuntimeError(
            "torch's context_parallel, which accelerate's cp_size turns on, would let each rank attend to "
            "its own shard only: use msa_dist.prepare_trainer(trainer, cp=N), or msa_dist.ContextParallel"
        )

    def asked(name: str) -> bool:
        return bool(getattr(backbone.config, name, False) if keywords.get(name) is None else keywords[name])

    if asked("output_attentions"):
        raise ValueError("a converted model does not support output_attentions=True")
    if asked("output_router_logits") and hasattr(backbone, "msa_tiles"):
        raise ValueError(
            "output_router_logits=True does not work with tile_mlp, which calls each router often"
        )
    if keywords.get("is_causal") is False:
        raise ValueError("MSA is causal; is_causal=False is not supported")
    if keywords.get("position_ids") is None:
        for name in ("cu_seq_lens_q", "seq_idx"):
            if keywords.get(name) is not None:
                raise ValueError(
                    f"a converted model finds packed documents by position_ids: pass them with {name}"
                )


class _BackboneRun:
    """Rewrites one call's `keywords` for the family's forward, and its output for the caller."""

    @untraced
    def __init__(self, backbone: Any, keywords: dict[str, Any]) -> None:
        self._backbone, self.keywords = backbone, keywords
        self._anatomy: Anatomy = backbone.msa_anatomy
        outer = calls.outer_call.get()
        self._outer = outer if outer is not None and outer.backbone is backbone else None
        self._options = calls.take(keywords, calls.BACKBONE_KEYWORDS)
        if self._outer is None:
            calls.refuse_unknown(keywords, self._anatomy.keywords)
        else:
            self._options |= self._outer.options
        _refuse_unsupported(backbone, keywords)
        # `set_attn_implementation` may have been called since.
        backbone.config._attn_implementation_internal = IMPLEMENTATION
        fusion.restore_forwards(backbone)
        fsdp.watch(backbone)

        self._return_dict = keywords.pop("return_dict", None)
        self._supervisor = calls.supervisor.get()
        self._one_row: OneRow | None = None
        self._inputs = batch_inputs(keywords)
        self._requests, self._padding = self._read_mask()
        index_share, cache = self._options.pop("index_share", None), calls.cache_of(keywords)
        self._config = backbone.msa if index_share is None else backbone.msa.with_index_share(index_share)
        if index_share is not None:
            self._anatomy.check_pattern(self._config.pattern)
        # As in transformers, layers that will be recomputed cannot write to a cache.
        recomputed = getattr(backbone, "gradient_checkpointing", False)
        recomputed = recomputed and backbone.training and torch.is_grad_enabled()
        self._generating = cache is not None or (bool(keywords.get("use_cache")) and not recomputed)
        if self._generating and ("layout" in self._options or recomputed):
            raise ValueError(
                "a cache works neither with a layout nor with gradient checkpointing in training"
            )
        past = cached_tokens(cache)
        self.forward_pass = self._continue(past) if past else self._start()
        keywords |= {KEYWORD: self.forward_pass, "return_dict": True}

    def _read_mask(self) -> tuple[list[MaskRequest], Any]:
        """A multimodal model asks for its masks itself, and gives its backbone what it got."""
        mask = self.keywords.get("attention_mask")
        given = mask.values() if isinstance(mask, dict) else [mask]
        requests = [request for request in given if isinstance(request, MaskRequest)]
        if self._outer is not None and self._outer.made_mask:
            return requests, None
        return requests, requests[0].padding if requests else mask

    def _counts_positions(self) -> bool:
        """Whether padding may be left out of the positions, which changes nothing under RoPE alone."""
        anatomy, missing = self._anatomy, self.keywords.get("position_ids") is None
        return missing and anatomy.unshardable is None and not anatomy.absolute_positions

    def _continue(self, past: int) -> ForwardPass:
        if "selection" in self._options or "observer" in self._options:
            raise ValueError("selection and observer do not work on cached tokens: pass use_cache=False")
        shape = len(self._inputs), past + self._inputs.shape[1]
        real = self._inputs.new_ones(shape).bool()
        if self._padding is not None:
            real = padding_mask(self._padding, shape).to(real.device)
        if self._counts_positions():
            self.keywords["position_ids"] = (real.cumsum(1) - 1)[:, past:]
        self._tokens = 0
        call = Decode(self._config, real, shape[1] - past, self._options.get("dense", False))
        return self._forward_pass(call, None, shape[1])

    def _start(self) -> ForwardPass:
        keywords, options, layout = self.keywords, self._options, self._options.get("layout")
        packing = Packing.of(
            self._inputs, self._padding, text_positions(keywords.get("position_ids")), layout
        )
        bounds = packing.cu_seqlens if layout is None else layout.documents.bounds
        assert bounds is not None
        self._tokens, longest = int(bounds[-1]), int(bounds.diff().max())
        if self._supervisor is not None and layout is not None:
            raise ValueError("after prepare_trainer the model shards its inputs itself: leave layout out")
        cp = None if self._supervisor is None else self._supervisor.cp
        if layout is not None and layout.local_tokens == layout.total_tokens and not layout.distributed:
            packing = replace(packing, cu_seqlens=bounds, one_document_a_row=longest == self._tokens)
        self._check_documents(packing, sharded=cp is not None or packing.cu_seqlens is None)
        if self._outer is not None:
            self._outer.packing = packing

        if self._generating and (cp is not None or not packing.one_document_a_row):
            raise ValueError(
                "a cache needs exactly one document in each row, on one rank: pass use_cache=False"
            )
        by_default = keywords.get("use_cache") is None and not self._backbone.training
        by_default = by_default and getattr(self._backbone.config, "use_cache", False)
        can_cache = packing.one_document_a_row and layout is None and cp is None
        keywords["use_cache"] = self._generating or (by_default and can_cache)

        self._number_positions(packing, layout)
        drops_padding = packing.real is not None and self._anatomy.unshardable is None
        drops_padding = drops_padding and not keywords["use_cache"] and not unmovable(keywords, packing)
        if self._leaves_positions_to_the_family(packing):
            if cp is not None:
                raise ValueError(
                    "under context parallelism this model needs position_ids, or padding at the right"
                )
            drops_padding = False
        if cp is not None or drops_padding:
            for request in self._requests:
                request.check_causal(packing, {None, *self._anatomy.windows})
            layout = None if cp is None else cp.layout(bounds, self._config.block_size)
            self._one_row = OneRow(packing, layout)
            self._one_row.rewrite(keywords)
            self._padding, self._requests = None, []
            packing = self._one_row.packing
        if self._padding is None and not self._requests and self._anatomy.unpackable is None:
            # Without a mask, transformers would wait for the device to look for documents itself.
            keywords["attention_mask"] = self._inputs.new_ones(packing.shape, dtype=torch.bool)

        wanted = self._supervisor is None or self._supervisor.wants_index_loss()
        wanted = wanted and (torch.is_grad_enabled() or not self._generating)
        options |= {"layout": layout, "index_loss": options.get("index_loss", True) and wanted}
        if self._supervisor is not None:
            options.setdefault("kl_scale", self._supervisor.kl_scale(self._tokens))
        call = MSACall(self._config, cu_seqlens=bounds if layout is None else None, **options)
        if layout is not None and layout.distributed:
            call.agree_once(self._describe())
        return self._forward_pass(call, packing, longest)

    def _describe(self) -> dict[str, object]:
        """What else decides the shapes and the order of the layers' transfers."""
        backbone, inputs = self._backbone, batch_inputs(self.keywords)
        # Not their shapes: FSDP's first version shows each rank its own part.
        weights = [(name, x.dtype, x.requires_grad) for name, x in backbone.named_parameters()]
        recomputed = [getattr(layer, "gradient_checkpointing", False) for layer in decoder_layers(backbone)]
        device = inputs.device.type
        return {
            "inputs": (tuple(inputs.shape), inputs.dtype, device, inputs.requires_grad),
            "weights": f"{sum(x[-1] for x in weights)} of {len(weights)} train, digest {digest(weights)}",
            "attention layers": digest(self._anatomy.layers),
            "autocast": torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            "recomputed layers": backbone.training and [number for number, on in enumerate(recomputed) if on],
            "recomputation": vars(backbone).get("msa_recomputation"),
        }

    def _number_positions(self, packing: Packing, layout: Layout | None) -> None:
        if layout is not None and self._anatomy.unpackable is not None:
            self.keywords["position_ids"] = None  # those of a lone document, which the family counts its way
        elif self.keywords.get("position_ids") is None and (
            layout is not None or (packing.real is not None and self._counts_positions())
        ):
            self.keywords["position_ids"] = packing.unpack(packing.positions)

    def _leaves_positions_to_the_family(self, packing: Packing) -> bool:
        """Some count the padding before a token and some do not, which matters with absolute positions."""
        if packing.real is None or self.keywords.get("position_ids") is not None:
            return False
        return not torch.equal(packing.real % packing.shape[1], packing.positions[0])

    def _forward_pass(self, call: MSACall | Decode, packing: Packing | None, longest: int) -> ForwardPass:
        return ForwardPass(call, packing, longest, tuple(self.keywords))

    def _check_documents(self, packing: Packing, sharded: bool) -> None:
        name, anatomy = self._backbone.config.model_type, self._anatomy
        if sharded and anatomy.unshardable is not None:
            raise ValueError(
                f"{name} cannot run under context parallelism, since {anatomy.unshardable}: use a degree of 1"
            )
        if not sharded and not packing.one_document_a_row:
            reason = anatomy.unpackable or self._kernels_that_cannot_pack()
            if reason is not None:
                raise ValueError(
                    f"{name} cannot keep packed documents apart, since {reason}: put one document in each row"
                )
        if anatomy.windows and packing.has_gaps(wider_than=min(anatomy.windows)):
            raise ValueError(
                f"a document has padding between its tokens, which {name}'s sliding window would count and "
                "MSA skips: pad at the left or the right only"
            )
        stated, found = self.keywords.get("cu_seq_lens_q"), packing.cu_seqlens
        if stated is not None and found is not None and stated.unique().tolist() != found.tolist():
            raise ValueError("cu_seq_lens_q and position_ids mark different documents")

    def _kernels_that_cannot_pack(self) -> str | None:
        for name in self._anatomy.native[:1]:
            used = self._backbone.get_submodule(name).config._attn_implementation
            if used not in ("eager", "sdpa", "flex_attention"):
                return (
                    f"some of its layers run on {used}, and not on sdpa or flex_attention, which take a mask"
                )
        return None

    @untraced
    def finish(self, output: Any, kl: Tensor | None) -> Any:
        layout: Layout | None = getattr(self.forward_pass.call, "layout", None)
        values, outer = dict(output), self._outer
        if self._one_row is not None:
            keeps_shards = outer is not None and outer.keeps_shards and layout is not None
            values = self._one_row.restore(values, keep=("last_hidden_state",) if keeps_shards else ())
            if outer is not None and keeps_shards:
                outer.layout = layout
        elif layout is not None and values.get("router_logits"):
            # The routers' loss is no sum over tokens, so every rank needs them all.
            values["router_logits"] = tuple(layout.unshard(x.flatten(0, -2)) for x in values["router_logits"])

        weight = self._kl_weight(kl)
        if kl is not None and self._one_row is not None and layout is not None and not self._is_fast():
            kl = summed_over_ranks(kl, layout)
        if outer is not None:
            outer.kl, outer.kl_weight = kl, weight
            return type(output)(**values)
        values["kl"] = kl
        if kl is not None and weight is not None:
            tied = {name: values[name] for name in ("last_hidden_state", "hidden_states") if name in values}
            values |= tie(tied, kl, weight)
        if self._anatomy.nested:  # the model around it builds its own output from these keys
            values.pop("kl")
            return calls.as_asked(type(output)(**values), self._backbone.config, self._return_dict)
        return calls.as_asked(extended_output(type(output), values), self._backbone.config, self._return_dict)

    def _kl_weight(self, kl: Tensor | None) -> Callable[[], float | Tensor] | None:
        """What gives the index loss its weight if the caller's loss leaves it out."""
        if kl is None:
            return None
        weight, supervised = self._config.index_loss_weight, self._supervisor is not None
        scale = self._supervisor.note(kl, self._tokens) if self._supervisor is not None else lambda: 1.0
        device = kl.device.type
        half = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
        unscaled = not supervised and (half or self._backbone.dtype == torch.float16)

        def find_weight() -> float | Tensor:
            if unscaled:
                warnings.warn(
                    "the index loss is not in this loss, so float16's loss scale does not reach the "
                    "indexers: add output.kl to it, or call msa_dist.prepare_trainer",
                    stacklevel=1,
                )
            return weight * scale()

        return find_weight if kl.requires_grad else None

    def _is_fast(self) -> bool:
        """Then the backward fills `kl` in."""
        return self._options.get("kl_scale") is not None and torch.is_grad_enabled()
