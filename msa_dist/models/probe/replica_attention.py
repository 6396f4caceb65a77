"""Catches a replica's calls of the attention function, and answers them as the family or the op would."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from msa_dist.models.probe.replica import agree
from msa_dist.models.run.attention import SINKS, MaskRequest, check_keywords, eager_attention
from msa_dist.models.run.forward_pass import KEYWORD
from msa_dist.nn.packing import Packing
from msa_dist.op.arguments import MAX_DIM

IMPLEMENTATION = "msa_probe"
_LARGE_SCORES = 30.0  # enough to show the highest cap in use, 50

_thread = threading.local()
AttentionInterface.register(IMPLEMENTATION, lambda *args, **kwargs: _thread.attend(*args, **kwargs))
AttentionMaskInterface.register(IMPLEMENTATION, MaskRequest)


class Request(NamedTuple):
    """One call of the attention function. Tensors are `[batch, heads, tokens, dim]`."""

    module: Any
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    keywords: dict[str, Any]

    @property
    def window(self) -> int | None:
        return getattr(self.mask, "window", None) or self.keywords.get("sliding_window")

    @property
    def is_chunked(self) -> bool:
        return isinstance(self.mask, MaskRequest) and self.mask.is_chunked()

    @property
    def scale(self) -> float:
        return self.keywords.get("scaling") or self.q.shape[-1] ** -0.5

    @property
    def sinks(self) -> Tensor | None:
        return self.keywords.get(SINKS)

    def check(self, name: str, tokens: Tensor) -> None:
        """Raises if the model of this name asks for more than causal attention over these tokens."""
        check_keywords(self.keywords, [KEYWORD])
        if self.v.shape != self.k.shape:
            raise ValueError(
                f"{name} has value heads of another size than its key heads, which MSA does not support"
            )
        if not isinstance(self.mask, MaskRequest | None):
            raise ValueError(f"{name} makes its own attention mask or bias; MSA takes none")
        if self.mask is not None:
            self.mask.check_causal(Packing.of(tokens, None, None, None), {None, self.mask.window})

    def check_window(self, name: str) -> None:
        """Eager attention takes the window from the mask and flash attention from the keyword."""
        mask, stated = self.mask, self.keywords.get("sliding_window")
        if not (isinstance(mask, MaskRequest) and stated in (None, mask.window) and mask.is_the_window()):
            raise ValueError(f"{name}'s mask is not each token's last {self.window} tokens")
        if (size := self.q.shape[3]) % 2 or size > MAX_DIM:
            raise ValueError(f"head_dim is {size}; it must be even and at most {MAX_DIM}")

    def as_the_family_does(self) -> Tensor:
        mask = self.mask.build("eager") if isinstance(self.mask, MaskRequest) else self.mask
        return eager_attention(self.module)(*self[:4], mask, **self.keywords)[0]

    def as_the_op_does(self) -> Tensor:
        """In eager attention's order, since a deep replica would magnify a difference in rounding."""
        tokens = torch.arange(self.q.shape[2], device=self.q.device)
        ages, window = tokens[:, None] - tokens, self.window or len(tokens)
        oldest = tokens[:, None] % window if self.is_chunked else window - 1
        scores = self.q @ self._for_each_head(self.k).mT * self.scale
        scores = scores.masked_fill((ages < 0) | (ages > oldest), -torch.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None, None].expand_as(scores[..., :1])], dim=-1)
        weights = scores.softmax(-1)[..., : len(tokens)]
        return (weights @ self._for_each_head(self.v)).transpose(1, 2).contiguous()

    def token_by_token(self) -> Tensor:
        """No attention at all, so that whatever else mixes tokens shows."""
        return self._for_each_head(self.v).transpose(1, 2).contiguous()

    def is_the_ops(self) -> bool:
        """With scores, and sinks, so large that anything else that the family does to them shows."""
        scores = self.scale * self.q[0, 0] @ self.k[0, 0].T
        large = self._replace(q=self.q * (_LARGE_SCORES / scores.std()))
        with contextlib.ExitStack() as undo:
            if (sinks := self.sinks) is not None:
                if sinks.shape != (self.q.shape[1],):
                    return False
                # In place, since eager attention reads them from its module.
                undo.callback(sinks.copy_, sinks.clone())
                sinks.copy_(torch.linspace(2 * _LARGE_SCORES, -_LARGE_SCORES, len(sinks)))
            return agree(large.as_the_op_does(), large.as_the_family_does())

    def _for_each_head(self, x: Tensor) -> Tensor:
        return x.repeat_interleave(self.q.shape[1] // x.shape[1], dim=1)


@contextlib.contextmanager
def attending(answer: Callable[[Request], Tensor]) -> Iterator[list[Request]]:
    """Gives each call in the block this answer, and yields the list of those calls."""
    requests: list[Request] = []

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
    ) -> Any:
        requests.append(Request(module, query, key, value, attention_mask, keywords))
        return answer(requests[-1]), None

    _thread.attend = attend
    try:
        yield requests
    finally:
        del _thread.attend
