"""Times one layer's training step beside Flash-MSA, cuDNN's dense attention and fla-core's NSA.

    python -m benchmarks.step --output benchmarks/results/step.json

A step is selection, forward, backward and the index loss's gradient, on one bf16 sequence with heads of 128,
one index key head, block 128 and top 16. The 'gemma' runs have heads of 512 and index heads of 256.
It needs an 80 GB GPU, the 'cute' and 'flash-msa' extras, and fla-core.
With `--only` it also measures an older release that is first on the path.
"""

import argparse
import gc
import json
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.clocks import KernelClock, elapsed_ms, once_ms
from benchmarks.trained_selection import statistics, trained_index
from msa_dist import Selection, msa_attention, select_blocks
from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import Heads, Work
from msa_dist.kernels.geometry import Documents

DIM = BLOCK = 128
TOPK = 16
CANDIDATES = 128
MAX_INDEX_DIM = 256
PEERS = ["cudnn", "flash-msa", "fla"]


class Shape(NamedTuple):
    tokens: int
    heads: int
    kv_heads: int  # and index heads
    dim: int = DIM


SHAPES = {
    "8K": Shape(8192, 64, 4),
    "32K": Shape(32768, 64, 4),
    "A": Shape(131072, 64, 4),
    "B": Shape(131072, 32, 8),
    "C": Shape(1048576, 16, 1),
}
# More points for the plot, without peers. Like C, the long ones are one of M3's four KV heads.
SWEEP = {
    "16K": Shape(16384, 64, 4),
    "64K": Shape(65536, 64, 4),
    "256K": Shape(262144, 16, 1),
    "512K": Shape(524288, 16, 1),
}
# Gemma 4's global layers. Dense attention takes seconds a step, so it is timed on the smallest alone.
GEMMA = {f"gemma-{heads}": Shape(131072, heads, heads // 8, 512) for heads in (8, 16, 32)}
# flex_attention's own tiles suit narrower heads. Two sides, warps and stages: forward, then backward.
FLEX_TILES = {
    "flex-default": None,
    "flex-small": ((32, 32, 4, 2), (16, 16, 4, 1)),
    "flex-medium": ((32, 64, 8, 2), (16, 32, 8, 2)),
    "flex-large": ((64, 32, 8, 2), (32, 32, 8, 2)),
}


def make_inputs(shape: Shape, trained: bool = False) -> list[Tensor]:
    """q, k, v, index_q, index_k and the output's gradient. Standard normal inputs select at random."""
    torch.manual_seed(0)
    counts = shape.heads, shape.kv_heads, shape.kv_heads, shape.kv_heads, 1, shape.heads
    index_dim = min(shape.dim, MAX_INDEX_DIM)
    tensors = [
        torch.randn(1, shape.tokens, count, dim, device="cuda", dtype=torch.bfloat16)
        for count, dim in zip(counts, [shape.dim] * 3 + [index_dim] * 2 + [shape.dim], strict=True)
    ]
    if trained:
        index = trained_index(shape.tokens, shape.kv_heads, index_dim, BLOCK, TOPK, "cuda")
        tensors[3:5] = (x[None].bfloat16() for x in index)
    return [tensor.requires_grad_() for tensor in tensors[:5]] + tensors[5:]


def our_step(tensors: list[Tensor], kl_weight: float | None = 1.0, **options: Any) -> None:
    out, kl = msa_attention(*tensors[:5], kl_weight=kl_weight, **options)
    outputs, grads = ([out], tensors[5:]) if kl is None else ([out, kl], [tensors[5], None])
    torch.autograd.grad(outputs, tensors[:5], grads)


def candidates_step(tensors: list[Tensor]) -> None:
    our_step(tensors, selection=select(tensors, candidates=CANDIDATES))


def models_step(tensors: list[Tensor]) -> None:
    """As a model's layer runs it by default."""
    our_step(tensors, selection=select(tensors, fp8=True))


def tasks_only_step(tensors: list[Tensor]) -> None:
    with mock.patch("msa_dist.kernels.cute_coverage.SHARING_GROUPS", ()):
        our_step(tensors)


def plain_step(tensors: list[Tensor], **options: Any) -> None:
    """A layer with no indexer."""
    out, _ = msa_attention(*tensors[:3], None, None, dense=True, **options)
    torch.autograd.grad(out, tensors[:3], tensors[5])


def plain_step_without_cudnn(tensors: list[Tensor]) -> None:
    with mock.patch("msa_dist.kernels.triton.cudnn.takes", return_value=False):
        plain_step(tensors)


def sinks_step(tensors: list[Tensor]) -> None:
    our_step(tensors, sinks=tensors[0].new_zeros(tensors[0].shape[2]))


def flash_msa_step(tensors: list[Tensor]) -> None:
    from flash_msa import flash_msa_func

    q, k, v, index_q, index_k, dout = tensors
    out, kl = flash_msa_func(index_q, index_k, q, k, v, TOPK * BLOCK, DIM**-0.5)
    torch.autograd.grad([out, kl], tensors[:5], [dout, torch.ones_like(kl)])


def flash_msa_inputs(shape: Shape, trained: bool) -> list[Tensor]:
    """In its own layouts, so that it pays for no copy."""
    *inputs, dout = make_inputs(shape, trained)
    return [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in inputs] + [dout.flatten(2)]


def cudnn_step(tensors: list[Tensor]) -> None:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in tensors[:3]), is_causal=True, enable_gqa=True
        )
    torch.autograd.grad(out, tensors[:3], tensors[5].transpose(1, 2))


