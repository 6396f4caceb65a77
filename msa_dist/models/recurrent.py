"""The mixers that are a convolution or a recurrence, as in hybrid models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache

from msa_dist.models.anatomy import Mixer, Place, argument_at
from msa_dist.models.mixers import find_pass
from msa_dist.models.overrides import Wrapper, is_patched
from msa_dist.models.recurrent_forwards import Forward
from msa_dist.models.run.forward_pass import KEYWORD, ForwardPass, current_pass
from msa_dist.nn.user_code import Definition
from msa_dist.op.tracing import untraced
from msa_dist.recurrent import has_kernels, wants_kernels
from msa_dist.scope import setting

# Of the family's file. Whoever replaces one changes what the module computes.
_FUNCTIONS = ["causal_conv1d_fn", "causal_conv1d_forward", "torch_chunk_gated_delta_rule", "l2norm"]
_FUNCTIONS += ["mamba2_chunk_scan", "mamba2_scan_forward"]


@dataclass(frozen=True)
class Recurrence(Mixer):
    """A gated delta rule, a Mamba-2 scan or a short convolution. It packs and shards.

    The module's own forward serves a cache, and rows of one document unless there are kernels for ours.
    """

    recurs = True

    number: int  # of its decoder layer
    hidden: Place
    forward: Forward

    def prepare(self, module: Any, loaded_with: str) -> Wrapper:
        return partial(self.around, Definition(module, _FUNCTIONS))

    @untraced
    def around(
        self, probed: Definition, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if (this := find_pass(args, kwargs) or current_pass.get()) is None or not this.has_begun:
            raise RuntimeError(
                f"{self.name} was called without the {KEYWORD} keyword, which holds its packing: call the "
                "model or its backbone, and let a patched forward pass its keywords on"
            )
        kwargs.pop(KEYWORD, None)
        hidden, packing = argument_at(self.hidden, *args, **kwargs), this.packing
        if packing is None or any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
            return forward(*args, **kwargs)
        changed = is_patched(module) or this.conversion.is_users_class(module) or not probed.describes(module)
        if packing.one_document_a_row:
            is_faster = wants_kernels(this.conversion.settings.backend, hidden.device) and has_kernels()
            if changed or packing.real is not None or not is_faster:
                return forward(*args, **kwargs)
        elif changed:
            raise ValueError(
                f"{self.name} has a forward or a setting of your own, with which it can neither keep packed "
                "documents apart nor be sharded: change its children instead, or its settings before convert"
            )
        return packing.unpack(self._mix(this, module, packing.pack(hidden).squeeze(0))[None])

    def _mix(self, this: ForwardPass, module: Any, x: Tensor) -> Tensor:
        scans, shards = this.scanning
        if shards is None:
            return self.forward(module, scans, x)
        return shards.to_layout(self.forward(module, scans, shards.from_layout(x)))


class PassingLayer(Mixer):
    """A decoder layer that hands no keyword on to its `Recurrence`, which needs the pass when recomputed."""

    def prepare(self, module: Any, loaded_with: str) -> Wrapper:
        return self.around

    @untraced
    def around(self, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with setting(current_pass, find_pass(args, kwargs) or current_pass.get()):
            return forward(*args, **kwargs)


class OwnRecurrence(Mixer):
    """It would read across the start of a document or a shard."""

    unpackable = "it mixes tokens by a kind of convolution or recurrence that msa_dist does not compute"
