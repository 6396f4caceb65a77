"""New indexers that imitate their layer's attention, so that a pretrained model selects well at once."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msa_dist.integrations.transformers.architectures import M3
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Indexer, RMSNorm
from msa_dist.nn.rope import slowest_channels


def _gathered(*modules: nn.Module | None, write: bool = False) -> AbstractContextManager[Any]:
    """Makes whole the parameters that `deepspeed.zero.Init` has partitioned."""
    parameters = [
        p for module in modules if module is not None for p in module.parameters() if hasattr(p, "ds_id")
    ]
    if not parameters:
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(parameters, modifier_rank=0 if write else None)


def _heads(projection: nn.Linear, head_dim: int) -> Tensor:
    """`[heads, head_dim, hidden + 1]`, with the bias in the last column."""
    weight = projection.weight.float()
    bias = weight.new_zeros(len(weight)) if projection.bias is None else projection.bias.float()
    return torch.cat([weight, bias[:, None]], dim=1).unflatten(0, (-1, head_dim))


def _regroup(heads: Tensor, count: int) -> Tensor:
    """Each of `count` heads is the mean of the heads that it stands for."""
    return heads.repeat_interleave(count, dim=0).unflatten(0, (count, -1)).mean(1)


def _expected_rms(heads: Tensor, input_gain: Tensor) -> Tensor:
    """Of each head's output, if the normalised hidden state favoured no direction."""
    return (heads * F.pad(input_gain, (0, 1), value=1)).square().sum(2).mean(1).sqrt()


def _fit_width(x: Tensor, rotated: int, width: int, fill: float) -> Tensor:
    """Brings dimension 1 from the head's channels to an index head's; added ones are `fill` times a copy."""
    if width < rotated:
        return slowest_channels(x[:, :rotated], width, dim=1)
    fitted = x[:, torch.arange(width, device=x.device) % x.shape[1]]
    fitted[:, x.shape[1] :] *= fill
    return fitted


@torch.no_grad()
def new_indexer(layer: Any, model_config: Any, settings: MSAConfig, rotated: int) -> Indexer:
    """Index queries are the mean of their group's queries, and index keys the layer's keys."""
    attention, eps, native = layer.self_attn, model_config.rms_norm_eps, model_config.model_type == M3
    offset = 1.0 if native else 0.0  # M3's norms multiply by 1 + weight
    index_heads, key_heads, dim = settings.index_shape(
        model_config.num_attention_heads, model_config.num_key_value_heads, attention.head_dim
    )
    sides = (
        # Channels beyond the head's start at zero in the queries only: no score changes, yet they can learn.
        (attention.q_proj, attention.q_norm, index_heads, 0.0),
        (attention.k_proj, attention.k_norm, key_heads, 0.1),
    )
    projections, norms = [], []
    for source, source_norm, count, fill in sides:
        with _gathered(source, source_norm, layer.input_layernorm):
            like = {"device": source.weight.device, "dtype": source.weight.dtype}
            input_gain = layer.input_layernorm.weight.float() + offset
            heads = _heads(source, attention.head_dim)
            gain = heads.new_ones(1, attention.head_dim)
            if source_norm is not None:
                gain = source_norm.weight.float()[None] + offset
        heads = _fit_width(_regroup(heads, count), rotated, dim, fill)
        gain = _fit_width(gain, rotated, dim, 1.0)[0]
        if source_norm is None:
            # The indexer's norm takes the size out of each vector, and its weight puts the usual size back.
            gain = gain * _expected_rms(heads, input_gain).mean()

        projection = nn.Linear(source.in_features, count * dim, source.bias is not None, **like)
        norm = (type(source_norm) if native else RMSNorm)(dim, eps).to(**like)
        with _gathered(projection, norm, write=True):
            projection.weight.copy_(heads.flatten(0, 1)[:, :-1])
            if projection.bias is not None:
                projection.bias.copy_(heads.flatten(0, 1)[:, -1])
            norm.weight.copy_(gain - offset)
        projections.append(projection)
        norms.append(norm)
    return Indexer(projections[0], projections[1], norms[0], norms[1], dim, truncate_rope=native)
