"""Selects and attends on vLLM's paged caches. Decoding runs on its Triton kernels for MiniMax-M3."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.models.minimax_m3.common import indexer, sparse_attention
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backend import AttentionImpl
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

from msa_dist.integrations.vllm.prompts import Prompts
from msa_dist.integrations.vllm.servable import PAGE, WIDTH, key_of_each_group
from msa_dist.kernels.backend import SelectionRule
from msa_dist.kernels.geometry import ceil_div
from msa_dist.nn.config import MSAConfig


def _widened(x: Tensor) -> Tensor:
    """Zeros change no score."""
    return x if x.shape[2] == WIDTH else F.pad(x, (0, WIDTH - x.shape[2]))


class PagedMSA(Attention):
    """Replaces a dense layer's `Attention`. With index `key_heads` it selects.

    `blocks` is `[KV heads, most tokens, topk]`. All layers share it: it has the last F layer's choice for
    the decoded tokens.
    """

    def __init__(
        self, dense: Any, vllm_config: Any, settings: MSAConfig, key_heads: int, blocks: Tensor
    ) -> None:
        del vllm_config.compilation_config.static_forward_context[name := dense.layer_name]
        shape = dense.num_heads, WIDTH, dense.impl.scale, dense.num_kv_heads
        super().__init__(*shape, cache_config=vllm_config.cache_config, prefix=name, attn_backend=_Backend)
        self.rule, self.key_heads = SelectionRule(settings.topk, settings.local_blocks), key_heads
        self.blocks, self.limits = blocks, (vllm_config.model_config.max_model_len, blocks.shape[1])
        if key_heads:
            # M3 has one index key head. Ours lie side by side, as if they were a wider one.
            self.index_cache = indexer.MiniMaxM3IndexerCache(WIDTH * key_heads, f"{name}.index_cache")
            self.index_cache.dtype = vllm_config.model_config.dtype
            keys = torch.tensor(key_of_each_group(dense.num_kv_heads, key_heads), dtype=torch.int32)
            self.register_buffer("key_of_group", keys, persistent=False)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, index: Tensor | None) -> Tensor:
        """All are `[tokens, heads, dim]`. `index` has the index queries' heads and then the index keys'."""
        out = q.new_empty(*q.shape[:2], WIDTH)
        # vLLM splits its compiled graphs at this op, so the index rides in it as further query heads.
        queries = _widened(q) if index is None else torch.cat([_widened(q), _widened(index)], 1)
        torch.ops.vllm.unified_attention_with_output(
            queries, _widened(k), _widened(v), out, _encode_layer_name(self.layer_name)
        )
        return out[:, :, : v.shape[2]].flatten(1)

    def store(self, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
        """`cache` is `[pages, PAGE, heads, dim]`, and each of its rows gets `k` and then `v`."""
        triton_reshape_and_cache_flash(k, v, *cache.chunk(2, 3), slots, "auto", self._k_scale, self._v_scale)

    def _prompts(self, part: Any) -> Prompts:
        """The step's first sparse layer makes them, and waits for the device."""
        of_step = get_forward_context().additional_kwargs
        if __name__ not in of_step:
            requests = part.cu_seqlens_q.tolist(), part.seq_lens.tolist()
            of_step[__name__] = Prompts(*requests, self.limits, part.seq_lens.device)
        return of_step[__name__]

    def select(self, index: Tensor) -> None:
        batch = get_forward_context().attn_metadata[self.index_cache.prefix]
        q, k = index[: batch.num_actual_tokens].tensor_split([self.num_kv_heads], 1)
        cache, decoded = self.index_cache.kv_cache, batch.num_decode_tokens
        front, back = k.flatten(1)[:, None].chunk(2, 2)
        self.store(front, back, cache[:, :, None], batch.slot_mapping)
        if part := batch.decode:
            self._select_decoded(q[:decoded], cache, part)
        if part := batch.prefill:
            self._prompts(part).select(
                q[decoded:], cache.unflatten(2, (-1, WIDTH)), part.block_table, self.rule
            )

    def _select_decoded(self, q: Tensor, cache: Tensor, part: Any) -> None:
        """M3's kernel has one key head, so each group of heads goes as a request on its own one's pages."""
        groups, step = len(self.key_of_group), cache.stride(0) // WIDTH
        pages = cache.as_strided(
            ((len(cache) - 1) * step + self.key_heads, PAGE, WIDTH), (WIDTH, *cache.stride()[1:])
        )
        table = self.key_of_group[:, None, None].add(part.block_table, alpha=step).flatten(0, 1)
        q = q.unflatten(1, (groups, -1)).transpose(0, 1).flatten(0, 1)
        requests = table, part.seq_lens.expand(groups, -1).flatten().contiguous(), part.max_seq_len
        choice = self.rule.topk, 0, self.rule.local_blocks
        steps = part.decode_query_len, part.max_decode_query_len
        chosen = indexer.minimax_m3_index_decode(q, pages, *requests, *choice, q.shape[1], *steps)
        chosen = chosen.unflatten(1, (groups, -1)).transpose(0, 1)
        self.blocks.unflatten(0, (groups, -1))[:, :, : chosen.shape[2]] = chosen

    def attend(self, q: Tensor, cache: Tensor, batch: Any, out: Tensor) -> None:
        """A batch has its decoded tokens first."""
        if part := batch.decode:
            own = slice(batch.num_decode_tokens)
            inputs = q[own], cache, self.blocks[:, own], part.block_table, part.seq_lens
            sparse_attention.minimax_m3_sparse_attn_decode(
                *inputs, self.num_kv_heads, self.impl.scale, out[own], part.decode_query_len
            )
        if part := batch.prefill:
            own = slice(batch.num_decode_tokens, batch.num_actual_tokens)
            self._prompts(part).attend(
                q[own], cache.transpose(1, 2), part.block_table, self.impl.scale, out[own]
            )

    def rehearse(self, q: Tensor, index: Tensor, out: Tensor) -> None:
        """The end of the longest prompt, on one page of zeros. It compiles, and shows vLLM the memory."""
        longest, most_new = self.limits
        new, table = min(longest, most_new), torch.zeros(1, ceil_div(longest, PAGE), dtype=torch.int32)
        prompts = Prompts([0, new], [longest], self.limits, q.device)
        prompts.select(
            index[:, : self.num_kv_heads], q.new_zeros(1, PAGE, self.key_heads, WIDTH), table, self.rule
        )
        prompts.attend(q, q.new_zeros(1, PAGE, self.num_kv_heads, 2 * WIDTH), table, self.impl.scale, out)


class _Impl(AttentionImpl):
    """What vLLM's attention op calls, outside the compiled graph."""

    def __init__(self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any) -> None:
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = scale, "auto"

    def forward(
        self,
        layer: PagedMSA,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        batch: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        q, index = q.tensor_split([self.num_heads], 1)
        if batch is None:  # vLLM is measuring the largest step's memory, or recording a graph
            if layer.key_heads and len(q) == layer.limits[1]:
                layer.rehearse(q, index, output)
            return output.zero_()
        layer.store(k, v, cache.transpose(1, 2), batch.slot_mapping)
        if layer.key_heads:
            layer.select(index)
        layer.attend(q, cache, batch, output)
        return output


class _Backend(sparse_attention.MiniMaxM3SparseBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return _Impl
