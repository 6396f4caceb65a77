"""Adds, removes and resets a converted model's indexers.

A new one imitates its layer's attention, so that a pretrained model selects well at once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from msa_dist.models.anatomy import Anatomy, AttentionLayer
from msa_dist.models.conversion import Conversion
from msa_dist.models.m3 import M3, M3Indexer
from msa_dist.models.probe.probe import Probe
from msa_dist.models.probe.projections import PROJECTIONS
from msa_dist.models.probe.replica import isolated
from msa_dist.models.quantized import dense_weight, is_quantized
from msa_dist.models.saved_attention import mark
from msa_dist.models.settings import store_settings
from msa_dist.models.sharded import assign, gathered, is_held_by_an_engine, whole
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Indexer, RMSNorm
from msa_dist.nn.rope import slowest_channels
from msa_dist.nn.user_code import package_of

_ABOVE_EPSILON = 2.0**12  # a size of input at which a norm's epsilon changes no bit


def _norm_weights(module: nn.Module) -> dict[str, Tensor]:
    """Copies of its weights outside projections. There are none on the meta device."""
    inside = {id(p) for part in module.modules() if isinstance(part, PROJECTIONS) for p in part.parameters()}
    weights = {name: p for name, p in module.named_parameters() if id(p) not in inside and not p.is_meta}
    weights = {name: p for name, p in weights.items() if not name.startswith("indexer.")}
    with gathered(weights.values()):
        return {name: whole(p).to("cpu", torch.float32, copy=True) for name, p in weights.items()}


def _measure_gains(probe: Probe, backbone: Any, layer: AttentionLayer) -> tuple[list[Tensor], Tensor | None]:
    """What the layer's norms and scales do to its queries and keys, and the size of its input's channels."""
    own = _norm_weights(backbone.get_submodule(layer.name))
    name = probe.input_norms[layer.number]
    before = {} if name is None else _norm_weights(backbone.get_submodule(name))

    def measure() -> tuple[list[Tensor], Tensor | None]:
        device, input_gain = probe.replica.device, None
        if name is not None and before:
            signs = torch.arange(len(next(iter(before.values()))), device=device)[None, None] % 2 * 2.0 - 1
            weights = {key: weight.to(device) for key, weight in before.items()}
            norm = probe.backbone.get_submodule(name)
            input_gain = torch.func.functional_call(norm, weights, _ABOVE_EPSILON * signs)[0, 0]
        return probe.projections[layer.number].gains(
            {key: x.to(device) for key, x in own.items()}
        ), input_gain

    return isolated(measure)


def _heads(projection: Any, rows: Tensor) -> Tensor:
    """`[heads, head_dim, hidden + 1]`, with the bias in the last column."""
    with gathered(projection.parameters()):
        weight = dense_weight(projection)
        weight = (weight.T if isinstance(projection, Conv1D) else weight)[rows.to(weight.device)].float()
        if projection.bias is None:
            return F.pad(weight, (0, 1))
        return torch.cat([weight, whole(projection.bias).float()[rows.to(weight.device), None]], dim=2)


def _regroup(heads: Tensor, count: int) -> Tensor:
    """Each of `count` heads is the mean of the heads that it stands for."""
    return heads.repeat_interleave(count, dim=0).unflatten(0, (count, -1)).mean(1)


def _expected_rms(heads: Tensor, input_gain: Tensor | None) -> Tensor:
    """Of the heads' outputs, if the normalised hidden state favoured no direction."""
    if input_gain is not None:
        heads = heads * F.pad(input_gain.to(heads.device), (0, 1), value=1)
    return heads.square().sum(2).mean(1).sqrt().mean()


def _fit_width(x: Tensor, rotated: int, width: int, fill: float) -> Tensor:
    """Brings dimension 1 from the head's channels to an index head's; added ones are `fill` times a copy."""
    if width < rotated:
        return slowest_channels(x[:, :rotated], width, dim=1)
    fitted = x[:, torch.arange(width, device=x.device) % x.shape[1]]
    fitted[:, x.shape[1] :] *= fill
    return fitted


