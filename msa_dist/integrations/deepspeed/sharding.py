"""Deals an optimizer step's micro-batches to context-parallel ranks, and scales their losses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.kernels.geometry import DEFAULT_BLOCK_SIZE
from msa_dist.nn.packing import Packing
from msa_dist.parallel import ContextParallel
from msa_dist.parallel.mesh import Mesh, communication_device

Batch = Mapping[str, Any]


@dataclass(frozen=True)
class Shard:
    """This rank's part of one micro-batch.

    Attributes:
        inputs: The model's keyword arguments.
        share: The micro-batch's share of the step's tokens. `output.lm_loss * share`, summed over all
            ranks and micro-batches, is the step's mean loss; likewise `output.kl`.
    """

    inputs: dict[str, Any]
    share: float
    ranks: int
    micro_batches: int

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Scales `output.loss` so that the mean over ranks and micro-batches is the step's loss."""
        return loss * (self.share * self.ranks * self.micro_batches)

    @property
    def kl_scale(self) -> float:
        """For the model's fast path. With fp16, multiply it by the loss scale."""
        return self.share * self.ranks


class Sharder:
    """Makes groups of `cp` consecutive ranks. Each group takes its own data; its ranks take the same.

    All ranks make one after `torch.distributed` has started, with the model's `block_size`. `strategy`
    and `head_degree` are `ContextParallel`'s, and `order` is its layouts'. `stages` counts the pipeline
    stages, each a run of consecutive ranks. Sharders of one `cp` share their process group.

    Attributes:
        data_rank: This rank's group, to give a data sampler as its rank.
        data_size: The number of groups, to give it as the number of replicas.
    """

    def __init__(
        self,
        cp: int,
        *,
        block_size: int = DEFAULT_BLOCK_SIZE,
        strategy: str = "allgather",
        head_degree: int = 1,
        order: str = "balanced",
        stages: int = 1,
    ) -> None:
        mesh = Mesh.current(pipeline_stages=stages, cp=cp)
        self.cp = ContextParallel(mesh.cp_peers(), strategy=strategy, head_degree=head_degree)
        self.data_size, self.data_rank, self.device = mesh.data_size, mesh.data_rank, communication_device()
        self._block_size, self._order = block_size, order

    def shard(self, micro_batches: Sequence[Batch | None]) -> list[Shard]:
        """Takes all micro-batches of one optimizer step, since each loss is weighted by the step's totals.

        A micro-batch has `input_ids` of shape [batch, tokens], and may have unshifted `labels`, and an
        `attention_mask`, `position_ids` or `cu_seqlens`. None stands in where a group has no more data.
        """
        if isinstance(micro_batches, Mapping) or not micro_batches:
            raise ValueError("micro_batches must be a list with the one or more micro-batches of a step")
        inputs, counts = [], []
        for batch in micro_batches:
            whole, cu_seqlens = _as_one_sequence({"input_ids": torch.tensor([0])} if batch is None else batch)
            local = self.cp.layout(cu_seqlens, self._block_size, self._order).shard_batch(whole)
            inputs.append({key: x.to(self.device) if torch.is_tensor(x) else x for key, x in local.items()})
            ids = whole["input_ids"].flatten()
            checksum = int((ids * torch.arange(1, len(ids) + 1, device=ids.device)).sum()) % 2**31
            counts.append([0 if batch is None else len(ids), local["num_items_in_batch"], checksum])
        tokens, labelled = self._step_totals(torch.tensor(counts))
        shards = []
        for local, (own_tokens, _, _) in zip(inputs, counts, strict=True):
            # The index loss is a mean over tokens, and the model's over labels. With this count in place
            # of the micro-batch's own, one factor weights both.
            share = own_tokens / max(tokens, 1)
            local["num_items_in_batch"] = labelled * share
            shards.append(Shard(local, share, self.data_size * self.cp.degree, len(inputs)))
        return shards

    def _step_totals(self, counts: torch.Tensor) -> tuple[int, int]:
        own = torch.cat([counts.sum(0), torch.tensor([len(counts)])]).to(self.device)
        everyone = own.new_empty(dist.get_world_size(), len(own))
        dist.all_gather(list(everyone), own)
        everyone = everyone.cpu().view(-1, self.data_size, self.cp.degree, len(own))
        if len(lengths := everyone[..., -1].unique()) > 1:
            raise ValueError(
                f"ranks came with {lengths.tolist()} micro-batches: fill the shorter lists with None"
            )
        if (everyone != everyone[:1, :, :1]).any():
            raise ValueError(
                "the ranks of a context-parallel group came with different batches: "
                "sample by the Sharder's data_rank and data_size, not by the global rank"
            )
        tokens, labelled = everyone[0, :, 0, :2].sum(0).tolist()
        return tokens, labelled


def _as_one_sequence(batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
    whole = dict(batch)
    if "cu_seqlens" in whole:
        cu_seqlens = whole.pop("cu_seqlens")
        return whole, cu_seqlens
    whole = {key: torch.atleast_2d(value) for key, value in whole.items() if value is not None}
    packing = Packing.of(
        whole["input_ids"], whole.pop("attention_mask", None), whole.pop("position_ids", None), None
    )
    packed = {key: packing.pack(value) for key, value in whole.items()}
    return packed | {"position_ids": packing.positions}, packing.cu_seqlens
