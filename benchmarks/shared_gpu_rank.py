"""`msa-dist` for ranks that share one GPU, to try NCCL on a machine that has no second one.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.shared_gpu_rank \
        train --config launch/recipes/llama-64k.yaml

The ranks pose as separate hosts and talk through sockets, so the speed says nothing about real links.
"""

import os

from msa_dist.cli import main
from tests.ranks import shared_gpu_environment

if __name__ == "__main__":
    os.environ.update(shared_gpu_environment(int(os.environ["RANK"])), LOCAL_WORLD_SIZE="1")
    main()
