"""Training on DeepSpeed. These names add context parallelism to a script of your own."""

from msa_dist.integrations.deepspeed.sharding import Shard, Sharder
from msa_dist.integrations.deepspeed.startup import initialize

__all__ = ["Shard", "Sharder", "initialize"]
