"""MSA in models: an attention module for your own, and the conversion of transformers' ones."""

import importlib
from typing import TYPE_CHECKING, Any

from msa_dist.nn.attention import MSAttention
from msa_dist.nn.call import LayerTrace, MSACall
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import is_indexer_parameter
from msa_dist.nn.rope import Rope

if TYPE_CHECKING:
    from msa_dist.integrations.transformers.compiled_fusion import fuse_layers
    from msa_dist.integrations.transformers.conversion import convert, reconfigure
    from msa_dist.integrations.transformers.linears import use_fp8
    from msa_dist.integrations.transformers.loading import from_pretrained
    from msa_dist.integrations.transformers.recomputation import recompute_layers
    from msa_dist.integrations.transformers.tiles import tile_mlp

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
    "convert": "conversion",
    "reconfigure": "conversion",
    "from_pretrained": "loading",
    "fuse_layers": "compiled_fusion",
    "recompute_layers": "recomputation",
    "tile_mlp": "tiles",
    "use_fp8": "linears",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"msa_dist.integrations.transformers.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'msa_dist.nn' has no attribute {name!r}")
