"""Flash-MSA's two functions, with its arguments and layouts, on our kernels."""

from torch import Tensor

from msa_dist.op.arguments import MAX_TOPK
from msa_dist.op.attention import msa_attention

_BLOCK_SIZE = 128


def flash_msa_func(
    q_proxy: Tensor, k_proxy: Tensor, q: Tensor, k: Tensor, v: Tensor, top_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Sparse attention on `[batch, heads, tokens, dim]` tensors. The proxies are the index queries and keys.

    `top_k` counts tokens, in blocks of 128, and `scale` serves both the attention and the indexer.

    Returns:
        The output as `[batch, tokens, heads * dim]`, and the index loss. That has Flash-MSA's gradient, and
        its true value where Flash-MSA returns a zero.
    """
    if isinstance(top_k, bool) or not isinstance(top_k, int):
        raise TypeError(f"top_k is {top_k!r}; it must be an int")
    if top_k % _BLOCK_SIZE or not _BLOCK_SIZE <= top_k <= MAX_TOPK * _BLOCK_SIZE:
        raise ValueError(
            f"top_k is {top_k}; it counts tokens, "
            f"and must be a positive multiple of {_BLOCK_SIZE} up to {MAX_TOPK * _BLOCK_SIZE}"
        )
    return _attend(top_k // _BLOCK_SIZE, scale, q=q, k=k, v=v, q_proxy=q_proxy, k_proxy=k_proxy)


def flash_msa_warmup_func(
    q_proxy: Tensor, k_proxy: Tensor, q: Tensor, k: Tensor, v: Tensor, top_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    """As `flash_msa_func`, over every visible token. `top_k` is not used, as in Flash-MSA."""
    return _attend(None, scale, q=q, k=k, v=v, q_proxy=q_proxy, k_proxy=k_proxy)


def _attend(topk: int | None, scale: float, **tensors: Tensor) -> tuple[Tensor, Tensor]:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if tensor.dim() != 4 or tensor.shape[::2] != tensors["q"].shape[::2]:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; "
                "all five must be [batch, heads, tokens, dim], with the same batch and tokens"
            )
    q, k, v, index_q, index_k = (tensor.transpose(1, 2) for tensor in tensors.values())
    scale = float(scale)
    out, kl = msa_attention(
        q, k, v, index_q, index_k,
        topk=topk, dense=topk is None, block_size=_BLOCK_SIZE, softmax_scale=scale, index_scale=scale,
    )  # fmt: skip
    assert kl is not None
    return out.flatten(2), kl
