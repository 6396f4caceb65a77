"""Context parallelism: which rank holds which tokens, and how keys reach the queries that chose them."""

from msa_dist.parallel.layout import ContextParallel, Layout
from msa_dist.parallel.mesh import context_parallel_mesh

__all__ = ["ContextParallel", "Layout", "context_parallel_mesh"]
