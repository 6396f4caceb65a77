"""Context parallelism: which rank holds which tokens, and how keys reach the queries that chose them."""

from msa_dist.parallel.context import ContextParallel, context_parallel_mesh
from msa_dist.parallel.layout import Layout

__all__ = ["ContextParallel", "Layout", "context_parallel_mesh"]
