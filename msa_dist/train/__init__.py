"""Training on DeepSpeed. These names add context parallelism to a script of your own."""

from .sharding import Shard, Sharder
from .startup import initialize

__all__ = ["Shard", "Sharder", "initialize"]
