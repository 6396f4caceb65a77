"""A group of ranks that share one packed sequence, and the layout that deals it to them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.kernels.geometry import DEFAULT_BLOCK_SIZE, Documents, Placement, upload
from msa_dist.parallel import cost, shards
from msa_dist.parallel.agreement import agreement, digest
from msa_dist.parallel.contiguous import ContiguousShards
from msa_dist.parallel.mesh import check_divides, ranks_a_node, require_process_group
from msa_dist.parallel.peers import ALONE, Peers
from msa_dist.parallel.route import Route, Tokens

STRATEGIES = ("allgather", "ring", "heads", "auto")
IGNORED_LABEL = -100
_HOST = torch.device("cpu")
_BATCH_KEYS = ("input_ids", "labels", "position_ids", "attention_mask")


class ContextParallel:
    """A group of ranks that share one sequence. Making one needs no communication and no new group.

    Args:
        group: A process group, or a `DeviceMesh` that has one dimension or one named "cp". By default all
            ranks; without `torch.distributed`, this process alone.
        strategy: "allgather", "ring", "heads", or "auto", which picks for each layer the strategy and head
            degree whose transfers are modelled to be fastest.
        head_degree: Above 1, runs of this many ranks trade tokens for heads, and `allgather` or `ring`
            works across the runs. It must divide the degree and the index heads.
        node_size: How many consecutive ranks of the group share a node. By default found from torchrun's
            `LOCAL_WORLD_SIZE`. It shapes the ring and guides "auto"; any value gives the same result.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | DeviceMesh | Peers | None" = None,
        *,
        strategy: str = "allgather",
        head_degree: int = 1,
        node_size: int | None = None,
    ) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy is {strategy!r}; it must be one of {STRATEGIES}")
        self.peers = _find_peers(group)
        self.degree, self.rank = self.peers.size, self.peers.rank
        self.strategy = strategy

        check_divides("head_degree", head_degree, self.degree, "the degree")
        if head_degree != 1 and (strategy == "auto" or (strategy == "heads" and head_degree != self.degree)):
            raise ValueError(
                f"head_degree is {head_degree}, but strategy {strategy!r} sets it; "
                "leave it out, or use 'allgather' or 'ring' for a hybrid"
            )
        self.head_degree = self.degree if strategy == "heads" else head_degree

        if node_size is None:
            node_size = ranks_a_node(self.peers)
        self.node_size = min(node_size, self.degree) if isinstance(node_size, int) else node_size
        check_divides("node_size", self.node_size, self.degree, "the degree")

    @property
    def group(self) -> Any:
        """torch's process group, for the caller's own collectives. The library's go through `peers`."""
        return self.peers.group

    def __repr__(self) -> str:
        return (
            f"ContextParallel(degree={self.degree}, strategy={self.strategy!r}, "
            f"head_degree={self.head_degree}, node_size={self.node_size})"
        )

    def layout(
        self,
        cu_seqlens: Sequence[int] | Tensor,
        block_size: int | None = DEFAULT_BLOCK_SIZE,
        order: str = "balanced",
    ) -> "Layout":
        """Deals a packed sequence to the ranks. Every rank passes the same; there is no communication.

        `order` is "balanced" (equal work for any mix of documents), "contiguous", or "zigzag"
        (ring-flash-attn's order, which pads every document to a multiple of `2 * degree * block_size`).
        """
        documents = Documents(cu_seqlens, DEFAULT_BLOCK_SIZE if block_size is None else block_size)
        return Layout(self, documents, order)

    def resolve(self, layer: cost.LayerShape, tokens: int) -> cost.Split:
        """The strategy and head degree that a layer runs with."""
        if self.strategy == "auto":
            return cost.fastest_split(layer, tokens, self.degree, cost.Network(self.node_size))
        return cost.Split(self.strategy, self.head_degree)


