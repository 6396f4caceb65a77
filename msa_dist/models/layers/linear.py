"""The forward for linear layers whose result recomputation may keep, or that multiply in FP8."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from msa_dist.memory.kept import kept_result
from msa_dist.models.conversion import Conversion
from msa_dist.models.layers.kernel import Kernel
from msa_dist.nn.linear import Matmuls, PlainMatmuls, is_plain_linear, linear
from msa_dist.op.tracing import untraced


def linear_layers(conversion: Conversion) -> Iterator[tuple[int, str, nn.Linear]]:
    """Each with its decoder layer's number and its name in that. Indexers and adapters are left out."""
    for number, layer in enumerate(conversion.layers):
        for name, module in layer.named_modules():
            apart = any(part == "indexer" or part.startswith("lora_") for part in name.split("."))
            if is_plain_linear(module) and not apart:
                yield number, name, module


@untraced
def _forward(in_training: Matmuls, module: Any, input: Tensor) -> Tensor:
    matmuls = in_training if module.training else PlainMatmuls()
    return linear(input, module.weight, module.bias, matmuls, kept_result(module))


def linear_kernel(module: nn.Linear, in_training: Matmuls) -> Kernel:
    return Kernel(module, partial(_forward, in_training))