def efficient_step(tensors: list[Tensor]) -> None:
    """torch's memory-efficient kernel, which needs a key head for each query head."""
    q, k, v = (x.transpose(1, 2) for x in tensors[:3])
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = scaled_dot_product_attention(
            q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)), is_causal=True
        )
    torch.autograd.grad(out, tensors[:3], tensors[5].transpose(1, 2))


@cache
def causal_blocks(tokens: int, device: torch.device) -> BlockMask:
    """Without the mask of all pairs of tokens that `create_block_mask` would make."""
    own = torch.arange(tokens // BLOCK, dtype=torch.int32, device=device)[None, None]
    every = own[..., None, :].repeat(1, 1, own.numel(), 1)
    diagonal = (every + own[..., None]) % own.numel()
    return BlockMask.from_kv_blocks(
        torch.ones_like(own), diagonal, own, every, BLOCK, lambda batch, head, query, key: query >= key
    )


def flex_step(tensors: list[Tensor], tiles: tuple[tuple[int, ...], ...] | None) -> None:
    options = {}
    if tiles:
        (rows, keys, warps, stages), (streamed, held, backward_warps, backward_stages) = tiles
        options = {
            "fwd_BLOCK_M": rows, "fwd_BLOCK_N": keys, "fwd_num_warps": warps, "fwd_num_stages": stages,
            "bwd_BLOCK_M1": streamed, "bwd_BLOCK_N1": held, "bwd_BLOCK_M2": held, "bwd_BLOCK_N2": streamed,
            "bwd_num_warps": backward_warps, "bwd_num_stages": backward_stages,
        }  # fmt: skip
    q, k, v = (x.transpose(1, 2) for x in tensors[:3])
    mask = causal_blocks(q.shape[2], q.device)
    out = torch.compile(flex_attention, dynamic=False)(
        q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options
    )
    torch.autograd.grad(out, tensors[:3], tensors[5].transpose(1, 2))


# FlashAttention-4 refuses heads of more than 256 on Hopper.
WIDE_DENSE: dict[str, Callable[[list[Tensor]], None]] = {
    "dense": plain_step,
    "cudnn": cudnn_step,
    "efficient": efficient_step,
    **{name: partial(flex_step, tiles=tiles) for name, tiles in FLEX_TILES.items()},
}


def deterministic_step(tensors: list[Tensor], **options: Any) -> None:
    torch.use_deterministic_algorithms(True)
    our_step(tensors, **options)
    torch.use_deterministic_algorithms(False)


def measure(step: Callable[[list[Tensor]], object], inputs: Callable[[], list[Tensor]]) -> dict[str, float]:
    """Peak memory counts the inputs, the output and the gradients."""
    gc.collect()
    torch.cuda.empty_cache()
    before, tensors = torch.cuda.memory_allocated(), inputs()
    step(tensors)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    milliseconds = elapsed_ms(partial(step, tensors))
    return {"ms": milliseconds, "peak_gib": (torch.cuda.max_memory_allocated() - before) / 2**30}


def measure_once(step: Callable[[list[Tensor]], object], shape: Shape) -> dict[str, Any]:
    """For a step that takes seconds, or may not run at all."""
    tensors = make_inputs(shape)
    try:
        step(tensors)
    except RuntimeError as error:
        return {"refused": str(error).partition("\n")[0]}
    return {"ms": once_ms(partial(step, tensors))}


def select(tensors: list[Tensor], **options: Any) -> Selection:
    return select_blocks(tensors[3], tensors[4], **options)


def measure_sharing(shape: Shape) -> dict[str, float]:
    """An IndexShare S layer, and the two things that it skips."""
    tensors = make_inputs(shape)
    selection, device = select(tensors), tensors[0].device
    rows = Documents([0, shape.tokens], BLOCK).in_order(device)
    heads = Heads(shape.heads, shape.kv_heads, shape.kv_heads)
    work = Work(rows, heads, selection.indices[0], torch.zeros_like(rows.start), parts=1)
    our_step(tensors, selection=selection)
    return {
        "select_ms": elapsed_ms(partial(select, tensors)),
        "plan_ms": elapsed_ms(partial(load_backend("auto", device).plan, work), seconds=0.1),
        "shared_step_ms": elapsed_ms(partial(our_step, tensors, selection=selection)),
    }


def blocks_kept(exact: Selection, other: Selection) -> float:
    wanted = exact.indices
    return (wanted[..., None] == other.indices[..., None, :]).any(-1)[wanted >= 0].float().mean().item()


def measure_fp8(shape: Shape) -> dict[str, float]:
    tensors = make_inputs(shape)
    times = {
        f"{name}_ms": elapsed_ms(partial(select, tensors, fp8=name == "fp8")) for name in ("bf16", "fp8")
    }
    return times | {"blocks_kept": blocks_kept(select(tensors), select(tensors, fp8=True))}


def measure_candidates(shape: Shape) -> dict[str, float]:
    tensors = make_inputs(shape, trained=True)
    exact, figures = select(tensors), {"exact_ms": elapsed_ms(partial(select, tensors))}
    for name, fp8 in (("bf16", False), ("fp8", True)):
        cheaper = partial(select, tensors, fp8=fp8, candidates=CANDIDATES)
        figures |= {f"{name}_blocks_kept": blocks_kept(exact, cheaper()), f"{name}_ms": elapsed_ms(cheaper)}
    return figures


def measure_selection(shape: Shape) -> dict[str, float]:
    """How close the trained case comes to the real one."""
    return statistics(select(make_inputs(shape, trained=True)).indices[0, shape.tokens // 2 :])


def measure_fla(shape: Shape) -> dict[str, float]:
    """Attention's forward and backward for a given trained selection, without an index loss."""
    from fla.ops.nsa import parallel_nsa

    q, k, v, *_, dout = tensors = make_inputs(shape, trained=True)
    selection = select(tensors)
    indices = selection.indices.long()
    counts = (indices >= 0).sum(-1)
    forms = {
        "ours": lambda: msa_attention(q, k, v, None, None, selection=selection)[0],
        "fla": lambda: parallel_nsa(q, k, v, block_indices=indices, block_counts=counts, block_size=BLOCK),
    }

    def step(name: str) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forms[name](), (q, k, v), dout)

    errors = [(a - b).float().norm() / b.float().norm() for a, b in zip(*map(step, forms), strict=True)]
    times = {f"{name}_ms": elapsed_ms(partial(step, name)) for name in forms}
    return times | {"gradients_differ_by": max(errors).item()}


def measure_ceilings() -> dict[str, float]:
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    fp8, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    fp8_product = partial(torch._scaled_mm, fp8, fp8.T, one, one, out_dtype=matrix.dtype, use_fast_accum=True)
    source = torch.randn(1 << 29, device="cuda")
    return {
        "tflops": 2 * 8192**3 / elapsed_ms(lambda: matrix @ matrix) / 1e9,
        "fp8_tflops": 2 * 8192**3 / elapsed_ms(fp8_product) / 1e9,
        "copy_tb_per_s": 2 * source.nbytes / elapsed_ms(source.clone) / 1e9,
    }


def by_stage_kernel(times: dict[str, float]) -> dict[str, float]:
    """Our kernels by their short names, and all of torch's as one."""
    short: dict[str, float] = defaultdict(float)
    for name, milliseconds in times.items():
        ours = re.match(r"(?:kernel_cutlass)?_([a-z_]+?)_kernel", name)
        short[ours[1] if ours else "torch"] += milliseconds
    return short


def measure_kernels(shape: Shape, steps: int = 6) -> dict[str, dict[str, float]]:
    tensors, clock = make_inputs(shape, trained=True), KernelClock()
    with clock.measure() as times:
        for _ in range(steps):
            clock.switch("select")
            selection = select(tensors)
            clock.switch("forward")
            out, _ = msa_attention(*tensors[:5], selection=selection, kl_weight=1.0)
            clock.switch("backward")
            torch.autograd.grad(out, tensors[:5], tensors[5])
    return {
        str(label): {name: ms / steps for name, ms in by_stage_kernel(kernels).items()}
        for label, kernels in times.items()
    }


def experiments(peers: list[str]) -> dict[str, Callable[[], Any]]:
    runs: dict[str, Callable[[], Any]] = {"ceilings": measure_ceilings}

    def add(name: str, step: Callable[..., object], shape: Shape, trained: bool = False) -> None:
        inputs = flash_msa_inputs if step is flash_msa_step else make_inputs
        runs[name] = partial(measure, step, partial(inputs, shape, trained))

    for name, shape in (SHAPES | SWEEP).items():
        add(f"{name}/auto", our_step, shape)
        if name in SHAPES:
            add(f"{name}/auto/fp8", models_step, shape)
            add(f"{name}/triton", partial(our_step, backend="triton"), shape)
        if "cudnn" in peers and shape.tokens <= 131072:
            add(f"{name}/cudnn", cudnn_step, shape)
    for name in "ABC":
        add(f"{name}/auto/trained", our_step, SHAPES[name], trained=True)
        add(f"{name}/auto/trained/fp8", models_step, SHAPES[name], trained=True)
        runs[f"{name}/selection"] = partial(measure_selection, SHAPES[name])
    add("A/tasks-only/trained", tasks_only_step, SHAPES["A"], trained=True)
    add("C/candidates/trained", candidates_step, SHAPES["C"], trained=True)
    runs["C/candidates"] = partial(measure_candidates, SHAPES["C"])
    for dim, backend in product((64, 256), ("triton", "auto")):
        add(f"B/heads-of-{dim}/{backend}", partial(our_step, backend=backend), SHAPES["B"]._replace(dim=dim))
    for name, shape in GEMMA.items():
        add(f"{name}/auto", our_step, shape)
    for name, step in WIDE_DENSE.items():
        runs[f"gemma-8/{name}"] = partial(measure_once, step, GEMMA["gemma-8"])
    if "fla" in peers:  # it needs 16 or more heads for each KV head
        runs["A/fla"] = partial(measure_fla, SHAPES["A"])
    add("A/true-kl", partial(our_step, kl_weight=None), SHAPES["A"])
    add("A/deterministic", deterministic_step, SHAPES["A"])
    for name in ("32K", "A", "B"):
        add(f"{name}/dense", plain_step, SHAPES[name])
    add("A/dense/without-cudnn", plain_step_without_cudnn, SHAPES["A"])
    for window in (128, 1024, 4096):
        add(f"B/window-{window}", partial(plain_step, window=window), SHAPES["B"])
    add("B/sinks", sinks_step, SHAPES["B"])
    add("32K/warm-up", partial(our_step, dense=True), SHAPES["32K"])
    add("32K/warm-up/deterministic", partial(deterministic_step, dense=True), SHAPES["32K"])
    runs["A/fp8"] = partial(measure_fp8, SHAPES["A"])
    runs["C/sharing"] = partial(measure_sharing, SHAPES["C"])
    if "flash-msa" in peers:
        for name, shape in SHAPES.items():
            add(f"{name}/flash-msa", flash_msa_step, shape)
    return runs | {f"{name}/kernels": partial(measure_kernels, SHAPES[name]) for name in "ABC"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--only", default="", help="a regular expression that picks runs, such as ^A/")
    options = parser.parse_args()
    packages = ["torch", "triton", "nvidia-cutlass-dsl", *({"flash-msa"} & set(options.peers))]
    report = {"device": torch.cuda.get_device_name(), "versions": {name: version(name) for name in packages}}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name, run in experiments(options.peers).items():
        if not re.search(options.only, name):
            continue
        report[name] = run()
        if not name.endswith("kernels"):
            print(name, report[name], flush=True)
        options.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
