"""How long and how fast indexers should learn, for recipes and for `prepare_trainer` alike."""

import torch
import torch.distributed as dist
from torch import nn

from msa_dist.models.sharded import gathered, whole
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Indexer
from msa_dist.parallel.mesh import communication_device

MOST_WARMUP_STEPS = 100
# A step of AdamW moves a weight by about its rate. The measured 4.8e-3 is this share of SmolLM2's 0.18.
_SHARE_OF_A_WEIGHT = 0.027


def warmup_steps(all_steps: int) -> int:
    return min(all_steps // 10, MOST_WARMUP_STEPS)


def warmup_length(settings: MSAConfig) -> int:
    """Long enough that most queries have blocks to leave out."""
    return 4 * settings.topk * settings.block_size


@torch.no_grad()
def indexer_rate(model: nn.Module, *, trained: bool) -> tuple[float, str]:
    """Collective. AdamW's peak rate for the indexers, and its reason. Trained ones need only follow."""
    sums = torch.zeros(2, dtype=torch.float64)
    for indexer in (module for module in model.modules() if isinstance(module, Indexer)):
        weights = [weight for name, weight in indexer.named_parameters() if name.endswith("_proj.weight")]
        with gathered(weights):
            for values in map(whole, weights):
                sums += torch.tensor([values.float().square().sum().item(), values.numel()])
    if dist.is_initialized():  # a pipeline stage has only its own
        dist.all_reduce(sums := sums.to(communication_device()))
    size = (sums[0] / sums[1].clamp(min=1)).sqrt().item()
    rate = _SHARE_OF_A_WEIGHT * size / (10 if trained else 1)
    return float(f"{rate:.2g}"), f"for {'trained' if trained else 'new'} weights of about {size:.2g}"
