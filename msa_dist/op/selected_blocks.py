"""The op's own record of a selection, and the plans that follow from it."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels.backend import Backend, Heads
from msa_dist.op import arguments
from msa_dist.parallel.cost import LayerShape
from msa_dist.parallel.layout import Layout
from msa_dist.parallel.route import Route, Tokens


class Schedule(NamedTuple):
    """All that follows from a selection alone: how keys reach the queries, and the kernels' work lists."""

    backend: Backend
    route: Route
    plan: Any

    @classmethod
    def along(cls, route: Route, backend: Backend) -> "Schedule":
        return cls(backend, route, backend.plan(route.work))


class Blocking(NamedTuple):
    """One device's tokens as a compiled graph knows them: not yet read."""

    cu_seqlens: Tensor | None
    block_size: int


class SelectedBlocks:
    """What a `Selection` hides from users, who could not change it without making its schedules wrong."""

    def __init__(self, indices: Tensor, tokens: Tokens | Blocking) -> None:
        self.indices = indices
        self.sharded = isinstance(tokens, Layout)
        if isinstance(tokens, Blocking):
            self.blocking = tokens
        else:
            self.blocking = Blocking(tokens.documents.bounds, tokens.documents.block_size)
            self.tokens = tokens
        self._schedules: dict[tuple[Backend, Heads], Schedule] = {}

    @cached_property
    def tokens(self) -> Tokens:
        return arguments.locate_tokens("selection", self.indices.shape[:-2], *self.blocking, None)

    @property
    def topk(self) -> int:
        return self.indices.shape[-1]

    @property
    def index_heads(self) -> int:
        return self.indices.shape[-2]

    def describe(self) -> str:
        """For the ranks to compare. Planning is collective, so all must reuse their plans or none."""
        return f"{self.index_heads} heads, {len(self._schedules)} plans"

    def schedule(self, backend: Backend, layer: LayerShape) -> Schedule:
        key = backend, layer.heads
        if key not in self._schedules:
            route = self.tokens.route(layer, self.indices.flatten(0, -3), self.indices.device)
            self._schedules[key] = Schedule.along(route, backend)
        return self._schedules[key]


def run_selection(
    backend: Backend,
    index_q: Tensor,
    index_k: Tensor,
    tokens: Tokens,
    topk: int,
    local_blocks: int,
    fp8: bool = False,
) -> SelectedBlocks:
    with torch.no_grad(), torch.autocast(index_q.device.type, enabled=False):
        all_keys, keys = tokens.gather_index_keys(index_k.detach().flatten(0, -3))
        queries = tokens.placement(index_q.device)
        indices = backend.select(
            index_q.detach().flatten(0, -3), queries, all_keys, keys, topk, local_blocks, fp8
        )
    return SelectedBlocks(indices.view(*index_q.shape[:-1], topk), tokens)
