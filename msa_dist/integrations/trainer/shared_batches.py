"""Gives the ranks of a context-parallel group one batch. To the trainer they stay data-parallel ranks.

That needs no change to its losses: a group's tokens count `cp` times in `num_items_in_batch`, and its
gradient `cp` times in the mean over ranks. Only what is read and what is reported must know the groups.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils._pytree import tree_leaves

from msa_dist.parallel import ContextParallel


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """On this object alone, `around` is called with the method and the method's arguments."""
    setattr(owner, name, partial(around, getattr(owner, name)))


def share_batches(trainer: Any, cp: ContextParallel) -> None:
    accelerator = trainer.accelerator
    groups = _Groups(accelerator, cp)
    intercept(accelerator, "prepare_data_loader", groups.prepare_data_loader)
    intercept(accelerator, "gather_for_metrics", groups.gather_for_metrics)
    trainer.gather_function = partial(
        accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )
    intercept(trainer, "get_total_train_batch_size", lambda total, args: total(args) // cp.degree)
    intercept(trainer, "_track_num_input_tokens", groups.counted_once)
    vars(trainer).pop("_eval_dataloaders", None)  # kept from an earlier evaluation, for persistent workers


class _Groups:
    def __init__(self, accelerator: Any, cp: ContextParallel) -> None:
        self._accelerator, self._cp = accelerator, cp

    def prepare_data_loader(
        self, own: Callable[..., Any], loader: Any, device_placement: bool | None = None, **options: Any
    ) -> Any:
        accelerator = self._accelerator
        if not getattr(loader, "_is_accelerate_prepared", False):
            loader = prepare_data_loader(
                loader,
                accelerator.device,
                num_processes=accelerator.num_processes // self._cp.degree,
                process_index=accelerator.process_index // self._cp.degree,
                split_batches=accelerator.split_batches,
                put_on_device=accelerator.device_placement if device_placement is None else device_placement,
                rng_types=accelerator.rng_types.copy(),
                dispatch_batches=False,
                even_batches=accelerator.even_batches,
                use_seedable_sampler=accelerator.use_seedable_sampler,
                data_seed=accelerator.dataloader_config.data_seed,
                non_blocking=accelerator.non_blocking,
                use_stateful_dataloader=accelerator.use_stateful_dataloader,
            )
            loader._is_accelerate_prepared = True
        return own(loader, device_placement, **options)  # which then only registers it

    def counted_once(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method that gathers, and lets it see only the first rank of each group."""

        def of_first_ranks(gathered: Tensor) -> Tensor:
            return torch.cat(gathered.tensor_split(self._accelerator.num_processes)[:: self._cp.degree])

        intercept(
            self._accelerator, "gather", lambda gather, data: recursively_apply(of_first_ranks, gather(data))
        )
        try:
            return method(*args)
        finally:
            del self._accelerator.gather

    def gather_for_metrics(self, own: Callable[..., Any], data: Any, use_gather_object: bool = False) -> Any:
        if use_gather_object or not all(isinstance(leaf, Tensor) for leaf in tree_leaves(data)):
            return own(data if self._cp.rank == 0 else [], use_gather_object=True)
        return self.counted_once(own, data)


def check_same_batches(batches: Sequence[Any], cp: ContextParallel, device: torch.device) -> None:
    """Raises on all ranks of a group whose token ids, labels or masks differ."""
    digest = torch.tensor(len(batches), device=device)
    for x in tree_leaves([dict(batch) for batch in batches]):
        if isinstance(x, Tensor) and not x.is_floating_point():
            places = torch.arange(1, x.numel() + 1, device=x.device)
            digest = (31 * digest + ((x.flatten() + 1) * places).sum().to(device)) % 2**48
    extremes = torch.stack([digest, -digest])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=cp.group)
    if extremes.sum():
        raise ValueError(
            "the ranks of a context-parallel group came with different batches: make the dataset and the "
            "collator independent of the rank and of its random numbers, and let the trainer's accelerator "
            "prepare any data loader of your own"
        )
