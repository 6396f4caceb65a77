"""The parts of Flash-MSA that the backend calls. Their tensors are `[batch, heads, tokens, dim]`."""

import importlib.metadata
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

# Most of these lie below its public interface, so no other release will do.
VERSION = "0.1.1"
_INSTALL = "install msa-dist's 'flash-msa' extra"


class EntryPoints(NamedTuple):
    sparse_metadata: Callable[..., Any]
    reverse_index: Callable[..., tuple[Tensor, Tensor]]
    workspace: Callable[[], Any]
    sparse_forward: Callable[..., tuple[Tensor, Tensor, Tensor]]
    dense_forward: Callable[..., tuple[Tensor, Tensor, Tensor]]
    sparse_student_lse: Callable[..., Tensor]
    backward: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]


@cache
def load() -> EntryPoints:
    try:
        version = importlib.metadata.version("flash-msa")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"backend='flash_msa' needs Flash-MSA: {_INSTALL}") from None
    if version != VERSION:
        raise ImportError(f"backend='flash_msa' needs Flash-MSA {VERSION}, not {version}: {_INSTALL}")

    from flash_msa import _flash_attn_compat, reverse_index_cuda
    from flash_msa.msa_backward_cutedsl import _run_fused_backward_impl
    from flash_msa.msa_forward_cutedsl import run_main_forward
    from flash_msa.msa_select_cutedsl import compute_proxy_lse
    from flash_msa.warmup import msa_forward_cutedsl_warmup

    if not (_flash_attn_compat._fa3_varlen_func() or _flash_attn_compat._fa4_varlen_func()):
        raise ImportError(f"backend='flash_msa' needs FlashAttention 3 or 4: {_INSTALL}")
    return EntryPoints(
        sparse_metadata=reverse_index_cuda.build_sparse_attention_metadata_cuda,
        reverse_index=reverse_index_cuda.build_reverse_index_cuda,
        workspace=reverse_index_cuda.ReverseIndexWorkspace,
        sparse_forward=run_main_forward,
        dense_forward=msa_forward_cutedsl_warmup.run_main_forward,
        sparse_student_lse=compute_proxy_lse,
        backward=_run_fused_backward_impl,
    )
