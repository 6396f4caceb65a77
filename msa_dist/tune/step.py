"""One attention layer's step in each mode that the kernels have, and what the reference makes of it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import (
    Heads,
    IndexGrads,
    IndexLoss,
    KeyGrads,
    Keys,
    SelectionRule,
    Upstream,
    Work,
)
from msa_dist.kernels.geometry import Documents
from msa_dist.kernels.triton import tuning
from msa_dist.reference import reference_attention, reference_select

_INPUTS = ("q", "k", "v", "index_q", "index_k")


class Shape(NamedTuple):
    heads: Heads
    index_key_heads: int
    dim: int
    index_dim: int
    block_size: int
    topk: int


class Mode(NamedTuple):
    """Each makes Triton compile other variants of the kernels, from the same tiles."""

    dense: bool = False
    ordered_ring: bool = False  # deterministic, with keys that come in parts and scratch that fills often
    attention_grads: bool = True
    kl: bool = True
    index_grads: bool = True
    other_dtypes: bool = False  # float16, and selection in FP8
    other_heads: bool = False  # all models with these sizes will share the tiles
    candidates: bool = False  # the cheaper selection, and nothing after it
    backend: str = "triton"


class Step:
    def __init__(self, shape: Shape, bounds: tuple[int, ...], device: torch.device) -> None:
        self._shape, self._bounds, self.device = shape, bounds, device
        self._rows = Documents(bounds, shape.block_size).in_order(device)
        generator, tokens = torch.Generator(device).manual_seed(0), bounds[-1]
        dtype = torch.float32 if tuning.INTERPRETED else torch.bfloat16

        def draw(most: int, *size: int) -> Tensor:
            drawn = torch.empty(tokens, *size, dtype=dtype, device=device)
            return drawn.random_(-most, most + 1, generator=generator)

        # All are exact in 16 bits, and the indexer's in FP8: no rounding can change the selection.
        query, kv, index_heads = shape.heads
        q, k, v, self._dout = (draw(127, count, shape.dim) / 64 for count in (query, kv, kv, query))
        index_q = draw(3, index_heads, shape.index_dim)
        index_k = draw(7, shape.index_key_heads, shape.index_dim)
        # Every second run of 32 queries mostly agrees on its blocks, as a trained indexer's do.
        run = torch.arange(tokens, device=device) // 32
        index_q += 4 * index_q[run] * (run % 2)[:, None, None]
        self._inputs = q, k, v, index_q / 4, index_k / 4

    def stages(self, mode: Mode, results: dict[str, Tensor], indices: Tensor | None = None) -> Iterator[str]:
        """Yields each stage's name before it runs. Attention takes `indices`, or else the kernels' own."""
        shape, rows, kernels = self._shape, self._rows, load_backend(mode.backend, self.device)
        tensors = [x.half() if mode.other_dtypes else x for x in (*self._inputs, self._dout)]
        q, k, v, index_q, index_k, dout = tensors
        kernels.check("q", q)
        kernels.check("index_q", index_q)
        if not mode.dense:
            yield "select"
            asking, rule = self._selecting(index_q, mode.candidates)
            rule = rule._replace(fp8=mode.other_dtypes and tuning.architecture() >= 89)
            results["selection"] = kernels.select(asking, rows, index_k, rows, rule)
            if mode.candidates:
                return
            indices = results["selection"] if indices is None else indices

        yield "plan"
        parts = 3 if mode.ordered_ring else 1
        block_part = torch.arange(rows.documents.blocks) % parts
        plan = kernels.plan(Work(rows, shape.heads, None if mode.dense else indices, block_part, parts))

        yield "forward"
        dk, dv, d_index_q, d_index_k = (torch.zeros_like(x, dtype=torch.float32) for x in tensors[1:5])
        start, scale = rows.start_per_head(shape.heads.kv), shape.dim**-0.5
        stream = [
            Keys(k, v, start, part, range(shape.heads.kv), KeyGrads(dk, dv, start)) for part in range(parts)
        ]
        with mock.patch.object(tuning, "RING_SCRATCH_BYTES", 1):
            results["out"], lse = kernels.forward(plan, q, stream, scale)

            yield "backward"
            kl = dk.new_zeros((), dtype=torch.float64) if mode.kl else None
            grads = IndexGrads(dk.new_ones(()), d_index_q, d_index_k) if mode.index_grads else None
            index = IndexLoss(index_q, index_k, rows, shape.index_dim**-0.5, kl, grads)
            upstream = Upstream(results["out"], dout) if mode.attention_grads else None
            dq = kernels.backward(plan, q, lse, stream, scale, upstream, index if mode.kl or grads else None)
        if dq is not None:
            results |= {"d_q": dq, "d_k": dk, "d_v": dv}
        if kl is not None:
            results["kl"] = kl
        if grads is not None:
            results |= {"d_index_q": d_index_q, "d_index_k": d_index_k}

    def _selecting(self, index_q: Tensor, candidates: bool) -> tuple[Tensor, SelectionRule]:
        """Candidates are ranked by means of queries, and those of signs are exact even in FP8."""
        rule = SelectionRule(self._shape.topk)
        return (index_q.sign(), rule._replace(candidates=rule.topk + 1)) if candidates else (index_q, rule)

    def reference_selection(self, candidates: bool) -> Tensor:
        index_q, rule = self._selecting(self._inputs[3], candidates)
        return reference_select(
            index_q, self._inputs[4], topk=rule.topk, candidates=rule.candidates,
            block_size=self._shape.block_size, cu_seqlens=self._bounds,
        )  # fmt: skip

    @cached_property
    def selection(self) -> Tensor:
        return self.reference_selection(candidates=False)

    def reference(self, dense: bool) -> dict[str, Tensor]:
        """In float32, and one index head at a time, since it holds every score."""
        leaves: list[Any] = [x.float().clone().requires_grad_() for x in self._inputs]
        count, outs, kl = self._shape.heads.index_heads, [], torch.zeros((), device=self.device)
        for head in range(count):
            *own, dout = (
                x[:, head * x.shape[1] // count :][:, : max(1, x.shape[1] // count)]
                for x in (*leaves, self._dout)
            )
            out, terms = reference_attention(
                *own, block_size=self._shape.block_size, cu_seqlens=self._bounds, dense=dense, mean=False,
                indices=None if dense else self.selection[:, head, None],
            )  # fmt: skip
            ((out * dout).sum() + terms.sum()).backward()
            outs.append(out.detach())
            kl += terms.detach().sum()
        grads = {f"d_{name}": leaf.grad for name, leaf in zip(_INPUTS, leaves, strict=True)}
        return grads | {"out": torch.cat(outs, dim=1), "kl": kl}
