"""vLLM's own models, with MSA in place of the attention of their F and S layers."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.model_executor.models.utils import is_pp_missing_parameter

from msa_dist.integrations.vllm.paged import PagedMSA
from msa_dist.integrations.vllm.servable import own_heads, rows_of
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import is_indexer_parameter


class _Indexer(nn.Module):
    """`msa_dist.nn.Indexer` for one rank's heads. It stays unquantized."""

    def __init__(self, config: Any, settings: MSAConfig, head_dim: int, bias: bool) -> None:
        super().__init__()
        kv_heads = config.num_key_value_heads
        *counts, self.dim = settings.index_shape(config.num_attention_heads, kv_heads, head_dim)
        place = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        self.heads = {
            name: own_heads(count, kv_heads, *place)
            for name, count in zip(("q_proj", "k_proj"), counts, strict=True)
        }
        self.q_proj, self.k_proj = (
            nn.Linear(config.hidden_size, len(heads) * self.dim, bias) for heads in self.heads.values()
        )
        self.q_norm, self.k_norm = (RMSNorm(self.dim, eps=config.rms_norm_eps) for _ in range(2))

    def load(self, name: str, weight: Tensor) -> None:
        heads = self.heads.get(name.partition(".")[0])
        self.get_parameter(name).data.copy_(weight if heads is None else rows_of(weight, heads, self.dim))

    def forward(self, hidden: Tensor, cos_sin: Tensor) -> Tensor:
        """The index queries and then the index keys, as `[tokens, heads, dim]`."""
        sides = (self.q_proj, self.q_norm), (self.k_proj, self.k_norm)
        x = torch.cat([norm(project(hidden).unflatten(1, (-1, self.dim))) for project, norm in sides], 1)
        # An index head narrower than the RoPE takes its lowest frequencies.
        cos, sin = (table[:, None, -(self.dim // 2) :].float() for table in cos_sin.chunk(2, 1))
        pairs = cos.shape[2]
        first, second, rest = x.split([pairs, pairs, self.dim - 2 * pairs], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).to(x.dtype)


class _SelfAttention(nn.Module):
    """Takes over the projections, norms and RoPE of vLLM's dense layer."""

    def __init__(self, dense: Any, vllm_config: Any, settings: MSAConfig, role: str, blocks: Tensor) -> None:
        super().__init__()
        self.qkv_proj, self.o_proj, self.rotary_emb = dense.qkv_proj, dense.o_proj, dense.rotary_emb
        self.q_norm, self.k_norm = (getattr(dense, name, nn.Identity()) for name in ("q_norm", "k_norm"))
        self.sizes, self.head_dim = [dense.q_size, dense.kv_size, dense.kv_size], dense.head_dim
        self.indexer, key_heads = None, 0
        if role == "F":
            config, bias = vllm_config.model_config.hf_config, dense.qkv_proj.bias is not None
            self.indexer = _Indexer(config, settings, dense.head_dim, bias)
            key_heads = len(self.indexer.heads["k_proj"])
        self.attn = PagedMSA(dense.attn, vllm_config, settings, key_heads, blocks)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        heads = (-1, self.head_dim)
        q, k, v = (x.unflatten(1, heads) for x in self.qkv_proj(hidden_states)[0].split(self.sizes, 1))
        q, k = self.rotary_emb(positions, self.q_norm(q).flatten(1), self.k_norm(k).flatten(1))
        tables = self.rotary_emb.cos_sin_cache
        index = None if self.indexer is None else self.indexer(hidden_states, tables[positions])
        return self.o_proj(self.attn(q.unflatten(1, heads), k.unflatten(1, heads), v, index))[0]


def _sparse(family: Any) -> type:
    class Sparse(family):
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            settings, model = MSAConfig.from_stored(self.config.msa), self.model
            kv_heads = vllm_config.model_config.get_num_kv_heads(vllm_config.parallel_config)
            tokens = vllm_config.scheduler_config.max_num_batched_tokens
            blocks = torch.zeros(kv_heads, tokens, settings.topk, dtype=torch.int32)
            for number in range(model.start_layer, model.end_layer):
                if (role := settings.pattern[number]) != "D":
                    layer = model.layers[number]
                    layer.self_attn = _SelfAttention(layer.self_attn, vllm_config, settings, role, blocks)

        def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
            """The family would take an indexer's projections for parts of the fused `qkv_proj`."""
            indexers: set[str] = set()

            def others() -> Iterator[tuple[str, Tensor]]:
                for name, weight in weights:
                    if not is_indexer_parameter(name):
                        yield name, weight
                    elif not is_pp_missing_parameter(name, self):
                        owner, _, inner = name.partition(".indexer.")
                        self.get_submodule(owner).indexer.load(inner, weight)
                        indexers.add(name)

            loaded = super().load_weights(others())
            # vLLM itself looks for missing weights only in an unquantized model.
            for name in {x for x, _ in self.named_parameters() if is_indexer_parameter(x)} - indexers:
                raise ValueError(f"{name} is missing: save the model from msa_dist.from_pretrained")
            return loaded | indexers

    Sparse.__name__ = Sparse.__qualname__ = f"MSA{family.__name__}"
    return Sparse


MSALlamaForCausalLM = _sparse(LlamaForCausalLM)
MSAQwen3ForCausalLM = _sparse(Qwen3ForCausalLM)
MSAQwen3MoeForCausalLM = _sparse(Qwen3MoeForCausalLM)
