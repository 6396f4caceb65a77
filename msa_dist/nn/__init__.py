"""MSA in models: an attention module for your own, and the conversion of transformers' ones."""

import importlib
from typing import TYPE_CHECKING, Any

from msa_dist.nn.attention import MSAttention
from msa_dist.nn.call import LayerTrace, MSACall
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import is_indexer_parameter
from msa_dist.nn.rope import Rope

if TYPE_CHECKING:
    from msa_dist.memory.recompute import recompute_layers
    from msa_dist.memory.tiles import tile_mlp
    from msa_dist.models.conversion import convert, reconfigure
    from msa_dist.models.convert.fp8 import use_fp8
    from msa_dist.models.convert.fuse import fuse_layers
    from msa_dist.models.load.pretrained import from_pretrained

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
    "tile_mlp",
    "use_fp8",
]

# These are built on the layers here, so they load on first use.
_HOMES = {
    "convert": "models.conversion",
    "reconfigure": "models.conversion",
    "from_pretrained": "models.load.pretrained",
    "fuse_layers": "models.convert.fuse",
    "recompute_layers": "memory.recompute",
    "tile_mlp": "memory.tiles",
    "use_fp8": "models.convert.fp8",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"msa_dist.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'msa_dist.nn' has no attribute {name!r}")
