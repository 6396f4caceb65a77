"""The op in a model of your own, with context parallelism, under DistributedDataParallel or FSDP2.

torchrun --nproc-per-node 2 examples/ddp_or_fsdp.py --wrap fsdp
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from msa_dist import ContextParallel, msa_attention

VOCABULARY, WIDTH, HEAD = 64, 64, 16


class OneLayerModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, (4 + 1 + 1) * HEAD)
        self.indexer = nn.Linear(WIDTH, (1 + 1) * HEAD)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids, layout):
        hidden = self.embed(input_ids)
        q, k, v = self.qkv(hidden).unflatten(-1, (-1, HEAD)).split([4, 1, 1], dim=-2)
        # Detached, so that the index loss trains the indexer alone.
        index_q, index_k = self.indexer(hidden.detach()).unflatten(-1, (-1, HEAD)).chunk(2, dim=-2)
        out, kl = msa_attention(q, k, v, index_q, index_k, topk=2, layout=layout)
        return self.head(hidden + out.flatten(-2)), kl


def main(wrap):
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)
    model = OneLayerModel().to(device)
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    layout = ContextParallel().layout([0, 70, 200], block_size=16)  # two documents, over all ranks
    batch = layout.shard_batch({"input_ids": torch.arange(200, device=device) % VOCABULARY})
    for _ in range(3):
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            logits, kl = model(batch["input_ids"], layout)
            summed = F.cross_entropy(logits[0], batch["shift_labels"][0], reduction="sum")
        share = summed / batch["num_items_in_batch"] + kl
        # The ranks' shares add up to the loss, but DDP and FSDP take the mean of their gradients.
        (share * dist.get_world_size()).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = share.detach()
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"loss {loss:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--wrap", choices=["ddp", "fsdp"], default="ddp")
    main(parser.parse_args().wrap)
    dist.destroy_process_group()
