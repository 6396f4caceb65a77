"""From transformers' padded or packed batches to one row of real tokens, and back."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from msa_dist.kernels.geometry import concatenated_ranges, upload
from msa_dist.parallel.layout import IGNORED_LABEL, Layout


@dataclass(frozen=True)
class Packing:
    shape: tuple[int, int]  # of the caller's batch
    real: Tensor | None  # [tokens]: each real token's place in the flattened batch; None without padding
    positions: Tensor  # [1, tokens]
    cu_seqlens: Tensor | None  # on the host; None under a layout
    one_document_a_row: bool

    @classmethod
    def of(
        cls, inputs: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, layout: Layout | None
    ) -> Self:
        """A document starts with each row, and wherever `position_ids` does not increase."""
        rows, length = shape = inputs.shape[0], inputs.shape[1]
        device = inputs.device
        if position_ids is not None and position_ids.shape not in ((1, length), shape):
            raise ValueError(f"position_ids has shape {tuple(position_ids.shape)}; it must be {shape}")
        if layout is not None:
            if attention_mask is not None:
                raise ValueError("a layout knows its own padding: leave attention_mask out")
            if shape != (1, layout.local_tokens):
                raise ValueError(
                    f"the inputs have shape {shape}, and this rank's shard is {(1, layout.local_tokens)}: "
                    "call the model with **layout.shard_batch(batch)"
                )
            positions = layout.positions[None].to(device) if position_ids is None else position_ids
            return cls(shape, None, positions, None, one_document_a_row=False)
        if attention_mask is None and position_ids is None:
            positions = torch.arange(length, device=device).repeat(1, rows)
            return cls(
                shape, None, positions, torch.arange(rows + 1, device="cpu") * length, one_document_a_row=True
            )

        mask = torch.ones(shape, dtype=torch.bool, device=device)
        if attention_mask is not None:
            mask = padding_mask(attention_mask, shape).to(device)
        real = mask.flatten().nonzero().flatten()
        if not len(real):
            raise ValueError("attention_mask is zero everywhere; the batch needs at least one real token")
        positions = mask.cumsum(1) - 1 if position_ids is None else position_ids.expand(shape)
        positions = positions.flatten()[real]
        new_row, restart = (real // length).diff() > 0, positions.diff() <= 0
        starts = ((new_row | restart).nonzero().flatten() + 1).tolist()
        return cls(
            shape,
            real=None if len(real) == mask.numel() else real,
            positions=positions[None],
            cu_seqlens=torch.tensor([0, *starts, len(real)], device="cpu"),
            one_document_a_row=not (restart & ~new_row).any(),
        )

    def pack(self, x: Tensor) -> Tensor:
        """`[batch, length, ...]` to `[1, tokens, ...]`."""
        x = x.flatten(0, 1)
        return (x if self.real is None else x[self.real.to(x.device)])[None]

    def unpack(self, x: Tensor) -> Tensor:
        """`[1, tokens, ...]` to `[batch, length, ...]`, with zeros at the padding."""
        x = x.squeeze(0)
        if self.real is not None:
            padded = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[1:])
            x = padded.index_copy(0, self.real.to(x.device), x)
        return x.unflatten(0, self.shape)

    def places(self) -> Tensor:
        """`[1, tokens]`: each real token's place in its document, whatever `position_ids` start at."""
        assert self.cu_seqlens is not None
        lengths = upload(self.cu_seqlens.diff(), self.positions.device).long()
        return concatenated_ranges(torch.zeros_like(lengths), lengths, self.positions.numel())[None]

    def first_columns(self) -> Tensor:
        """`[batch, length]`: where in its row each token's document begins."""
        assert self.cu_seqlens is not None
        first = self.cu_seqlens[:-1].repeat_interleave(self.cu_seqlens.diff()).to(self.positions.device)
        return self.unpack((first if self.real is None else self.real[first])[None] % self.shape[1])

    def has_gaps(self, wider_than: int) -> bool:
        """Whether there is padding inside a document that stretches over more columns than that."""
        if self.real is None or self.cu_seqlens is None:
            return False
        bounds = self.cu_seqlens.to(self.real.device)
        columns = self.real[bounds[1:] - 1] - self.real[bounds[:-1]] + 1
        return bool((columns > bounds.diff().clamp(min=wider_than)).any())

    def targets(self, labels: Tensor | None, shift_labels: Tensor | None) -> Tensor | None:
        """`[batch, length]`: the label that each token predicts. None is predicted across documents."""
        name, given = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
        if given is None:
            return None
        if given.shape != self.shape:
            raise ValueError(f"{name} has shape {tuple(given.shape)}; it must be {self.shape}, as the inputs")
        targets = self.pack(given)
        if shift_labels is None:
            assert self.cu_seqlens is not None
            last_tokens = (self.cu_seqlens[1:] - 1).to(targets.device, non_blocking=True)
            targets = targets.roll(-1, dims=1).index_fill_(1, last_tokens, IGNORED_LABEL)
        return self.unpack(targets - IGNORED_LABEL) + IGNORED_LABEL


def padding_mask(attention_mask: Tensor, shape: tuple[int, int]) -> Tensor:
    if not isinstance(attention_mask, Tensor) or attention_mask.shape != shape:
        came = (
            tuple(attention_mask.shape)
            if isinstance(attention_mask, Tensor)
            else type(attention_mask).__name__
        )
        raise ValueError(
            f"attention_mask is {came}; it must be a padding mask of shape {shape}. "
            "Mark packed documents by position_ids"
        )
    if attention_mask.dtype != torch.bool and ((attention_mask != 0) & (attention_mask != 1)).any():
        raise ValueError("attention_mask must hold only 0 and 1. Mark packed documents by position_ids")
    return attention_mask.bool()
