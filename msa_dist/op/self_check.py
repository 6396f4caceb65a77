"""Holds the kernels against the plain definition, for `doctor` and on an untested kind of GPU."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from msa_dist.kernels.geometry import compute_capability
from msa_dist.op.selection import select_blocks
from msa_dist.parallel.layout import Layout
from msa_dist.reference import reference_attention, reference_select

# Two documents with ragged ends, the longer with more blocks than a query may take.
CU_SEQLENS = (0, 131, 650)
_TOPK, _WINDOW = 3, 200
# Relative to float64, and several times what rounding causes.
_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
_TESTED_CAPABILITIES = {(9, 0)}


class Sizes(NamedTuple):
    """Those for which the kernels are compiled apart."""

    group: int = 4  # query heads for an index head
    head_dim: int = 128
    index_dim: int = 128
    block_size: int = 128


_passed: set[tuple[torch.device, str, Sizes]] = set()
_thread = threading.local()


def is_untested(device: torch.device, backend: str) -> bool:
    return (
        device.type == "cuda"
        and backend != "torch"
        and compute_capability(device) not in _TESTED_CAPABILITIES
    )


def check_once(attend: Callable[..., Any], device: torch.device, backend: str, sizes: Sizes) -> None:
    """On a new thread, which has none of the caller's grad mode, autocast or checkpoint hooks."""
    if (device, backend, sizes) in _passed or hasattr(_thread, "checks"):
        return
    with ThreadPoolExecutor(1, initializer=partial(setattr, _thread, "checks", True)) as thread:
        try:
            thread.submit(compare, attend, device, backend, None, sizes).result()
        except WrongResult as error:
            raise RuntimeError(
                f"the kernels never ran on this kind of GPU, and fail their first check: {error}. "
                "Try another version of Triton, or the slow backend='torch'"
            ) from None
    _passed.add((device, backend, sizes))


class WrongResult(RuntimeError):
    """The kernels ran, and gave something else than the reference."""


def _results(attend: Callable[..., Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The output, the index loss and all five gradients. `tensors["out"]` is the output's gradient."""
    inputs = {name: x.clone().requires_grad_() for name, x in tensors.items() if name != "out"}
    out, kl = attend(*inputs.values())
    gradients = torch.autograd.grad((out * tensors["out"]).sum() + kl, list(inputs.values()))
    return {"out": out, "kl": kl} | {f"d_{name}": x for name, x in zip(inputs, gradients, strict=True)}


def _windowed(attend: Callable[..., Any], tensors: dict[str, Tensor], sinks: Tensor) -> dict[str, Tensor]:
    """The output and the gradients of a layer with a sliding window and sinks."""
    inputs = {name: x.clone().requires_grad_() for name, x in (tensors | {"sinks": sinks}).items()}
    out, _ = attend(*(inputs[name] for name in "qkv"), window=_WINDOW, sinks=inputs["sinks"])
    names = (*"qkv", "sinks")
    gradients = torch.autograd.grad((out * tensors["out"]).sum(), [inputs[name] for name in names])
    return {"windowed out": out} | {f"windowed d_{n}": x for n, x in zip(names, gradients, strict=True)}


def compare(
    attend: Callable[..., Any], device: torch.device, backend: str, layout: Layout | None, sizes: Sizes
) -> float:
    """The largest relative error of `attend`, which is `msa_attention`. Raises if it is beyond rounding."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    generator = torch.Generator().manual_seed(0)
    groups = 2 if layout is None else max(layout.cp.head_degree, 2)
    counts = {
        "q": sizes.group * groups,
        "k": groups,
        "v": groups,
        "index_q": groups,
        "index_k": 1,
        "out": sizes.group * groups,
    }
    dims = sizes.head_dim, sizes.index_dim
    # Quarters are exact in bf16 and so are their scores in float32: rounding cannot change the selection.
    tensors = {
        name: torch.randn(CU_SEQLENS[-1], heads, dims[name.startswith("index")], generator=generator)
        .mul(4)
        .round()
        .double()
        / 4
        for name, heads in counts.items()
    }
    settings: dict[str, Any] = {"topk": _TOPK, "block_size": sizes.block_size, "cu_seqlens": CU_SEQLENS}
    indices = reference_select(tensors["index_q"], tensors["index_k"], **settings)
    expected = _results(partial(reference_attention, indices=indices, **settings), tensors)

    local = {name: x.to(device, dtype) for name, x in tensors.items()}
    if layout is not None:
        local = {name: layout.shard(x) for name, x in local.items()}
        settings = {"topk": _TOPK, "layout": layout}
    selection = select_blocks(local["index_q"], local["index_k"], backend=backend, **settings)
    found = _results(partial(attend, selection=selection, backend=backend, **settings), local)
    sinks = torch.linspace(2, 6, counts["q"]).mul(4).round().double() / 4
    plain = partial(reference_attention, index_q=tensors["k"], index_k=tensors["k"], cu_seqlens=CU_SEQLENS)
    expected |= _windowed(plain, tensors, sinks)
    no_indexer = partial(attend, index_q=None, index_k=None, backend=backend, **settings)
    found |= _windowed(no_indexer, local, sinks.to(device, torch.float32))
    found = {name: x.detach() for name, x in found.items()} | {"indices": selection.indices}
    if layout is not None:
        shares = ("kl", "windowed d_sinks")
        for name in shares:
            dist.all_reduce(found[name], group=layout.cp.group)
        found = {name: x if name in shares else layout.unshard(x) for name, x in found.items()}

    if not torch.equal(found["indices"].cpu(), indices):
        raise WrongResult("the selected blocks differ from the reference's")
    errors = {
        name: float((found[name].cpu() - x).norm().detach() / x.norm().detach())
        for name, x in expected.items()
    }
    if wrong := [
        f"{name} by {error:.1e}" for name, error in errors.items() if not error <= _TOLERANCE[dtype]
    ]:
        raise WrongResult(f"results differ from the reference's: {', '.join(wrong)}")
    return max(errors.values())