def _own_channels(head_dim: int, rotated: int, width: int, sharing: int) -> Tensor:
    """`[sharing, n]`: where each KV head of a shared index key keeps its slowest channels, if there is room.

    Those match content at long range, and a mean over heads would blur them. The first head's stay in place.
    """
    count = min(head_dim // 2, max(width - head_dim, 0) // (sharing - 1)) // 2 * 2 if sharing > 1 else 0
    pairs = torch.arange(rotated).view(2, rotated // 2).T.flip(0)
    slowest = torch.cat([torch.arange(rotated, head_dim), pairs.flatten()])[:count]
    return torch.cat([slowest[None], head_dim + torch.arange((sharing - 1) * count).view(sharing - 1, count)])


def _set_apart(heads: Tensor, own: Tensor, kv_heads: int, factor: int) -> Tensor:
    """Moves each head's slowest channels to those of its KV head, and clears those of the others."""
    own, number = own.to(heads.device), torch.arange(len(heads), device=heads.device)
    apart = heads.index_fill(1, own.flatten(), 0)
    apart[number[:, None], own[number * kv_heads // len(heads) % len(own)]] = factor * heads[:, own[0]]
    return apart


@torch.no_grad()
def _new_indexer(probe: Probe, backbone: Any, layer: AttentionLayer, settings: MSAConfig) -> Indexer:
    """Index queries are the mean of their group's queries, and index keys the layer's own keys, if any."""
    attention, is_m3 = backbone.get_submodule(layer.name), backbone.config.model_type == M3
    eps = getattr(backbone.config, "rms_norm_eps", None) or 1e-6
    index_heads, key_heads, dim = settings.index_shape(layer.heads, layer.kv_heads, layer.head_dim)
    rotated, sources = len(layer.table_channels), probe.projections[layer.number].sources
    gains, input_gain = _measure_gains(probe, backbone, layer)
    # The indexer's scores have the usual scale, whatever the layer's have.
    sharpness = layer.scale / layer.head_dim**-0.5
    sharing = 1 if layer.kv_heads % key_heads else layer.kv_heads // key_heads
    own = _own_channels(layer.head_dim, rotated, dim, sharing)
    # Spare channels start at zero in the queries only: no score changes, yet they can learn.
    sides = zip(sources, gains, (index_heads, key_heads), (0.0, 0.1), (sharpness, 1.0), strict=False)
    projections: list[Any] = [None, None]
    norms: list[Any] = [None, None]
    for side, (source, gain, count, fill, factor) in enumerate(sides):
        original = attention.get_submodule(source.projection)
        heads, shared = _heads(original, source.rows), bool((gain == gain[:1]).all())
        gain, size = gain.to(heads.device), _expected_rms(heads, input_gain) if source.normalised else 1.0
        if not shared:  # the indexer's norm has one weight for all heads
            heads, gain = heads * gain[..., None], torch.ones_like(gain)
        heads = _fit_width(heads, rotated, dim, fill)
        heads = _regroup(_set_apart(heads, own, layer.kv_heads, sharing if side else 1), count)
        gain = factor * _fit_width(gain[:1], rotated, dim, 1.0)[0]
        gain[own] = gain[own[0]]
        if not (shared and source.normalised):
            # The indexer's norm takes the size out of each vector, and its weight puts the usual size back.
            gain = gain * _expected_rms(heads, input_gain) / size

        dtype = (
            backbone.get_input_embeddings().weight.dtype if is_quantized(original) else original.weight.dtype
        )
        like = {"device": original.weight.device, "dtype": dtype}
        projection = nn.Linear(heads.shape[2] - 1, count * dim, original.bias is not None, **like)
        norm = (type(attention.q_norm) if is_m3 else RMSNorm)(dim, eps).to(**like)
        with gathered([*projection.parameters(), *norm.parameters()], write=True):
            projection.weight.copy_(heads.flatten(0, 1)[:, :-1])
            if projection.bias is not None:
                projection.bias.copy_(heads.flatten(0, 1)[:, -1])
            norm.weight.copy_(gain - 1 if is_m3 else gain)  # M3's norms multiply by 1 + weight
        projections[side], norms[side] = projection, norm
    return (M3Indexer if is_m3 else Indexer)(projections[0], projections[1], norms[0], norms[1], dim)


def _lacking(backbone: nn.Module, anatomy: Anatomy, settings: MSAConfig) -> list[AttentionLayer]:
    wanted = (layer for layer in anatomy.layers if settings.pattern[layer.number] == "F")
    return [layer for layer in wanted if getattr(backbone.get_submodule(layer.name), "indexer", None) is None]


def check_new(backbone: nn.Module, anatomy: Anatomy, settings: MSAConfig, had_indexers: bool = False) -> None:
    """Raises if these settings need new indexers, and those would not train or would replace trained ones."""
    if not _lacking(backbone, anatomy, settings):
        return
    if any(package_of(type(module)) == "peft" for module in backbone.modules()):
        raise ValueError("peft's adapters would not save new indexers: set index_share before you add them")
    if is_held_by_an_engine(backbone):
        raise ValueError(
            "FSDP or DeepSpeed already holds the model, and would never reduce the gradients of new "
            "indexers: convert it first, then shard it"
        )
    if had_indexers:
        raise ValueError(
            "the model was saved with indexers, which transformers did not load: load it with "
            "msa_dist.from_pretrained. For new indexers instead, delete the `msa` entry of its config"
        )


def apply_settings(conversion: Conversion, settings: MSAConfig, probe: Probe | None = None) -> None:
    """Adds and removes indexers to match the pattern."""
    backbone, anatomy = conversion.backbone, conversion.anatomy
    anatomy.check_pattern(settings.pattern)
    check_new(backbone, anatomy, settings)
    for layer in _lacking(backbone, anatomy, settings):
        probe, attention = probe or isolated(lambda: Probe(backbone)), conversion.module(layer.name)
        attention.indexer = _new_indexer(probe, backbone, layer, settings).train(attention.training)
        conversion.new_indexers.add(layer.name, attention.indexer)
    for layer in anatomy.layers:
        if settings.pattern[layer.number] != "F":
            conversion.module(layer.name).indexer = None
    backbone.msa = settings
    store_settings(backbone.config, settings)
    mark(conversion.whole_config, backbone.config)


@torch.no_grad()
def reset(conversion: Conversion) -> None:
    backbone, probe = conversion.backbone, isolated(lambda: Probe(conversion.backbone))
    for layer in probe.anatomy.layers:
        attention = conversion.module(layer.name)
        if attention.indexer is None:
            continue
        new: Any = _new_indexer(probe, backbone, layer, conversion.settings)
        if new.q_proj.weight.is_meta:
            raise ValueError(f"{layer.name} is still on the meta device: load the model's weights first")
        # peft keeps the original beside the copy that it trains.
        for indexer in (module for module in attention.modules() if isinstance(module, Indexer)):
            if indexer.q_proj.weight.is_meta:  # `load_state_dict(assign=True)` has left it there
                indexer.to_empty(device=new.q_proj.weight.device)
            with gathered(new.parameters()):
                for name, weight in indexer.named_parameters():
                    assign(weight, new.get_parameter(name))
        conversion.new_indexers.add(layer.name, attention.indexer)
