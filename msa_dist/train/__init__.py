"""Training on DeepSpeed. These names add context parallelism to a script of your own."""

from msa_dist.train.sharding import Shard, Sharder
from msa_dist.train.startup import initialize

__all__ = ["Shard", "Sharder", "initialize"]
