"""Checks of the op's arguments. All run before any kernel starts or any tensor is sent."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from msa_dist.kernels.backend import Backend, Heads, SelectionRule
from msa_dist.kernels.geometry import DEFAULT_BLOCK_SIZE, Documents
from msa_dist.kernels.neighbours import MAX_CANDIDATES
from msa_dist.parallel.layout import Layout
from msa_dist.parallel.route import Tokens, whole_sequence

DEFAULT_TOPK = 16
MAX_TOPK = 64
MAX_DIM = 512
MAX_INDEX_DIM = 256
_WIDEST_WINDOW = 2**30  # wider than any document, and safe to add to in 32 bits

Setting = TypeVar("Setting")
Window = int | tuple[int, int]


def autocast(name: str, tensor: Tensor) -> Tensor:
    """Casts as autocast does for `scaled_dot_product_attention`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} is nested or sparse; it must be a plain tensor, packed by cu_seqlens")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device; the op needs its values")
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def agreement(call: str, *layouts: object) -> AbstractContextManager[dict[str, object]]:
    """Wraps a call's checks, so that under the first real layout they pass or fail on all ranks together."""
    for layout in layouts:
        if isinstance(layout, Layout):
            return layout.agreement(call)
    return nullcontext({})


def describe(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: f"{tuple(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()}


def check_tensors(tensors: Mapping[str, Tensor], backend: Backend) -> None:
    """All must cover the same tokens on the same device."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        shape = tuple(tensor.shape)
        if tensor.dim() not in (3, 4) or 0 in shape:
            raise ValueError(
                f"{name} has shape {shape}; it must be [batch, tokens, heads, dim] or [tokens, heads, dim], "
                "and not empty"
            )
        if shape[:-2] != first.shape[:-2]:
            raise ValueError(
                f"{name} has shape {shape} and {first_name} {tuple(first.shape)}; "
                "they must cover the same tokens, with heads after tokens"
            )
        if shape[-1] > (most := MAX_INDEX_DIM if name.startswith("index") else MAX_DIM):
            raise ValueError(f"{name} has head size {shape[-1]}; it must be at most {most}")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} and {first_name} on {first.device}; move one")
        backend.check(name, tensor)
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph is being captured, and would replay stale work lists; call this outside the graph"
        )


def check_queries_and_keys(query_name: str, queries: Tensor, key_name: str, keys: Tensor) -> None:
    if keys.dtype != queries.dtype:
        raise TypeError(f"{key_name} is {keys.dtype} and {query_name} {queries.dtype}; they must be the same")
    if keys.shape[-1] != queries.shape[-1]:
        raise ValueError(
            f"{key_name} has head size {keys.shape[-1]} and {query_name} {queries.shape[-1]}; "
            "they must be the same"
        )
    if queries.shape[-2] % keys.shape[-2]:
        raise ValueError(
            f"{key_name} has {keys.shape[-2]} heads; they must divide the {queries.shape[-2]} of {query_name}"
        )


def count_heads(tensors: Mapping[str, Tensor], selection_heads: int | None, head_degree: int) -> Heads:
    index_heads, source = selection_heads, "selection"
    if "index_q" in tensors:
        check_queries_and_keys("index_q", tensors["index_q"], "index_k", tensors["index_k"])
        index_heads, source = tensors["index_q"].shape[-2], "index_q"
        if selection_heads not in (None, index_heads):
            raise ValueError(
                f"index_q has {index_heads} heads and the selection {selection_heads}; they must be the same"
            )
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    check_queries_and_keys("q", q, "k", k)
    check_queries_and_keys("q", q, "v", v)
    if v.shape != k.shape:
        raise ValueError(f"v has shape {tuple(v.shape)} and k {tuple(k.shape)}; they must be the same")
    if index_heads is None:  # dense with no indexer: any grouping of the query heads will do
        source, index_heads = "q", math.gcd(q.shape[-2], math.lcm(k.shape[-2], head_degree))
    if index_heads % head_degree:
        raise ValueError(
            f"head_degree is {head_degree}, which does not divide the heads of {source}; "
            "use strategy 'allgather' or 'ring' with a head_degree that divides them"
        )
    heads = Heads(q.shape[-2], k.shape[-2], index_heads)
    if heads.index_heads % heads.kv or heads.query % heads.index_heads:
        raise ValueError(
            f"{source} has {heads.index_heads} index heads; they must be a multiple of the {heads.kv} heads "
            f"of k and divide the {heads.query} heads of q"
        )
    return heads


def check_count(name: str, count: int, most: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"{name} is {count!r}; it must be an int from 1 to {most}")
    if not 1 <= count <= most:
        raise ValueError(f"{name} is {count}; it must be from 1 to {most}")


def check_candidates(name: str, value: object, topk: int) -> None:
    if type(value) is not int or not (value == 0 or topk <= value <= MAX_CANDIDATES):
        raise ValueError(
            f"{name} is {value!r}; it must be an integer from topk ({topk}) to {MAX_CANDIDATES}, "
            "or 0 to score every block"
        )


def check_flag(name: str, flag: bool) -> None:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} is {flag!r}; it must be True or False")


def check_rule(rule: SelectionRule) -> None:
    check_count("topk", rule.topk, MAX_TOPK)
    check_count("local_blocks", rule.local_blocks, rule.topk)
    check_flag("fp8", rule.fp8)
    check_candidates("candidates", rule.candidates, rule.topk)


def resolve_scale(name: str, scale: float | None, dim: int) -> float:
    if scale is None:
        return dim**-0.5
    if isinstance(scale, bool) or not isinstance(scale, int | float):
        raise TypeError(f"{name} is a {type(scale).__name__}; it must be a float")
    if not 0 < scale < math.inf:
        raise ValueError(f"{name} is {scale}; it must be positive and finite")
    return float(scale)


def resolve_window(window: Window | None) -> int | None:
    """The tokens that a query sees. A pair is flash-attn's, whose right side causality hides."""
    if isinstance(window, tuple | list) and len(window) == 2 and all(type(side) is int for side in window):
        window = None if window[0] == -1 else window[0] + 1
    if window is None:
        return None
    if type(window) is not int:
        raise TypeError(f"window is {window!r}; it must be an int, or flash-attn's pair (left, right)")
    if window < 1:
        raise ValueError(f"window covers {window} tokens; it must cover at least the query's own")
    return min(window, _WIDEST_WINDOW)


def check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    if sinks is None:
        return
    if not isinstance(sinks, Tensor) or not sinks.is_floating_point():
        raise TypeError(f"sinks is {sinks!r}; it must be a floating-point tensor")
    if sinks.shape != q.shape[-2:-1] or sinks.device != q.device:
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)} on {sinks.device}; "
            f"it must be one logit for each of the {q.shape[-2]} heads of q, on {q.device}"
        )


