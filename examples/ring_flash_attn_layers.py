"""A dense ring-flash-attn layer and a sparse MSA layer on the same zigzag shards.

    torchrun --nproc-per-node 2 examples/ring_flash_attn_layers.py

It needs GPUs, a compiled flash-attn 2 and msa-dist's `ring-flash-attn` extra.
"""

import os
import sys
import types
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from msa_dist import ContextParallel, Layout, msa_attention

WIDTH, HEADS, KV_HEADS, DIM = 256, 4, 2, 64


def import_zigzag_attention() -> Callable[..., Tensor]:
    # ring-flash-attn 0.1.8 imports an adapter for transformers 4, which fails beside 5. Leave it out.
    adapters = types.ModuleType("ring_flash_attn.adapters")
    vars(adapters).update(substitute_hf_flash_attn=None, update_ring_flash_attn_params=None)
    sys.modules.setdefault(adapters.__name__, adapters)
    from ring_flash_attn import zigzag_ring_flash_attn_varlen_func

    return zigzag_ring_flash_attn_varlen_func


class Projections(nn.Linear):
    def __init__(self, *heads: int) -> None:
        super().__init__(WIDTH, sum(heads) * DIM)
        self.heads = heads

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        return self(x).unflatten(1, (-1, DIM)).split(self.heads, dim=1)


class DenseThenSparse(nn.Module):
    def __init__(self, topk: int) -> None:
        super().__init__()
        self.topk = topk
        self.dense = Projections(HEADS, KV_HEADS, KV_HEADS)
        self.sparse = Projections(HEADS, KV_HEADS, KV_HEADS)
        self.indexer = Projections(KV_HEADS, 1)
        self.zigzag_attention = import_zigzag_attention()

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
        # Padding lies at each document's end, where causal attention hides it from real tokens.
        bounds = layout.local_cu_seqlens
        out = self.zigzag_attention(
            *self.dense.split(x),
            bounds.to(x.device),
            int(bounds.diff().max()),
            causal=True,
            group=layout.cp.group,
        )
        x = x + out.flatten(1)
        out, kl = msa_attention(
            *self.sparse.split(x), *self.indexer.split(x.detach()), topk=self.topk, layout=layout
        )
        return x + out.flatten(1), kl


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    model = DenseThenSparse(topk=16).to("cuda", torch.bfloat16)
    layout = ContextParallel(strategy="ring").layout([0, 20000, 32768], order="zigzag")
    x = torch.randn(layout.total_tokens, WIDTH, device="cuda", dtype=torch.bfloat16)

    y, kl = model(layout.shard(x), layout)
    loss = y[layout.mask].float().square().sum() / layout.total_tokens + kl
    loss.backward()
    print(f"rank {dist.get_rank()}: its share of the loss is {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
