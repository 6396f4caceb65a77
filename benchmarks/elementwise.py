"""Times the steps between a layer's matmuls, and experts, forward and backward, beside torch's and Liger's.

    python -m benchmarks.elementwise --output benchmarks/results/elementwise.json

The sizes are Llama-3.1-8B's, and Qwen3-30B-A3B's for the experts. It needs the package liger-kernel.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
from liger_kernel.transformers import functional as liger
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks.clocks import elapsed_ms
from msa_dist.models.fast_forwards import FusedExperts
from msa_dist.nn import Rope, loss
from msa_dist.nn.fused import Gate, Norm

TOKENS, HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 32_768, 4_096, 14_336, 32, 8, 128, 128_256


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def both_ways_ms(step: Callable[..., Any], *leaves: Tensor) -> float:
    def run(upstream: Any = None) -> Any:
        outputs = step(*leaves)
        torch.autograd.grad(outputs, leaves, upstream or outputs)
        return outputs

    outputs = run()
    upstream = [torch.randn_like(x) for x in (outputs if isinstance(outputs, tuple) else [outputs])]
    return elapsed_ms(partial(run, upstream), seconds=0.3)


def steps() -> dict[str, tuple[tuple[Tensor, ...], dict[str, Callable[..., Any]]]]:
    tables = Rope.at(torch.arange(TOKENS, device="cuda")[None], HEAD_DIM, 5e5, torch.bfloat16)
    head = nn.Linear(HIDDEN, VOCABULARY, bias=False, device="cuda", dtype=torch.bfloat16)
    targets = torch.randint(VOCABULARY, (TOKENS,), device="cuda")

    def rotate(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return tables.rotate(q), tables.rotate(k)

    config = Qwen3MoeConfig(experts_implementation="grouped_mm")
    with torch.device("cuda"):
        experts = Qwen3MoeExperts(config).bfloat16()
    for weight in experts.parameters():
        nn.init.normal_(weight, std=0.02)
    weights, chosen = leaf(TOKENS, config.num_experts).softmax(-1).topk(config.num_experts_per_tok)

    return {
        "gated activation": (
            (leaf(TOKENS, INNER), leaf(TOKENS, INNER)),
            {"ours": Gate(), "torch": lambda gate, up: F.silu(gate) * up, "liger": liger.liger_swiglu},
        ),
        "RoPE": (
            (leaf(1, TOKENS, HEADS, HEAD_DIM), leaf(1, TOKENS, KV_HEADS, HEAD_DIM)),
            {
                "ours": rotate,
                "liger": lambda q, k: liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), *tables),
            },
        ),
        **{
            name: (
                (leaf(*shape), leaf(shape[-1])),
                {
                    "ours": Norm(1e-5),
                    "torch": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5),
                    "liger": lambda x, weight: liger.liger_rms_norm(x, weight, 1e-5),
                },
            )
            for name, shape in {
                "RMSNorm": (TOKENS, HIDDEN),
                "RMSNorm of heads": (TOKENS, HEADS, HEAD_DIM),
            }.items()
        },
        "head and loss": (
            (leaf(TOKENS, HIDDEN), head.weight),
            {
                "ours": lambda x, _: loss.chunked_summed_loss(head, x, targets, loss.Scoring()),
                "liger": lambda x, weight: liger.liger_fused_linear_cross_entropy(x, weight, targets),
            },
        ),
        "experts": (
            (leaf(TOKENS, config.hidden_size), weights.detach().requires_grad_(), *experts.parameters()),
            {
                "ours": lambda x, weights, *_: FusedExperts(Gate())(experts, x, chosen, weights),
                "torch": lambda x, weights, *_: experts(x, chosen, weights),
                "liger": lambda x, weights, *both: LigerFusedMoEFunction.apply(
                    x, *both, chosen.int(), weights
                ),
            },
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    times = {}
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "ms": times}
    for name, (leaves, forms) in steps().items():
        times[name] = {form: both_ways_ms(step, *leaves) for form, step in forms.items()}
        print(name, times[name], flush=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
