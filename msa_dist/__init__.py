"""Context-parallel training with MiniMax Sparse Attention."""

from functools import partial
from typing import TYPE_CHECKING

from msa_dist.exports import load
from msa_dist.integrations.flash_msa import flash_msa_func, flash_msa_warmup_func
from msa_dist.op.attention import msa_attention
from msa_dist.op.selection import Selection, select_blocks
from msa_dist.parallel import ContextParallel, Layout, context_parallel_mesh

if TYPE_CHECKING:
    from msa_dist.integrations.trainer.prepare import prepare_trainer
    from msa_dist.models.convert.convert import convert
    from msa_dist.models.load.pretrained import from_pretrained
    from msa_dist.nn.attention import MSAttention

__version__ = "0.2.0"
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

# The model tools load on first use, so that the op needs torch alone.
__getattr__ = partial(load, __name__, __all__)
