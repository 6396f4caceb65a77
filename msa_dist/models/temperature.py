"""Llama 4's layers without RoPE sharpen a query by its place in the row, where its document's is meant."""

from typing import Any

import torch
from torch import Tensor


def has_temperature(module: Any) -> bool:
    return bool(vars(module).get("attn_temperature_tuning")) and not module.use_rope


def move_temperature(module: Any, q: Tensor, first: int, positions: Tensor) -> Tensor:
    """Sharpens `[batch, tokens, heads, dim]` for `positions`, in place of the places from `first` on."""
    places = torch.arange(first, first + q.shape[1], device=q.device)
    had, wanted = (
        ((x.float() + 1) / module.floor_scale).floor().log1p() * module.attn_scale + 1
        for x in (places, positions.to(q.device))
    )
    return (q * (wanted / had)[..., None, None]).to(q.dtype)
