"""Times Qwen3.5-9B's layers with random weights, in bf16, forward and backward. It needs fla-core.

    python -m benchmarks.hybrid --output benchmarks/results/hybrid.json

ours          three delta-rule layers and one of sparse attention: fused, tiled and recomputed under a budget
transformers  the same layers with gradient checkpointing, fla-core's delta rule and cuDNN's dense attention
ranks         one delta-rule module unsharded, and as each of 8 ranks in turn, with copies for transfers
"""

import argparse
import gc
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from fla.modules.causal_conv1d import causal_conv1d
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.qwen3_5 import modeling_qwen3_5

import msa_dist
import msa_dist.nn
from benchmarks.clocks import elapsed_ms, once_ms
from benchmarks.model_slice import LAYERS, VOCABULARY
from msa_dist.models.recurrent_forwards import delta_net
from msa_dist.parallel.peers import ALONE, Message, Peers, Transfer
from msa_dist.recurrent import load_scans

DEGREE, TILE_TOKENS, KEEP_GIB = 8, 32_768, 32.0
Cases = Iterator[dict[str, Any]]


def random_model() -> Any:
    """The config's defaults are the published model's sizes."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "max_position_embeddings": 2**20}
    with torch.device("cuda"):
        config = transformers.Qwen3_5TextConfig(**sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def measured(step: Callable[[], object], clock: Callable[..., float] = once_ms) -> dict[str, float]:
    gc.collect()
    torch.cuda.empty_cache()
    step()
    torch.cuda.reset_peak_memory_stats()
    return {"ms": clock(step), "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def model_step(model: Any, tokens: int, **options: Any) -> None:
    input_ids = torch.randint(VOCABULARY, (1, tokens), device="cuda")
    loss = model(input_ids, labels=input_ids, use_cache=False, **options).loss
    loss.backward()
    assert loss.isfinite()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    model.zero_grad()


def ours(tokens: int) -> Cases:
    model = msa_dist.convert(random_model())
    msa_dist.nn.fuse_layers(model)
    for length, keep_gib in ((tokens, KEEP_GIB), (tokens, 0.0), (2 * tokens, 0.0)):
        msa_dist.nn.tile_mlp(model, max(length // TILE_TOKENS, 2))
        msa_dist.nn.recompute_layers(model, keep_gib=keep_gib)
        step = partial(model_step, model, length, kl_scale=1.0, return_logits=False)
        yield {"tokens": length, "keep_gib": keep_gib, **measured(step)}


def fla_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **_: Any) -> Tensor:
    return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT


def theirs(tokens: int) -> Cases:
    """Without the causal-conv1d package it convolves in torch, so it also runs with fla-core's kernel."""
    model = random_model()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    patched = mock.patch.object(modeling_qwen3_5, "causal_conv1d_fn", fla_convolution)
    for convolution, context in (("fla-core", patched), ("its own choice", nullcontext())):
        with context, sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            yield {
                "tokens": tokens,
                "convolution": convolution,
                **measured(partial(model_step, model, tokens)),
            }


class CopyingPeers(Peers):
    """Fills what it should receive from what it sends, so that the values and memory traffic are real."""

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        source = max((tensor for _, tensor in sends), key=len)
        for _, tensor in receives:
            for part in tensor.split(len(source)):
                part.copy_(source[: len(part)])
        return Transfer((), None)


def ranks(tokens: int) -> Cases:
    model, device = msa_dist.convert(random_model()), torch.device("cuda")
    msa_dist.nn.fuse_layers(model)
    module, bounds = model.model.layers[0].linear_attn, torch.tensor([0, 2 * tokens])
    resident = torch.cuda.memory_allocated() / 2**30

    def case(forward: Callable[[Tensor], Tensor], rows: int) -> dict[str, float]:
        hidden = torch.randn(rows, model.config.hidden_size, device=device, dtype=torch.bfloat16)

        def step() -> None:
            forward(hidden.detach().requires_grad_()).backward(hidden)
            module.zero_grad()

        found = measured(step, elapsed_ms)
        return {"tokens": 2 * tokens, "ms": found["ms"], "peak_gib": found["peak_gib"] - resident}

    yield {
        "rank": None,
        **case(partial(delta_net, module, load_scans("auto", bounds, ALONE, device)), 2 * tokens),
    }
    for rank in range(DEGREE):
        peers = CopyingPeers(object(), DEGREE, range(DEGREE), rank)
        layout = msa_dist.ContextParallel(peers, node_size=DEGREE).layout(bounds)
        shards, scans = layout.contiguous(device), load_scans("auto", bounds, peers, device)

        def sharded(x: Tensor, shards: Any = shards, scans: Any = scans) -> Tensor:
            return shards.to_layout(delta_net(module, scans, shards.from_layout(x)))

        with mock.patch.multiple(  # fla-core's own transfers, of a state and of three tokens
            dist,
            get_rank=lambda group, rank=rank: rank,
            get_world_size=lambda group: DEGREE,
            all_gather_into_tensor=lambda whole, own, **_: whole.copy_(own),
            all_to_all_single=lambda output, **_: output.normal_(),
        ):
            yield {"rank": rank, **case(sharded, layout.local_tokens)}


PARTS = {"ours": ours, "transformers": theirs, "ranks": ranks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tokens", type=int, default=262_144, help="ours and ranks also take twice as many")
    parser.add_argument("--output", type=Path, required=True)
    options, cases = parser.parse_args(), []
    versions = {package.__name__: package.__version__ for package in (torch, transformers)}
    for part in options.parts:
        for case in PARTS[part](options.tokens):
            cases.append({"part": part, **case})
            print(cases[-1], flush=True)
            results = {"gpu": torch.cuda.get_device_name(), **versions, "cases": cases}
            options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
