"""A self-attention layer that runs MSA."""

from torch import Tensor, nn

from msa_dist.nn.call import MSACall
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Indexer, RMSNorm, project_heads, run_indexer


class MSAttention(nn.Module):
    """Causal grouped-query self-attention as layer number `layer` of a model; F layers have an indexer."""

    q_norm: nn.Module | None
    k_norm: nn.Module | None
    indexer: nn.Module | None

    def __init__(
        self,
        config: MSAConfig,
        layer: int,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_dim: int | None = None,
        *,
        bias: bool = False,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        if not 0 <= layer < len(config.pattern):
            raise ValueError(
                f"layer is {layer}; the pattern {config.pattern!r} needs a letter for each layer"
            )
        self.layer_idx = layer
        self.head_dim = head_dim = head_dim or hidden_size // heads
        index_heads, key_heads, index_dim = config.index_shape(heads, kv_heads, head_dim)
        self.q_proj = nn.Linear(hidden_size, heads * head_dim, bias)
        self.k_proj = nn.Linear(hidden_size, kv_heads * head_dim, bias)
        self.v_proj = nn.Linear(hidden_size, kv_heads * head_dim, bias)
        self.o_proj = nn.Linear(heads * head_dim, hidden_size, bias=False)
        self.q_norm = RMSNorm(head_dim, norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(head_dim, norm_eps) if qk_norm else None
        self.indexer = None
        if config.pattern[layer] == "F":
            self.indexer = Indexer(
                nn.Linear(hidden_size, index_heads * index_dim, bias),
                nn.Linear(hidden_size, key_heads * index_dim, bias),
                RMSNorm(index_dim, norm_eps),
                RMSNorm(index_dim, norm_eps),
                index_dim,
            )

    def forward(self, hidden: Tensor, call: MSACall) -> Tensor:
        """`hidden` is `[batch, tokens, hidden_size]`, and so is the result."""
        if hidden.dim() != 3:
            raise ValueError(
                f"hidden has shape {tuple(hidden.shape)}; it must be [batch, tokens, hidden_size]"
            )
        index = run_indexer(self.indexer, self.layer_idx, call.config, hidden, call.rope)
        q = project_heads(hidden, self.q_proj, self.q_norm, self.head_dim, call.rope)
        k = project_heads(hidden, self.k_proj, self.k_norm, self.head_dim, call.rope)
        v = project_heads(hidden, self.v_proj, None, self.head_dim, None)
        return self.o_proj(call.attend(self.layer_idx, q, k, v, index).flatten(2))
