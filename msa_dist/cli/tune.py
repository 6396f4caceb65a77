"""`msa-dist tune`."""

import argparse
import importlib.util
import time
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import torch

from msa_dist.cluster.startup import launched_ranks
from msa_dist.errors import UserError
from msa_dist.kernels.backend import Heads
from msa_dist.kernels.geometry import BLOCK_SIZES, DEFAULT_BLOCK_SIZE
from msa_dist.op.arguments import DEFAULT_TOPK, MAX_DIM, MAX_INDEX_DIM, MAX_TOPK

if TYPE_CHECKING:
    from msa_dist.tune.bench import Bench

# The default, the least, the most, and the meaning.
_NUMBERS = {
    "heads": (32, 1, 1024, "query heads"),
    "kv-heads": (8, 1, 1024, "KV heads"),
    "index-heads": (None, 1, 1024, "by default, as many as KV heads"),
    "index-key-heads": (1, 1, 1024, "heads of the index keys"),
    "head-dim": (128, 1, MAX_DIM, "head size"),
    "index-dim": (None, 1, MAX_INDEX_DIM, f"by default, the head size up to {MAX_INDEX_DIM}"),
    "topk": (DEFAULT_TOPK, 1, MAX_TOPK, "blocks that a query attends to"),
    "tokens": (65536, 8, 1 << 24, "length of the timed sequence"),
    "timeout": (60, 1, 86400, "seconds after which a candidate counts as hung"),
}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="msa-dist tune",
        description="Times the Triton kernels' tiles on the first visible GPU, checks them against the "
        "reference, and stores the best for later runs, in $MSA_DIST_TILES or ~/.cache/msa-dist/tiles.",
    )
    for name, (default, _, _, meaning) in _NUMBERS.items():
        meaning += " (%(default)s)" if default else ""
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=meaning)
    parser.add_argument(
        "--block-size", type=int, choices=BLOCK_SIZES, default=DEFAULT_BLOCK_SIZE, help="default: %(default)s"
    )
    parser.add_argument(
        "--from-generic", action="store_true", help="start from neither stored tiles nor the H100's own"
    )
    options = parser.parse_args(argv)
    for name, (_, least, most, _) in _NUMBERS.items():
        if (value := getattr(options, name.replace("-", "_"))) is not None and not least <= value <= most:
            parser.error(f"--{name} is {value}; it must be from {least} to {most}")
    options.index_heads = options.index_heads or options.kv_heads
    options.index_dim = options.index_dim or min(options.head_dim, MAX_INDEX_DIM)
    index_heads = options.index_heads
    if options.heads % index_heads or index_heads % options.kv_heads or index_heads % options.index_key_heads:
        parser.error(
            f"the {index_heads} index heads must divide --heads ({options.heads}), and be a multiple of "
            f"--kv-heads ({options.kv_heads}) and of --index-key-heads ({options.index_key_heads})"
        )
    return options


def main(argv: list[str], bench: "type[Bench] | None" = None) -> None:
    """Tunes the tiles. `bench` replaces the class that runs and times them on the GPU."""
    options, start = parse(argv), time.monotonic()
    if importlib.util.find_spec("triton") is None:
        raise UserError("the GPU kernels need Triton: install msa-dist's 'triton' extra")
    if launched_ranks()[1] > 1:
        raise UserError("several ranks would disturb each other's times: run it once, without a launcher")

    from msa_dist.kernels.triton import tuning
    from msa_dist.tune.bench import Bench
    from msa_dist.tune.search import Search
    from msa_dist.tune.step import Shape
    from msa_dist.tune.worker import Failure, Worker

    if bench is None and not torch.cuda.is_available():
        raise UserError("torch sees no GPU: run it on the GPU to be tuned, and check CUDA_VISIBLE_DEVICES")
    if bench is None and tuning.INTERPRETED:
        raise UserError("TRITON_INTERPRET is set, so the kernels would not run on the GPU: unset it")
    heads = Heads(options.heads, options.kv_heads, options.index_heads)
    shape = Shape(
        heads, options.index_key_heads, options.head_dim, options.index_dim, options.block_size, options.topk
    )
    with closing(Worker(partial(bench or Bench, shape, options.tokens), options.timeout)) as worker:
        try:
            Search(worker, tuning.store()).run(options.from_generic)
        except Failure as failure:
            raise UserError(
                f"the tiles in use failed: {failure}\nIf memory or time ran out, lower --tokens or raise "
                "--timeout. Otherwise try --from-generic, and run `msa-dist doctor`"
            ) from None
        except KeyboardInterrupt:
            raise UserError(
                "interrupted. The finished kernels' tiles are stored, and a new run starts from them"
            ) from None
    print(f"Took {time.monotonic() - start:.0f} s")
