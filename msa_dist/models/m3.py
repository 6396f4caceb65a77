"""MiniMax-M3 comes with MSA: its config holds the settings, and its layers have indexers already."""

from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.models.sharded import full_shape
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Indexer

M3 = "minimax_m3_vl_text"
M3_WITH_VISION = "minimax_m3_vl"
_NAMES = (
    ("topk", "index_topk_blocks"),
    ("block_size", "index_block_size"),
    ("local_blocks", "index_local_blocks"),
    ("index_heads", "index_n_heads"),
    ("index_dim", "index_head_dim"),
)


class M3Indexer(Indexer):
    """M3's attention calls its indexer itself, with further arguments. That call selects nothing."""

    def _narrowed(self, table: Tensor) -> Tensor:
        return table[..., : self.dim]  # M3 takes the leading channels

    def forward(self, hidden: Tensor, rope: Any, *further: Any, **_: Any) -> Any:
        return (None, None) if further else super().forward(hidden, rope)


def adopted_indexer(attention: Any) -> M3Indexer | None:
    if attention.config.model_type != M3 or (own := attention.indexer) is None:
        return None
    return M3Indexer(own.q_proj, own.k_proj, own.q_norm, own.k_norm, own.head_dim).train(own.training)


def make_dense(replica: nn.Module) -> None:
    for module in replica.modules():
        config: Any = vars(module).get("config")
        if getattr(config, "model_type", None) == M3:
            config.layer_types = ["full_attention"] * len(config.layer_types)
            if hasattr(module, "indexer"):
                module.indexer = None  # type: ignore[assignment]


def routers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ == "MiniMaxM3VLTopKRouter"]


def float32_router(router: Any, hidden_states: Tensor) -> Any:
    """A router's forward in float32, as in M3's servers. In bf16 some tokens would take other experts."""
    dtype = torch.promote_types(router.weight.dtype, torch.float32)
    wide = object.__new__(type(router))
    vars(wide).update(vars(router), weight=router.weight.to(dtype))
    with torch.autocast(hidden_states.device.type, enabled=False):
        return type(router).forward(wide, hidden_states.to(dtype))


def freeze_routers(model: nn.Module) -> None:
    """Makes their weights float32 buffers, which DeepSpeed does not round. Call it before they are read."""
    for router in routers(model):
        weight = router._parameters.pop("weight")
        router._buffers["weight"] = torch.zeros(
            full_shape(weight), dtype=torch.float32, device=router.e_score_correction_bias.device
        )


def own_settings(config: Any) -> dict[str, Any]:
    return {"index_key_heads": 1} | {ours: getattr(config, theirs) for ours, theirs in _NAMES}


def dense_layers(config: Any) -> set[int]:
    """Those that stay dense. A config with no sparse layer gets an indexer in every one."""
    dense = {layer for layer, kind in enumerate(config.layer_types) if kind == "full_attention"}
    return dense if len(dense) < len(config.layer_types) else set()


def store_settings(config: Any, settings: MSAConfig) -> None:
    for ours, theirs in _NAMES:
        setattr(config, theirs, getattr(settings, ours))
    # Plain transformers runs S layers dense. Its config turns the older name into the version's own.
    kinds = ["minimax_m3_sparse" if role == "F" else "full_attention" for role in settings.pattern]
    config.layer_types = type(config)(num_hidden_layers=len(kinds), layer_types=kinds).layer_types
