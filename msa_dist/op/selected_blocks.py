"""The op's own record of a selection, and the plans that follow from it."""

import secrets
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels.backend import Backend, Heads, SelectionRule
from msa_dist.op import arguments
from msa_dist.op.tracing import profiled
from msa_dist.parallel.cost import LayerShape
from msa_dist.parallel.layout import Layout
from msa_dist.parallel.route import Route, Tokens

Offload = Callable[[Tensor], Callable[[], Tensor]]  # moves a tensor, and returns what fetches it


class Schedule:
    """All that follows from a selection alone: how keys reach the queries, and the kernels' work lists."""

    def __init__(self, make_route: Callable[[], Route], backend: Backend) -> None:
        self._make_route, self.backend = make_route, backend
        self._route: Route | None = None
        self._plan: Any = None
        self.plan()

    @property
    def route(self) -> Route:
        if self._route is None:
            self._route = self._make_route()
        return self._route

    def plan(self) -> Any:
        if self._plan is None:
            with profiled("plan"):
                self._plan = self.backend.plan(self.route.work)
        return self._plan

    def forget_plan(self) -> None:
        self._plan = None

    def forget_route(self) -> None:
        self._route = self._plan = None


class _Indices:
    """A selection's tensor, which may wait elsewhere until it is next read."""

    def __init__(self, tensor: Tensor) -> None:
        self._here: Tensor | None = tensor
        self._fetch: Callable[[], Tensor] | None = None

    def read(self) -> Tensor:
        if self._here is None:
            assert self._fetch is not None
            self._here = self._fetch()
        return self._here

    def offload(self, move: Offload) -> None:
        self._fetch, self._here = self._fetch or move(self.read()), None


def _route(tokens: Tokens, layer: LayerShape, indices: _Indices) -> Route:
    rows = indices.read().flatten(0, -3)
    return tokens.route(layer, rows, rows.device)


class Blocking(NamedTuple):
    """One device's tokens as a compiled graph knows them: not yet read."""

    cu_seqlens: Tensor | None
    block_size: int


_by_ticket: "weakref.WeakValueDictionary[int, SelectedBlocks]" = weakref.WeakValueDictionary()


class SelectedBlocks:
    """What a `Selection` hides from users, who could not change it without making its schedules wrong.

    Attributes:
        ticket: A number on the host, by which a compiled graph's operators find the plans.
    """

    def __init__(self, indices: Tensor, tokens: Tokens | Blocking, ticket: Tensor | None = None) -> None:
        self._indices = _Indices(indices)
        self._plans_elsewhere = ticket is not None
        if ticket is None:
            # Not a count, which a selection that was pickled in another process could share.
            _by_ticket[number := secrets.randbits(63)] = self
            ticket = torch.tensor(number, device="cpu")
        self.ticket = ticket
        self.sharded = isinstance(tokens, Layout)
        if isinstance(tokens, Blocking):
            self.blocking = tokens
        else:
            self.blocking = Blocking(tokens.documents.bounds, tokens.documents.block_size)
            self.tokens = tokens
        self._schedules: dict[tuple[Backend, Heads], Schedule] = {}

    def ticket_that_holds(self) -> Tensor:
        """For a graph, which keeps no object: this one lives for as long as the returned tensor's memory."""
        ticket = self.ticket.clone()
        weakref.finalize(ticket.untyped_storage(), lambda _: None, self)
        return ticket

    @property
    def indices(self) -> Tensor:
        return self._indices.read()

    @cached_property
    def tokens(self) -> Tokens:
        return arguments.locate_tokens("selection", self.indices.shape[:-2], *self.blocking, None)

    @property
    def topk(self) -> int:
        return self.indices.shape[-1]

    @property
    def index_heads(self) -> int:
        return self.indices.shape[-2]

    def forget_plans(self) -> None:
        """They take twice the indices' memory, and are made again when they are needed."""
        for schedule in self._schedules.values():
            schedule.forget_plan()

    def offload(self, move: Offload) -> None:
        """Frees the indices too, unless ranks share the sequence, for whom a new route is collective."""
        if not self.tokens.distributed:
            self._indices.offload(move)
            for schedule in self._schedules.values():
                schedule.forget_route()

    def describe(self) -> str:
        """For the ranks to compare. Planning is collective, so all must reuse their plans or none."""
        return f"{self.index_heads} heads, {len(self._schedules)} plans"

    def schedule(self, backend: Backend, layer: LayerShape) -> Schedule:
        # In a compiled graph, the record that made the ticket has the plans, if it still lives.
        planner = _by_ticket.get(int(self.ticket), self) if self._plans_elsewhere else self
        key, schedules = (backend, layer.heads), planner._schedules
        if key not in schedules:
            schedules[key] = Schedule(partial(_route, self.tokens, layer, self._indices), backend)
        return schedules[key]


@profiled("select")
def run_selection(
    backend: Backend, index_q: Tensor, index_k: Tensor, tokens: Tokens, rule: SelectionRule
) -> SelectedBlocks:
    with torch.no_grad(), torch.autocast(index_q.device.type, enabled=False):
        all_keys, keys = tokens.gather_index_keys(index_k.detach().flatten(0, -3))
        queries = tokens.placement(index_q.device)
        indices = backend.select(index_q.detach().flatten(0, -3), queries, all_keys, keys, rule)
    return SelectedBlocks(indices.view(*index_q.shape[:-1], rule.topk), tokens)