def check_same(name: str, given: Setting | None, held: Setting, holder: str) -> None:
    if given is not None and given != held:
        raise ValueError(f"{name} is {given!r}, but the {holder} was made with {held!r}; leave {name} None")


def locate_tokens(
    name: str,
    leading_shape: Sequence[int],
    cu_seqlens: Sequence[int] | Tensor | None,
    block_size: int | None,
    layout: Layout | None,
    selected: Tokens | None = None,
) -> Tokens:
    """Finds the documents that a tensor's leading axes cover. `selected` are a given selection's tokens."""
    if layout is not None and not isinstance(layout, Layout):
        raise TypeError(f"layout is a {type(layout).__name__}; it must come from ContextParallel.layout()")
    if selected is not None and layout is not None and layout != selected:
        raise ValueError("selection was not made with this layout; pass the same layout to both calls")
    batch, length = (1, *leading_shape)[-2:]
    if cu_seqlens is not None and len(leading_shape) == 2:
        raise ValueError(f"{name} has a batch axis; with cu_seqlens it must be [tokens, heads, dim]")

    try:
        cu_seqlens = None if cu_seqlens is None else torch.as_tensor(cu_seqlens, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"cu_seqlens must be a sequence or tensor of ints: {error}") from None

    tokens, holder = (layout, "layout") if selected is None else (selected, "selection")
    if tokens is None:
        bounds = torch.arange(batch + 1, device="cpu") * length if cu_seqlens is None else cu_seqlens
        tokens = whole_sequence(bounds, DEFAULT_BLOCK_SIZE if block_size is None else block_size)
        documents, holder = tokens.documents, "cu_seqlens"
    else:
        documents = tokens.documents
        check_same("block_size", block_size, documents.block_size, holder)
        if cu_seqlens is not None and not documents.same_packing(Documents(cu_seqlens, documents.block_size)):
            raise ValueError(f"cu_seqlens differs from the {holder}'s {documents.bounds}; leave it None")

    if batch * length != tokens.local_tokens:
        raise ValueError(
            f"{name} has {batch * length} tokens, but the {holder} has {tokens.local_tokens} here"
        )
    if batch > 1 and isinstance(tokens, Layout):
        raise ValueError(f"{name} has a batch of {batch}; a layout takes one packed sequence")
    if batch > 1 and not torch.isin(torch.arange(batch, device="cpu") * length, documents.bounds).all():
        raise ValueError(
            f"{name} is a batch of {batch} x {length}, but the {holder}'s documents cross its rows"
        )
    return tokens


def check_fast_path(kl_weight: float | Tensor | None, kl_out: Tensor | None, index_q: Tensor | None) -> None:
    if kl_weight is None:
        if kl_out is not None:
            raise ValueError("kl_out is given without kl_weight; without it the index loss is returned as kl")
        return
    if index_q is None:
        raise ValueError("kl_weight is given, but index_q is None, so there is no index loss to weigh")
    if isinstance(kl_weight, Tensor):
        if kl_weight.dim() != 0 or kl_weight.requires_grad:
            raise ValueError(
                f"kl_weight has shape {tuple(kl_weight.shape)} and requires_grad={kl_weight.requires_grad}; "
                "it must be a float or a 0-d tensor that needs no gradient"
            )
        if kl_weight.is_complex() or (kl_weight.device.type != "cpu" and kl_weight.device != index_q.device):
            raise ValueError(
                f"kl_weight is {kl_weight.dtype} on {kl_weight.device}; "
                f"it must be real, and on {index_q.device} or the CPU"
            )
    elif isinstance(kl_weight, bool) or not isinstance(kl_weight, int | float):
        raise TypeError(f"kl_weight is a {type(kl_weight).__name__}; it must be a float or a 0-d tensor")
    elif not -math.inf < kl_weight < math.inf:
        raise ValueError(f"kl_weight is {kl_weight}; it must be finite")
    if kl_out is None:
        return
    if not isinstance(kl_out, Tensor) or kl_out.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"kl_out is {kl_out!r}; it must be a float32 or float64 tensor")
    if kl_out.numel() != 1 or kl_out.device != index_q.device or kl_out.requires_grad:
        raise ValueError(
            f"kl_out is {kl_out!r}; it must be one number on {index_q.device} that needs no gradient"
        )