def _find_peers(group: "dist.ProcessGroup | DeviceMesh | Peers | None") -> Peers:
    if isinstance(group, Peers):
        return group
    if group is None:
        if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") == "1":
            return ALONE
        require_process_group()
        return Peers.of(None)
    if isinstance(group, DeviceMesh):
        if group.ndim > 1 and "cp" not in (group.mesh_dim_names or ()):
            raise ValueError(f"group is a mesh of {group.ndim} dimensions; name one 'cp', or pass one")
        group = group.get_group("cp" if group.ndim > 1 else 0)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a DeviceMesh or a process group that has this rank")
    return Peers.of(group)


class Layout(Tokens):
    """Which tokens this rank holds. Get one from `ContextParallel.layout`.

    A shard holds whole blocks, in the order of the sequence, and every rank's has `local_tokens` rows.
    """

    def __init__(
        self, cp: ContextParallel, documents: Documents, order: str, dealt: shards.Shards | None = None
    ) -> None:
        if not isinstance(order, str) or order not in shards.ORDERS:
            raise ValueError(f"order is {order!r}; it must be one of {tuple(shards.ORDERS)}")
        super().__init__(dealt or shards.ORDERS[order](documents, cp.degree), cp.peers)
        self.cp, self.order, self.head_degree = cp, order, cp.head_degree
        self.block_size, self.total_tokens = documents.block_size, documents.tokens

    @cached_property
    def _description(self) -> str:
        bounds = self.documents.bounds.unique_consecutive().tolist()
        shown = bounds if len(bounds) <= 8 else f"of {len(bounds) - 1} documents with digest {digest(bounds)}"
        return f"{self.total_tokens} tokens, cu_seqlens {shown}, block_size {self.block_size}, {self.order}"

    def __repr__(self) -> str:
        return f"Layout({self._description})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.cp is other.cp and self._description == other._description

    def __hash__(self) -> int:
        return hash(self._description)

    @property
    def positions(self) -> Tensor:
        """int64 `[local_tokens]`, on the CPU: each row's place in its document; 0 for padding."""
        return self.placement(_HOST).position.clone()

    @property
    def mask(self) -> Tensor:
        """bool `[local_tokens]`, on the CPU: the rows that are not padding."""
        return self.placement(_HOST).own_block >= 0

    @property
    def local_cu_seqlens(self) -> Tensor:
        """int32, on the CPU: the `cu_seqlens` of these shards for ring-flash-attn's zigzag functions."""
        if self.order != "zigzag":
            raise ValueError(f"order is {self.order!r}; only 'zigzag' gives all ranks the same cu_seqlens")
        return shards.zigzag_bounds(self.documents, self.cp.degree).unique_consecutive().int()

    def shard(self, x: Tensor, dim: int = 0, pad_value: float = 0) -> Tensor:
        """This rank's rows of a tensor that covers the whole sequence along `dim`. No communication."""
        _check_length(x, dim, self.total_tokens, "the layout's whole sequence")
        local = self.placement(x.device)
        # In the packed sequence a row lies as far from its document's first token as its position says.
        token = upload(self.documents.block_start, x.device)[local.first_block] + local.position
        padding = (local.own_block < 0).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
        return x.index_select(dim, token).masked_fill_(padding, pad_value)

    def unshard(self, x: Tensor, dim: int = 0) -> Tensor:
        """The whole sequence, on every rank. The backward sums the ranks' gradients."""
        with self.agreement("unshard") as facts:
            _check_length(x, dim, self.local_tokens, "a shard of the layout")
            facts["x"] = f"{tuple(x.shape)} {x.dtype} on {x.device.type}"
            facts["dim"] = dim % x.dim()
            facts["requires_grad"] = torch.is_grad_enabled() and x.requires_grad
        whole = _Gather.apply(x.movedim(dim, 0), self.cp.peers, self._shards.gathered(x.device))
        return whole.movedim(0, dim).contiguous()

    def shard_batch(self, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        """A converted model's keyword arguments for this rank, from the whole sequence's batch.

        `batch` has `input_ids`, `[tokens]` or `[1, tokens]`, and may have unshifted `labels` (by default
        `input_ids`) and `position_ids` (by default each token's place in its document).
        """
        whole = self._flatten_batch(batch)
        input_ids = whole["input_ids"]
        bounds = self.documents.bounds.to(input_ids.device)
        shift_labels = whole.get("labels", input_ids).long().roll(-1)
        shift_labels[bounds - 1] = IGNORED_LABEL
        if "position_ids" not in whole:
            positions = self.placement(input_ids.device).position.clone()
        elif torch.isin((whole["position_ids"] == 0).nonzero(), bounds).all():
            positions = self.shard(whole["position_ids"])
        else:
            raise ValueError(
                "position_ids restart inside a document of the layout; add that edge to cu_seqlens"
            )
        return {
            "input_ids": self.shard(input_ids)[None],
            "position_ids": positions[None],
            "shift_labels": self.shard(shift_labels, pad_value=IGNORED_LABEL)[None],
            "num_items_in_batch": int((shift_labels != IGNORED_LABEL).sum()),
            "layout": self,
        }

    def _flatten_batch(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        given = {name: value for name, value in batch.items() if value is not None}
        if "input_ids" not in given or given.keys() - _BATCH_KEYS:
            raise ValueError(f"batch has {sorted(given)}; it needs input_ids, and may have {_BATCH_KEYS[1:]}")
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
            if tuple(tensor.shape) not in ((self.total_tokens,), (1, self.total_tokens)):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}; "
                    f"the layout takes one packed sequence, [1, {self.total_tokens}]"
                )
        if "attention_mask" in given and not given["attention_mask"].all():
            raise ValueError(
                "attention_mask has zeros; drop the padding and pack the documents by cu_seqlens"
            )
        return {name: tensor.flatten().to(given["input_ids"].device) for name, tensor in given.items()}

    def _in_chunks(self, chunk: int) -> "Layout":
        """The same rows, with each `chunk` tokens of a document as a document of their own."""
        documents = Documents(shards.cut_documents(self.documents.bounds, chunk), self.block_size)
        if not self.distributed and self.local_tokens == self.total_tokens:
            return Layout(self.cp, documents, "contiguous")
        if chunk % self.block_size:
            raise ValueError(
                f"attention's chunks of {chunk} tokens would end inside blocks of {self.block_size}: choose "
                "a block_size that divides them, or a context-parallel degree of 1"
            )
        return Layout(self.cp, documents, self.order, replace(self._shards, documents=documents))

    def contiguous(self, device: torch.device) -> ContiguousShards:
        return ContiguousShards(self._shards, self._peers, device)

    def agreement(self, call: str) -> AbstractContextManager[dict[str, object]]:
        return agreement(self.cp.peers, {"call": call, "cp": self.cp, "layout": self._description})

    def route(self, layer: cost.LayerShape, indices: Tensor | None, device: torch.device) -> Route:
        split = self.cp.resolve(layer, self.total_tokens)
        return Route(self._peers, split, self.cp.node_size, self._shards, layer, indices, device)


def _check_length(x: Tensor, dim: int, length: int, holder: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tensor")
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim!r}, but x has shape {tuple(x.shape)}")
    if x.shape[dim] != length:
        raise ValueError(f"x has {x.shape[dim]} tokens along dim {dim}, but {holder} has {length}")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, peers: Peers, gathered: Placement) -> Tensor:
        ctx.peers, ctx.gathered = peers, gathered
        return peers.gathered(local).index_select(0, gathered.order)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        padded = grad.new_zeros(ctx.gathered.rows, *grad.shape[1:], dtype=accumulator_dtype(grad.dtype))
        padded.index_copy_(0, ctx.gathered.order, grad.to(padded.dtype))
        return ctx.peers.scattered_sum(padded).to(grad.dtype), None, None
