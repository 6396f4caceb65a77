"""Stands around a vision tower: each rank of a prepared trainer's group encodes its share of the frames."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from msa_dist.models.run.forward_pass import current_step
from msa_dist.models.run.interface import by_name
from msa_dist.parallel.peers import from_all_ranks

GRID = "grid_thw"  # the tower's argument with each image's or video's frames, height and width, in patches


def frames_of(grid: Tensor) -> Tensor:
    """The grid with each frame as an image."""
    return F.pad(grid[:, 1:], (1, 0), value=1).repeat_interleave(grid[:, 0], dim=0)


@torch._disable_dynamo(recursive=False)
def around_tower(tower: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Every rank gets the features of all frames, as the model around the tower expects."""
    if (step := current_step.get()) is None or step.cp is None:
        return forward(*args, **kwargs)
    peers, keywords = step.cp.peers, by_name(tower, args, kwargs)
    frames = frames_of(keywords[GRID])
    sizes = frames.prod(1).cpu()
    owner = (sizes.cumsum(0) - sizes // 2) * peers.size // (sizes.sum() + 1)
    shares = [int(sizes[owner == rank].sum()) for rank in range(peers.size)]
    # A rank without a share encodes one frame for nothing, since ZeRO-3, FSDP and DDP expect it to take part.
    own = (owner == peers.rank).nonzero().flatten() if shares[peers.rank] else sizes.argmin()[None]
    first, patches = int(sizes[: own[0]].sum()), int(sizes[own].sum())
    pixels = next(iter(inspect.signature(tower.forward).parameters))
    keywords |= {pixels: keywords[pixels][first : first + patches], GRID: frames[own.to(frames.device)]}

    def joined(x: Tensor) -> Tensor:
        rows = [share * len(x) // patches for share in shares]
        parts = from_all_ranks(_padded(x[: rows[peers.rank]], max(rows)), peers)
        return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])

    return tree_map_only(Tensor, joined, forward(**keywords))


def _padded(x: Tensor, rows: int) -> Tensor:
    return torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])
