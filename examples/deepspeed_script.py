"""Context parallelism in a DeepSpeed script of your own. The five numbered lines are all that it adds.

torchrun --nproc-per-node 2 examples/deepspeed_script.py --cp 2
"""

import argparse
import os
from itertools import islice

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler

import msa_dist
import msa_dist.train

parser = argparse.ArgumentParser()
parser.add_argument("--cp", type=int, default=2)
cp = parser.parse_args().cp

sequences_a_step = 4
micro_batches = sequences_a_step * cp // int(os.environ["WORLD_SIZE"])
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": micro_batches,
    "bf16": {"enabled": torch.cuda.is_available()},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
}

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
)
model = msa_dist.convert(model, topk=2, block_size=16)  # 1
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = msa_dist.train.initialize(model=model, optimizer=optimizer, config=config)  # 2
sharder = msa_dist.train.Sharder(cp, block_size=16)  # 3

data = [{"input_ids": (torch.arange(96) + start) % 64} for start in range(3 * sequences_a_step)]
sampler = DistributedSampler(data, num_replicas=sharder.data_size, rank=sharder.data_rank)
batches = iter(DataLoader(data, sampler=sampler))

while step := list(islice(batches, micro_batches)):
    loss = 0
    for shard in sharder.shard(step):  # 4
        output = engine(**shard.inputs)
        engine.backward(shard.scale_loss(output.loss))  # 5
        engine.step()
        loss += output.lm_loss.detach() * shard.share
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        print(f"loss {loss:.6f}")
dist.destroy_process_group()
