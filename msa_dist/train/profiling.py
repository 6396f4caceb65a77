"""Writes a profiler's trace of the steps in `log.profile`."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from msa_dist.cluster.startup import launched_ranks
from msa_dist.recipe.keys import Recipe

log = logging.getLogger(__name__)


@contextlib.contextmanager
def profiled(recipe: Recipe, step: int) -> Iterator[None]:
    """On the first rank of each pipeline stage; the others do the same work."""
    rank, world_size = launched_ranks()
    if step not in recipe.log.profile or rank % (world_size // recipe.parallel.pipeline):
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = Path(recipe.output_dir, "profile", f"step-{step}-rank-{rank}.json.gz")
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
    log.info("Wrote %s", path)
