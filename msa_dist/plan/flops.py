"""The arithmetic that a step needs, for the model FLOP utilisation. Recomputation does not count."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from msa_dist.experts.find import experts_per_token
from msa_dist.kernels.neighbours import scored_share
from msa_dist.models.conversion import conversion_of
from msa_dist.models.quantized import count_weights
from msa_dist.models.sharded import full_shape
from msa_dist.nn import is_indexer_parameter
from msa_dist.recipe.phases import Phase

_DENSE_BF16_TFLOPS = (
    ("H100 PCIe", 756.0),
    ("H100 NVL", 835.0),
    ("H200 NVL", 835.0),
    ("H100", 989.0),
    ("H200", 989.0),
    ("GB200", 2500.0),
    ("B200", 2250.0),
    ("A100", 312.0),
)


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for kind, peak in _DENSE_BF16_TFLOPS if kind in name), None)


def attended_pairs(lengths: Any, window: int | None = None, chunked: bool = False) -> Any:
    """The query-key pairs of dense attention on a document of each of these lengths."""
    if window is not None and chunked:
        return lengths // window * attended_pairs(window) + attended_pairs(lengths % window)
    early = lengths if window is None else np.minimum(lengths, window)
    return early * (early + 1) / 2 + (lengths - early) * early


class FlopCounter:
    """Counts a step's FLOPs. A recurrence, or attention that the op leaves alone, counts by its weights."""

    def __init__(self, model: Any, *, lora: bool) -> None:
        config, backbone = model.config, conversion_of(model).backbone
        self._msa, self._lora = backbone.msa, lora
        self._dense_widths: Counter[tuple[int | None, bool]] = Counter()  # by window
        self._sparse_width, self._sparse_layers = 0, 0
        for layer in conversion_of(model).anatomy.layers:
            if self._msa.pattern[layer.number] == "D":
                self._dense_widths[layer.window, layer.chunked] += layer.heads * layer.head_dim
            else:
                self._sparse_width += layer.heads * layer.head_dim
                self._sparse_layers += 1
        self._indexer_weights, self._weights = 0.0, float(config.vocab_size * config.hidden_size)
        for name, parameter in conversion_of(model).layers.named_parameters():
            shape = full_shape(parameter)
            if is_indexer_parameter(name):
                self._indexer_weights += shape.numel()
            elif len(shape) == 3 and "experts" in name and (experts := experts_per_token(config)):
                self._weights += shape.numel() / shape[0] * experts
            else:
                self._weights += count_weights(parameter)

    def step_flops(self, document_lengths: Sequence[int], phase: Phase) -> float:
        msa, lengths = self._msa, np.array(document_lengths, dtype=np.float64)
        # Past its first topk blocks, a query sees topk - 1 whole blocks and on average half of its own.
        early = np.minimum(lengths, msa.topk * msa.block_size)
        late_pairs = (lengths - early) * ((msa.topk - 0.5) * msa.block_size + 0.5)
        seen = attended_pairs(lengths).sum() if phase.dense else (early * (early + 1) / 2 + late_pairs).sum()
        index_width = msa.index_heads * msa.index_dim

        # A matmul costs 2 in the forward pass, and 2 more for each operand that gets a gradient.
        passes = 1 if phase.frozen else 3
        weight_passes = 2 if self._lora and not phase.frozen else passes
        linear = 2 * lengths.sum() * (weight_passes * self._weights + 2 * self._indexer_weights)
        dense = sum(
            width * attended_pairs(lengths, *window).sum() for window, width in self._dense_widths.items()
        )
        attention = 4 * passes * (dense + self._sparse_width * seen)
        scored = sum(n * (n + 1) / 2 * scored_share(n, msa.block_size, msa.index_candidates) for n in lengths)
        selection = 0 if phase.dense else 2 * index_width * scored * msa.pattern.count("F")
        return float(linear + attention + selection + 6 * index_width * seen * self._sparse_layers)
