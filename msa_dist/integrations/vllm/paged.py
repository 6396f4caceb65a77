"""Selects and attends on vLLM's paged caches, with its Triton kernels for MiniMax-M3."""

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

from msa_dist.integrations.vllm.servable import PAGE, WIDTH
from msa_dist.kernels.geometry import ceil_div
from msa_dist.nn.config import MSAConfig


def _widened(x: Tensor) -> Tensor:
    """Zeros change no score."""
    return x if x.shape[2] == WIDTH else F.pad(x, (0, WIDTH - x.shape[2]))


class PagedMSA(Attention):
    """Replaces a dense layer's `Attention`. With `head_runs` it selects, and else it reads `blocks`.

    `blocks` is `[KV heads, most tokens, topk]`. All layers share it, so it holds the last F layer's choice.
    """

    def __init__(
        self, dense: Any, vllm_config: Any, settings: MSAConfig, runs: list[tuple[int, slice]], blocks: Tensor
    ) -> None:
        del vllm_config.compilation_config.static_forward_context[name := dense.layer_name]
        shape = dense.num_heads, WIDTH, dense.impl.scale, dense.num_kv_heads
        super().__init__(*shape, cache_config=vllm_config.cache_config, prefix=name, attn_backend=_Backend)
        self.settings, self.runs, self.blocks = settings, runs, blocks
        self.most_blocks = ceil_div(vllm_config.model_config.max_model_len, PAGE)
        if runs:
            # M3 has one index key head. Ours lie side by side, as if they were a wider one.
            width = WIDTH * len({key for key, _ in runs})
            self.index_cache = indexer.MiniMaxM3IndexerCache(width, f"{name}.index_cache")
            self.index_cache.dtype = vllm_config.model_config.dtype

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

    def select(self, index: Tensor) -> None:
        batch = get_forward_context().attn_metadata[self.index_cache.prefix]
        decode, prefill, decoded = batch.decode, batch.prefill, batch.num_decode_tokens
        queries, keys = index[: batch.num_actual_tokens].tensor_split([self.num_kv_heads], 1)
        cache = self.index_cache.kv_cache
        front, back = keys.flatten(1)[:, None].chunk(2, 2)
        self.store(front, back, cache[:, :, None], batch.slot_mapping)
        choice = self.settings.topk, 0, self.settings.local_blocks
        for key, run in self.runs:
            q, pages, blocks = queries[:, run], cache.split(WIDTH, 2)[key], self.blocks[run]
            heads = len(blocks)
            if decode:
                requests = decode.block_table, decode.seq_lens, decode.max_seq_len
                steps = decode.decode_query_len, decode.max_decode_query_len
                indexer.minimax_m3_index_decode(
                    q[:decoded], pages, *requests, *choice, heads, *steps, out=blocks
                )
            if prefill:
                bounds, before, longest = prefill.cu_seqlens_q, prefill.context_lens, prefill.max_query_len
                lengths = prefill.seq_lens, before, longest, prefill.max_seq_len
                scores = indexer.minimax_m3_index_score(
                    q[decoded:], pages, prefill.block_table, bounds, *lengths, heads
                )
                indexer.minimax_m3_index_topk(scores, bounds, before, longest, *choice, blocks[:, decoded:])

    def attend(self, q: Tensor, cache: Tensor, batch: Any, out: Tensor) -> None:
        """A batch has its decoded tokens first."""
        heads_and_scale = self.num_kv_heads, self.impl.scale
        if part := batch.decode:
            own = slice(batch.num_decode_tokens)
            inputs = q[own], cache, self.blocks[:, own], part.block_table, part.seq_lens
            sparse_attention.minimax_m3_sparse_attn_decode(
                *inputs, *heads_and_scale, out[own], part.decode_query_len
            )
        if part := batch.prefill:
            own = slice(batch.num_decode_tokens, batch.num_actual_tokens)
            inputs = q[own], cache, self.blocks[:, own], part.block_table, part.cu_seqlens_q
            lengths = part.seq_lens, part.context_lens, part.max_query_len
            sparse_attention.minimax_m3_sparse_attn(*inputs, *lengths, *heads_and_scale, out[own])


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
        if batch is None:  # vLLM is measuring a step's memory, of which the blocks' scores are part
            for _key, run in layer.runs:
                q.new_empty(run.stop - run.start, len(q), layer.most_blocks, dtype=torch.float32)
            return output.zero_()
        layer.store(k, v, cache.transpose(1, 2), batch.slot_mapping)
        if layer.runs:
            layer.select(q[:, self.num_heads :])
        layer.attend(q[:, : self.num_heads], cache, batch, output)
        return output


class _Backend(sparse_attention.MiniMaxM3SparseBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return _Impl
