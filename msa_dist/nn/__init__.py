"""MSA in models: an attention module for your own, and the conversion of transformers' ones."""

from msa_dist.nn.attention import MSAttention
from msa_dist.nn.call import LayerTrace, MSACall
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.conversion import convert, reconfigure
from msa_dist.nn.indexer import is_indexer_parameter
from msa_dist.nn.loading import from_pretrained
from msa_dist.nn.memory import recompute_layers, tile_mlp
from msa_dist.nn.rope import Rope

__all__ = [
    "LayerTrace",
    "MSACall",
    "MSAConfig",
    "MSAttention",
    "Rope",
    "convert",
    "from_pretrained",
    "is_indexer_parameter",
    "recompute_layers",
    "reconfigure",
    "tile_mlp",
]
