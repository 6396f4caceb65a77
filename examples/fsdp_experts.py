"""A converted mixture of experts with context parallelism, under transformers' FSDP2 and expert parallelism.

torchrun --nproc-per-node 2 examples/fsdp_experts.py FOLDER

FOLDER holds an export, or what `msa_dist.convert(model).save_pretrained` wrote. It needs transformers 5.27.
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

import msa_dist


def main(folder):
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    ranks = dist.get_world_size()
    # The same ranks share the sequence, the experts and all other weights.
    spread = {"distributed_config": DistributedConfig(fsdp_size=ranks, ep_size=ranks)} if ranks > 1 else {}
    model = msa_dist.from_pretrained(folder, dtype=torch.bfloat16 if on_gpu else torch.float32, **spread)
    model.to(device).train()
    # One tensor at a time, since the experts lie on a device mesh of their own.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, foreach=False)

    layout = msa_dist.ContextParallel().layout([0, 70, 200], model.model.msa.block_size)  # two documents
    batch = layout.shard_batch({"input_ids": torch.arange(200, device=device) % 64})
    for _ in range(3):
        share = model(**batch).loss
        # The ranks' shares add up to the loss, but FSDP takes the mean of their gradients.
        (share * ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = share.detach()
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"loss {loss:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    main(parser.parse_args().folder)
    dist.destroy_process_group()
