"""Finds out how an attention module makes its queries and keys, by sending marked values through it.

Every output channel of every projection is replaced by its own random row of signs, one for each token.
Norms and scales keep signs, so the signs of a query's channel name the weight row that it comes from.
Marked RoPE tables then show which channels form a pair, and which of the tables' channels turns it.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from msa_dist.models.anatomy import Place
from msa_dist.models.probe.replica import TOKENS
from msa_dist.models.rotary import split_tables
from msa_dist.op.arguments import MAX_INDEX_DIM

PROJECTIONS = (nn.Linear, Conv1D)
_BITS = 4 * TOKENS  # enough that no two channels of a layer get the same signs

Heads = tuple[Tensor, ...]  # the queries, and the keys unless they are borrowed, `[tokens, heads, dim]`


class Untraceable(ValueError):
    pass


class Source(NamedTuple):
    """Where the queries or the keys come from."""

    projection: str
    rows: Tensor  # [heads, dim]; first the rotated pairs' first channels, then their second, then the rest
    normalised: bool


def _marks(channels: int, generator: torch.Generator) -> Tensor:
    """`[tokens, channels]` of 1 and -1. Every four have mean zero, so that a LayerNorm flips no sign."""
    order = torch.rand(_BITS, -(-channels // 4), 4, generator=generator).argsort(-1)
    return (order % 2 * 2.0 - 1).flatten(1)[:, :channels]


def _names(marked: Tensor) -> Tensor:
    """Each channel's signs over the tokens, as one integer."""
    bits = torch.arange(_BITS).view(-1, *[1] * (marked.dim() - 1))
    return ((marked > 0).long() << bits).sum(0)


def _find(wanted: Tensor, among: Tensor) -> Tensor:
    """The channel of `among` that has the signs of each channel of `wanted`, or -1."""
    names, order = _names(among).sort()
    wanted = _names(wanted)
    place = torch.searchsorted(names, wanted.contiguous()).clamp(max=len(names) - 1)
    return order[place].where(names[place] == wanted, -1)


def _is_tables(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_complex()
    return isinstance(x, tuple | list) and len(x) == 2 and all(isinstance(t, Tensor) for t in x)


def _lengthened(x: Tensor) -> Tensor:
    if TOKENS not in x.shape:
        return x
    return torch.cat([x] * (_BITS // TOKENS), dim=x.shape.index(TOKENS))


class Projections:
    """Of one attention module of a replica.

    Args:
        arguments: Those of a call on `TOKENS` tokens, by position or keyword.
        run: Calls the module with some weights and arguments, and returns its queries and keys.
    """

    def __init__(
        self,
        attention: nn.Module,
        arguments: Mapping[Place, Any],
        run: Callable[[Mapping[str, Tensor], Mapping[Place, Any]], Heads],
        generator: torch.Generator,
    ) -> None:
        arguments = tree_map_only(Tensor, _lengthened, dict(arguments))
        self._attention, self._arguments, self._run, self._generator = attention, arguments, run, generator
        states = (x for x in arguments.items() if isinstance(x[1], Tensor) and x[1].is_floating_point())
        self.hidden, self._state = next(x for x in states if x[1].shape[:2] == (1, _BITS))
        self.tables = next((place for place, x in arguments.items() if _is_tables(x)), None)
        self._marked: dict[str, Tensor] = {}
        self._still = self._send()
        self.order, self.table_channels = self._trace_rope()
        doubled = self._send(size=2.0)
        self.sources = [self._trace_source(*pair) for pair in zip(self._still, doubled, strict=True)]

    def _send(
        self,
        cos: Tensor | float = 1.0,
        sin: float = 0.0,
        size: float = 1.0,
        weights: Mapping[str, Tensor] | None = None,
        steady: bool = False,
    ) -> Heads:
        """Runs the module with marked projections. With `steady`, all tokens get the first one's marks."""

        def mark(name: str, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
            if not torch.equal(inputs[0].flatten(), self._state.flatten()):
                return None
            if name not in self._marked:
                self._marked[name] = _marks(output.shape[-1], self._generator)
            marks = self._marked[name][:1].expand(_BITS, -1) if steady else self._marked[name]
            return (size * marks).to(output).view_as(output)

        arguments = dict(self._arguments)
        if self.tables is not None:
            like = split_tables(arguments[self.tables])[0]
            pair = torch.zeros_like(like) + torch.as_tensor(cos).to(like), torch.full_like(like, sin)
            arguments[self.tables] = torch.complex(*pair) if torch.is_tensor(arguments[self.tables]) else pair
        with contextlib.ExitStack() as hooks:
            for name, module in self._attention.named_modules():
                if isinstance(module, PROJECTIONS):
                    hooks.enter_context(module.register_forward_hook(lambda _, *x, name=name: mark(name, *x)))
            return self._run(weights or {}, arguments)

    def _trace_rope(self) -> tuple[Tensor, tuple[int, ...]]:
        """The head's channels in the order of `Source.rows`, and each rotated one's channel in the tables."""
        still = self._still[-1][:, 0]
        channels = torch.arange(still.shape[1])
        steady = self._send(steady=True)[-1].sign()
        if (steady != steady[:1]).any():
            raise Untraceable("its keys depend on their position or neighbours, other than by RoPE tables")
        if self.tables is None:
            return channels, ()
        # A quarter turn takes each pair's first channel to its second.
        origin = _find(self._send(cos=0.0, sin=1.0)[-1][:, 0], still)
        second = channels[(origin >= 0) & (origin != channels)]
        if 2 * len(second) + (origin == channels).sum() != len(channels):
            raise Untraceable("its position embedding is not a rotation of pairs of channels")
        if not len(second):
            self.tables = None
            return channels, ()
        sines = split_tables(self._arguments[self.tables])[1].flatten(0, -2).cpu()
        table = _marks(sines.shape[-1], self._generator)
        turned_by = _find(self._send(cos=table)[-1][:, 0] * still, table)
        second = second[turned_by[origin[second]].argsort()]
        if len(channels) > MAX_INDEX_DIM:
            # The index head keeps only the slowest pairs, which must not be those with a frequency of zero.
            second = second[sines.any(0)[turned_by[second]]]
        rotated = torch.cat([origin[second], second])
        if (turned_by[rotated] < 0).any():
            raise Untraceable("its RoPE tables are not used channel by channel")
        unrotated = channels[~torch.isin(channels, rotated)]
        return torch.cat([rotated, unrotated]), tuple(turned_by[rotated].tolist())

    def _trace_source(self, still: Tensor, doubled: Tensor) -> Source:
        for name, marks in self._marked.items():
            rows = _find(still[..., self.order], marks)
            if (rows >= 0).all():
                return Source(name, rows, normalised=bool(doubled.norm() < 1.5 * still.norm()))
        raise Untraceable("its queries and keys are not both projections of its input")

    def gains(self, weights: Mapping[str, Tensor]) -> list[Tensor]:
        """With these norm weights: what a row of size 1 becomes, `[heads, dim]`, in the queries and keys."""
        sides = zip(
            self._send(weights=weights), self._send(weights=weights, size=-1.0), self.sources, strict=True
        )
        # The difference takes a norm's bias out.
        return [
            ((plus - minus)[..., self.order] / 2 * self._marked[source.projection][:, source.rows])[0]
            for plus, minus, source in sides
        ]
