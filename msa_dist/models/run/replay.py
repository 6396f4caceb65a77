"""Replays a decoding step on a static cache as one CUDA graph, where `generate` would compile it.

The compiler would break its graph at every layer's attention, and the host's time would remain.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msa_dist.models.conversion import conversion_of
from msa_dist.models.run.attention import MaskRequest
from msa_dist.models.run.cache import cached_tokens, is_static, replayable
from msa_dist.models.run.interface import cache_of
from msa_dist.scope import setting

_MOVING = {"input_ids", "position_ids"}


def _captured(step: Callable[[], Any]) -> Callable[[], Any]:
    """Records `step` without running it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def replay() -> Any:
        graph.replay()
        return output

    return replay


def _padding(mask: Any) -> Tensor | None:
    mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
    return mask.padding if isinstance(mask, MaskRequest) else mask


def _addresses(cache: Any) -> list[int]:
    return [x.data_ptr() for layer in cache.layers for x in (layer.keys, layer.values)]


class ReplayedDecoding:
    """Stands for the model in one call of `generate`, whose generated tokens are never padding.

    The first step runs as it is, and the second is recorded. A step that differs runs as it is too: one with
    several tokens, one of the prompt, or one on a cache that beams have moved.
    """

    def __init__(self, model: Any, compile_config: Any = None) -> None:
        self._model = model
        self._inputs: dict[str, Any] | None = None  # with buffers in place of the tensors
        self._addresses: list[int] = []
        self._room = 0  # tokens that the cache is known to have room for, without a wait for the device
        self._replay: Callable[[], Any] | None = None
        self._reads_prompt = False  # `generate` makes another of these for a prompt's chunks
        # A replay runs no Python, and so none of the user's.
        self._has_user_code = bool(conversion_of(model).find_user_code())

    def __call__(self, **inputs: Any) -> Any:
        if not self._can_replay(inputs):
            self._room = 0
            return self._model(**inputs)
        self._room -= 1
        if self._inputs is None:
            self._inputs, self._addresses = self._with_buffers(inputs), _addresses(cache_of(inputs))
            return self._step()
        if _addresses(cache_of(inputs)) != self._addresses:
            return self._model(**inputs)
        for name in _MOVING & inputs.keys():
            self._inputs[name].copy_(inputs[name])
        with torch.cuda.device_of(inputs["input_ids"]):
            self._replay = self._replay or _captured(self._step)
            output = self._replay()
        return type(output)(**dict(output) | {"logits": output.logits.clone()})

    def _can_replay(self, inputs: dict[str, Any]) -> bool:
        cache, tensors = cache_of(inputs), {name for name, x in inputs.items() if isinstance(x, Tensor)}
        wants_more = any(inputs.get(name) for name in inputs if name.startswith("output_"))
        if self._has_user_code or wants_more or not is_static(cache):
            return False
        if not {"input_ids"} <= tensors <= {"attention_mask", *_MOVING} or inputs["input_ids"].shape[1] > 1:
            return False
        if not self._room:  # this waits for the device
            past, padding = cached_tokens(cache), _padding(inputs.get("attention_mask"))
            self._reads_prompt |= not past or (padding is not None and not padding[:, -1].all())
            self._room = 0 if self._reads_prompt else cache.layers[0].max_cache_len - past
        return self._room > 0

    def _with_buffers(self, inputs: dict[str, Any]) -> dict[str, Any]:
        padding, mask = _padding(inputs.get("attention_mask")), None
        if padding is not None and not padding.all():
            mask = padding.new_ones(len(padding), cache_of(inputs).layers[0].max_cache_len, dtype=torch.bool)
            mask[:, : padding.shape[1]] = padding
        return (
            inputs
            | {name: inputs[name].clone() for name in _MOVING & inputs.keys()}
            | {"attention_mask": mask}
        )

    def _step(self) -> Any:
        assert self._inputs is not None
        with setting(replayable, True):
            return self._model(**self._inputs)
