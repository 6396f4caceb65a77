"""The trainer with random weights drawn on the device, whose last steps can each run a variant.

    python -m benchmarks.random_rank --then dense fp8 -- --model.config CONFIG ...

`dense` has cuDNN's attention and no indexers, and takes one document on one device. `fp8` has FP8 matmuls.
All else stays, so a layer whose attention the budget keeps does not run it again.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from msa_dist.cli.console import show_log
from msa_dist.engines import model as building
from msa_dist.memory.kept import KeptResult, kept_result
from msa_dist.nn import MSACall, use_fp8
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer


class Keeping(TorchDispatchMode):
    def __init__(self, kept: KeptResult | None) -> None:
        super().__init__()
        self._kept = kept

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(operation, *args, **kwargs or {})
        if self._kept is None or not operation.__name__.startswith("_scaled_dot_product"):
            return run()
        notes = vars(self._kept).setdefault("notes", [])

        def compute() -> list[Tensor]:
            out, lse, *notes[:] = run()
            return [out, lse]

        return *(x.detach() for x in self._kept.get(compute)), *notes


def attend_densely(call: MSACall, layer: int, *inputs: Any, softmax_scale: float, **features: Any) -> Tensor:
    if any(x is not None for x in features.values()) or len(call.layout.documents.lengths) > 1:
        raise ValueError("the dense step takes one document, and no window or sinks")
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])
    backend = SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(backend), Keeping(kept_result(layer)):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=softmax_scale, enable_gqa=True)
    call.running_kl = q.new_zeros((), dtype=torch.float32)
    return out.transpose(1, 2)


@contextmanager
def dense() -> Iterator[None]:
    with (
        mock.patch.object(MSACall, "attend", attend_densely),
        # Not a `Mock`, which would hold every layer's input.
        mock.patch("msa_dist.models.mixers.run_indexer", lambda *_: None),  # noqa: PT008
    ):
        yield


class RandomTrainer(Trainer):
    variants: tuple[str, ...] = ()

    def _build_model(self) -> None:
        from_config = building._from_config

        def on_device(*arguments: Any) -> Any:
            """Drawing billions of weights on the host would take minutes."""
            with self.device:
                return from_config(*arguments)

        with mock.patch.object(building, "_from_config", on_device):
            super()._build_model()

    def _step(self, step: int, *arguments: Any) -> Any:
        variant = dict(enumerate(reversed(self.variants))).get(self.recipe.train.steps - step)
        if variant == "fp8":
            use_fp8(self.model)
        with dense() if variant == "dense" else nullcontext():
            return super()._step(step, *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--then", nargs="*", choices=("dense", "fp8"), default=[])
    parser.add_argument("recipe", nargs="+")
    options = parser.parse_args()
    show_log()
    trainer = RandomTrainer(parse_recipe(options.recipe))
    trainer.variants = tuple(options.then)
    trainer.run()


if __name__ == "__main__":
    main()
