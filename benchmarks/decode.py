"""Times one layer's decoding step with MiniMax-M3's heads, beside dense SDPA's on the same cache.

    python -m benchmarks.decode --output benchmarks/results/decode.json

Steps are queued back to back, so the host's time counts.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.clocks import KernelClock, elapsed_ms
from msa_dist.kernels.backend import CachedTokens
from msa_dist.nn import MSAConfig
from msa_dist.nn.decode import Decode

HEADS, KV_HEADS, DIM = 64, 4, 128
CONFIG = MSAConfig("FSD", topk=16, block_size=128)
PADDING = 1000
STEPS = 16  # between two marks of the clock, each of which costs the host a tenth of a step


class Layer:
    """One new token, and a cache as transformers holds it: `[batch, heads, tokens, dim]`."""

    def __init__(self, cached: int, device: str = "cuda") -> None:
        def random(heads: int, tokens: int) -> Tensor:
            return torch.randn(1, heads, tokens, DIM, device=device, dtype=torch.bfloat16)

        self.q, self.k, self.v = random(HEADS, 1), random(KV_HEADS, cached + 1), random(KV_HEADS, cached + 1)
        # Multiples of 1/8, whose scores are the same in any order of summing.
        self.index_q, self.index_k = (
            (8 * x).round() / 8 for x in (random(KV_HEADS, 1), random(1, cached + 1))
        )

    def ours(self, role: str, padding: int = 0) -> Callable[[], Tensor]:
        real = torch.arange(self.k.shape[2], device=self.k.device)[None] >= padding
        call = Decode(CONFIG, CachedTokens.of(real, 1, CONFIG.block_size), real.shape[1], dense=False)
        q, k, v, *index = (x.transpose(1, 2) for x in (self.q, self.k, self.v, self.index_q, self.index_k))
        # An F layer's cache holds each token's index keys behind its keys.
        wide, index[1] = torch.cat([k, index[1]], dim=2).split([KV_HEADS, 1], dim=2)
        first = partial(call.attend, 0, q, wide, v, tuple(index), None)
        first()
        return first if role == "F" else partial(call.attend, CONFIG.pattern.index(role), q, k, v, None, None)

    def by_definition(self, role: str, padding: int, dtype: torch.dtype) -> Tensor:
        """The last row of `msa_dist.reference`, whose other rows would not fit."""
        k, v, index_k = (x[0, :, padding:] for x in (self.k, self.v, self.index_k))
        scores = self.q.view(KV_HEADS, -1, DIM).to(dtype) @ k.to(dtype).mT * DIM**-0.5
        if role != "D":
            block = torch.arange(k.shape[1], device=k.device) // CONFIG.block_size
            own = int(block[-1])
            index_scores = self.index_q[0, :, 0].double() @ index_k[0, : own * CONFIG.block_size].double().T
            best = index_scores.unflatten(1, (own, -1)).amax(-1).argsort(descending=True, stable=True)
            seen = (block[:, None] == best[:, None, : CONFIG.topk - 1]).any(-1) | (block == own)
            scores.masked_fill_(~seen[:, None], -torch.inf)
        return (scores.softmax(-1) @ v.to(dtype)).view(1, 1, HEADS, DIM).double()

    def check(self, name: str, out: Tensor, role: str, padding: int) -> None:
        exact, plain = (self.by_definition(role, padding, dtype) for dtype in (torch.float64, out.dtype))
        error, limit = (out.reshape(exact.shape) - exact).norm(), 2 * (plain - exact).norm()
        if not error <= limit:
            raise RuntimeError(f"{name} is off by {error:.3g}, and twice plain torch's error is {limit:.3g}")

    def checked_steps(self) -> dict[str, Callable[[], object]]:
        dense = partial(F.scaled_dot_product_attention, self.q, self.k, self.v, enable_gqa=True)
        self.check("dense SDPA", dense(), "D", 0)
        steps: dict[str, Callable[[], object]] = {"dense SDPA": dense}
        for role, padding in (("F", 0), ("F", PADDING), ("S", 0), ("D", 0)):
            name = f"{role} layer{', padded' if padding else ''}"
            steps[name] = step = self.ours(role, padding)
            self.check(name, step(), role, padding)
        return steps


def step_ms(step: Callable[[], object]) -> float:
    def several() -> None:
        for _ in range(STEPS):
            step()

    return elapsed_ms(several, seconds=0.3) / STEPS


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--cached", type=int, nargs="+", default=[131_072, 1_048_576])
    options = parser.parse_args()
    torch.manual_seed(0)
    times = {}
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "ms": times}
    for cached in options.cached:
        steps = Layer(cached).checked_steps()
        times[cached] = {name: step_ms(step) for name, step in steps.items()}
        for name, ms in times[cached].items():
            print(f"{cached:>9,} {name:<22}{1000 * ms:7.0f} us {times[cached]['dense SDPA'] / ms:5.1f}x")

    clock = KernelClock()
    with clock.measure() as kernels:
        for name, step in steps.items():
            clock.switch(name)
            step()
    results["kernel ms at the last length"] = kernels
    print(json.dumps(kernels, indent=1))
    options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
