"""Finds code that goes by a token's place in its row, which packing and sharding change."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from msa_dist.models.probe.replica import TOKENS, Replica, agree
from msa_dist.models.probe.replica_attention import Request, attending
from msa_dist.models.temperature import has_temperature, move_temperature

_FAR = 2**20


class _LaterInTheRow(TorchFunctionMode):
    """Every `arange` over the tokens starts at `first`, except between `enter` and `leave`."""

    def __init__(self, first: int) -> None:
        super().__init__()
        self._first, self._exempt = first, False

    def enter(self, _: nn.Module, *arguments: Any) -> Any:
        self._exempt = True
        return arguments

    def leave(self, *_: Any) -> None:
        self._exempt = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        counts_tokens = function is torch.arange and len(result) == TOKENS and not self._exempt
        return result + self._first if counts_tokens else result


def _beside_attention(module: nn.Module, attentions: Collection[nn.Module]) -> Iterator[nn.Module]:
    if not any(part in attentions for part in module.modules()):
        yield module
    elif module not in attentions:
        for child in module.children():
            yield from _beside_attention(child, attentions)


def _queries(request: Request, first: int = 0) -> Tensor:
    """Without the one dependence on their place that a converted layer mends."""
    q = request.q.transpose(1, 2)
    return (
        move_temperature(request.module, q, first, torch.zeros(1)) if has_temperature(request.module) else q
    )


def counts_places(replica: Replica, stack: nn.Module, attentions: Collection[nn.Module]) -> bool:
    """Whether anything changes a million places later, as a factor that grows slowly with the place does."""
    positions = torch.arange(TOKENS, device=replica.device)[None]
    told = {"position_ids": positions, "attention_mask": torch.ones_like(positions, dtype=torch.bool)}

    def run(first: int) -> list[Tensor]:
        mode = _LaterInTheRow(first)
        with contextlib.ExitStack() as hooks, attending(Request.token_by_token) as requests:
            for module in _beside_attention(stack, attentions):  # experts index their tokens with an `arange`
                hooks.enter_context(module.register_forward_pre_hook(mode.enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(mode.leave))
            with mode:
                result = replica.result(**told)
        return [result, *(_queries(x, first) for x in requests), *(x.k for x in requests)]

    try:
        return not all(map(agree, run(_FAR), run(0)))
    except Exception:  # it looks the places up in a table, or cannot be told its positions
        return True


def minds_order(request: Request, call: Callable[[Callable[[Tensor], Tensor]], Request]) -> bool:
    """Whether its queries differ when `call` repeats it with the tokens of each argument reversed."""
    again = call(lambda x: x.flip(x.shape.index(TOKENS)) if TOKENS in x.shape else x)
    same_keys = again.k is request.k or agree(again.k.flip(2), request.k)  # borrowed ones stay as they are
    return not (same_keys and agree(_queries(again).flip(1), _queries(request)))
