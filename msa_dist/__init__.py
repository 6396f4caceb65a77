"""Context-parallel training with MiniMax Sparse Attention."""

import importlib
from typing import TYPE_CHECKING, Any

from msa_dist.integrations.flash_msa import flash_msa_func, flash_msa_warmup_func
from msa_dist.op.attention import msa_attention
from msa_dist.op.selection import Selection, select_blocks
from msa_dist.parallel import ContextParallel, Layout, context_parallel_mesh

if TYPE_CHECKING:
    from msa_dist.integrations.trainer.prepare import prepare_trainer
    from msa_dist.nn import MSAttention, convert, from_pretrained

__all__ = [
    "ContextParallel",
    "Layout",
    "MSAttention",
    "Selection",
    "context_parallel_mesh",
    "convert",
    "flash_msa_func",
    "flash_msa_warmup_func",
    "from_pretrained",
    "msa_attention",
    "prepare_trainer",
    "select_blocks",
]


def __getattr__(name: str) -> Any:
    # The model tools load on first use, so that the op needs torch alone.
    if name in __all__:
        home = "msa_dist.integrations.trainer.prepare" if name == "prepare_trainer" else "msa_dist.nn"
        return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module 'msa_dist' has no attribute {name!r}")
