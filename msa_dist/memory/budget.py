"""Spends a memory budget on the results whose recomputation costs most for each byte."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

GIB = 2**30


class Result(NamedTuple):
    """Something that a layer's recomputation would have to compute again."""

    key: Hashable
    layer: int
    size: int  # bytes a token
    worth: float  # the multiplications behind each of its elements
    windowed: bool = False  # attention that is cheap to run again

    @classmethod
    def of_attention(
        cls, layer: int, heads: int, head_dim: int, element_bytes: int, windowed: bool = False
    ) -> "Result":
        """Its output and statistics. They come first, since they also spare the transfers of keys."""
        return cls(layer, layer, heads * (head_dim * element_bytes + 4), math.inf, windowed)

    @classmethod
    def of_matmul(cls, key: Hashable, layer: int, inputs: int, outputs: int, element_bytes: int) -> "Result":
        return cls(key, layer, outputs * element_bytes, inputs)

    @property
    def is_attention(self) -> bool:
        return self.worth == math.inf


class Placement(NamedTuple):
    on_device: list[Result]
    on_host: list[Result]


def choose(results: Iterable[Result], tokens: float, device_gib: float, host_gib: float) -> Placement:
    """Decides which results the device keeps, and which the host.

    The host takes attention only: a matmul runs again about as fast as it would travel there and back.
    Both take full attention before windowed. Among equals the device takes the later layers, whose results
    the backward frees first.
    """
    kept, device, host = Placement([], []), device_gib * GIB, host_gib * GIB
    ranked = sorted(results, key=lambda result: (result.worth, not result.windowed, result.layer))
    for result in sorted((x for x in ranked if x.is_attention), key=lambda x: x.windowed):
        if result.size * tokens <= host:
            host -= result.size * tokens
            kept.on_host.append(result)
    for result in reversed(ranked):
        if result.size * tokens <= device and not (result.is_attention and result in kept.on_host):
            device -= result.size * tokens
            kept.on_device.append(result)
    return kept
