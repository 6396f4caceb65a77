"""Puts compiled kernels in place of a family's gated activation, RoPE, float32 norms and loss."""

from torch import nn

from msa_dist.models.conversion import conversion_of
from msa_dist.models.layers.kernel import Kernel
from msa_dist.nn.fused import FusedRope


def fuse_layers(model: nn.Module) -> list[str]:
    """Compiles a converted model's elementwise steps, and returns the names of the modules that changed.

    A module changes only if a probe finds that it computes what the kernel does.
    """
    conversion = conversion_of(model)
    from msa_dist.models.layers.attention import attention_kernel
    from msa_dist.models.probe.kernels import fusable_modules
    from msa_dist.models.probe.probe import running_replica
    from msa_dist.models.probe.replica import isolated

    changed = []
    for name, found in isolated(lambda: list(fusable_modules(running_replica(conversion.backbone)[0]))):
        module = conversion.module(name)
        if conversion.use_kernel(module, Kernel(module, *found)):
            changed.append(name)
    for layer in conversion.anatomy.layers:
        attention = conversion.module(layer.name)
        if conversion.runs_kernel(attention):
            conversion.use_kernel(attention, attention_kernel(attention, FusedRope))
        if layer.tables is not None:  # its indexer, at least
            changed.append(layer.name)
    conversion.fused = True
    return changed
