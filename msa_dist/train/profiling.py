"""Writes a profiler's trace of the steps in `log.profile`."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import mesh_of

log = logging.getLogger(__name__)


@contextlib.contextmanager
def profiled(recipe: Recipe, step: int) -> Iterator[None]:
    """Profiles the block on the first rank of each pipeline stage; the others do the same work."""
    mesh = mesh_of(recipe)
    if step not in recipe.log.profile or mesh.rank_in_pipeline_stage > 0:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = Path(recipe.output_dir, "profile", f"step-{step}-rank-{mesh.rank}.json.gz")
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
    log.info("Wrote %s", path)
