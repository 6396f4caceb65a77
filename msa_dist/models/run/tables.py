"""Turns a family's RoPE tables into an indexer's."""

from typing import Any

from torch import Tensor

from msa_dist.models.run.forward_pass import ForwardPass
from msa_dist.nn.fused import FusedRope
from msa_dist.nn.rope import Rope


def split_tables(tables: Any) -> tuple[Tensor, Tensor]:
    """Cosines and sines, from a pair or from one complex tensor."""
    return (tables.real, tables.imag) if isinstance(tables, Tensor) else (tables[0], tables[1])


def _in_order(table: Tensor, channels: tuple[int, ...]) -> Tensor:
    if channels == tuple(range(table.shape[-1])):
        return table
    pairs, first = channels[: len(channels) // 2], channels[0]
    step = pairs[1] - first if len(pairs) > 1 else 1
    evenly = pairs == tuple(range(first, first + len(pairs) * step, step or 1))
    # A slice, since a list of indices would have to reach the device first.
    return table[..., slice(first, first + len(pairs) * step, step) if evenly else list(pairs)].tile(2)


def indexer_rope(this: ForwardPass, tables: Any, channels: tuple[int, ...]) -> Rope:
    """The tables in the indexer's channel order, made once for all layers that share them."""
    source = tables if isinstance(tables, Tensor) else tables[0]
    for known_source, known_channels, rope in this.ropes:
        if known_source is source and known_channels == channels:
            return rope
    kind = FusedRope if this.conversion.fused else Rope
    rope = kind(*(_in_order(table.detach(), channels) for table in split_tables(tables)))
    # FSDP casts the tables anew for each layer, and those must not pile up.
    this.ropes = [*this.ropes[-1:], (source, channels, rope)]
    return rope
