"""`msa-dist` with cuDNN's dense attention in every layer, on one document and one device.

    python -m benchmarks.cudnn_rank train --model.index_share D --data.packing concatenate ...

All else is the trainer's own, and a layer whose attention the budget keeps does not run it again.
"""

from typing import Any

import torch.nn.functional as F
from msa_dist.memory.checkpoint import Run, Slot, slot_for
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from msa_dist.cli import main
from msa_dist.nn import MSACall


class Keeping(TorchDispatchMode):
    def __init__(self, slot: Slot | None) -> None:
        super().__init__()
        self._slot = slot

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        slot = self._slot
        if slot is None or not operation.__name__.startswith("_scaled_dot_product"):
            return operation(*args, **kwargs or {})
        if slot.run is Run.FIRST:
            slot.note = operation(*args, **kwargs or {})
        results = tree_map_only(Tensor, Tensor.detach, slot.note)
        if slot.run is Run.FOR_BACKWARD:
            slot.note = None
        return results


def attend(
    call: MSACall,
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Any,
    softmax_scale: Any = None,
    **features: Any,
) -> Tensor:
    if (
        index is not None
        or any(value is not None for value in features.values())
        or call.layout is None
        or call.layout.distributed
        or len(call.layout.documents.lengths) > 1
    ):
        raise ValueError(
            "this needs --model.index_share D, no window or sinks, one rank, and one document at a time"
        )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with (
        sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION),
        Keeping(slot_for(layer)),
    ):
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=softmax_scale, enable_gqa=True
        ).transpose(1, 2)


if __name__ == "__main__":
    MSACall.attend = attend
    main()
