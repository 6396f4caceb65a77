"""Puts compiled kernels in place of a family's gated activation, RoPE, float32 norms and loss."""

from torch import nn

from msa_dist.models.conversion import conversion_of
from msa_dist.nn.fused import FusedRope


def fuse_layers(model: nn.Module) -> list[str]:
    """Compiles a converted model's elementwise steps, and returns the names of the modules that changed.

    A module changes only if a probe finds that it computes what the kernel does.
    """
    conversion = conversion_of(model)
    from msa_dist.models.layers.attention import use_standard_attention
    from msa_dist.models.probe.kernels import fusable_modules
    from msa_dist.models.probe.probe import running_replica
    from msa_dist.models.probe.replica import isolated

    changed = []
    for name, found in isolated(lambda: list(fusable_modules(running_replica(conversion.backbone)[0]))):
        if conversion.use_fast_forward(conversion.module(name), *found):
            changed.append(name)
    for layer in conversion.anatomy.layers:
        attention = conversion.module(layer.name)
        if conversion.runs_fast_forward(attention):
            use_standard_attention(conversion, attention, FusedRope)
        if layer.tables is not None:  # its indexer, at least
            changed.append(layer.name)
    conversion.fused = True
    return changed
