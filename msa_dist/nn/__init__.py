"""MSA in models: an attention module for your own, and the conversion of transformers' ones."""

from functools import partial

from msa_dist.exports import load
from msa_dist.nn.attention import MSAttention
from msa_dist.nn.call import LayerTrace, MSACall
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import is_indexer_parameter
from msa_dist.nn.rope import Rope

__all__ = [
    "LayerTrace",
    "MSACall",
    "MSAConfig",
    "MSAttention",
    "Rope",
    "convert",
    "from_pretrained",
    "fuse_layers",
    "is_indexer_parameter",
    "recompute_layers",
    "reconfigure",
    "reset_indexers",
    "tile_mlp",
    "use_fp8",
]

__getattr__ = partial(load, __name__, __all__)
