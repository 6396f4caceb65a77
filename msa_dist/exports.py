"""The public names that live above the package that shows them. They load on first use."""

import importlib
from typing import Any

_HOMES = {
    "MSAttention": "nn.attention",
    "convert": "models.convert.convert",
    "from_pretrained": "models.load.pretrained",
    "fuse_layers": "models.convert.optimize",
    "prepare_trainer": "integrations.trainer.prepare",
    "recompute_layers": "models.convert.optimize",
    "reconfigure": "models.convert.convert",
    "reset_indexers": "models.convert.convert",
    "tile_mlp": "models.convert.optimize",
    "use_fp8": "models.convert.optimize",
}


def load(package: str, public: list[str], name: str) -> Any:
    """A package's `__getattr__`, given its `__name__` and `__all__`."""
    if name not in public:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"msa_dist.{_HOMES[name]}"), name)
