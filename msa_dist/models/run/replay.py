"""Replays a decoding step as one CUDA graph, where `generate` would compile it.

The compiler would break its graph at every layer's attention, and the host's time would remain. A dynamic
cache is replayed too, as a static one on its spare room.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from msa_dist.models import transformers_internals as internals
from msa_dist.models.conversion import conversion_of
from msa_dist.models.rotary import rope_types
from msa_dist.models.run.attention import MaskRequest
from msa_dist.models.run.cache import cached_tokens, is_static, replayable, show_tokens, static_twin
from msa_dist.models.run.interface import CACHE_NAMES, cache_of
from msa_dist.models.sharded import has_sharded_weights
from msa_dist.scope import setting

_MOVING = {"input_ids", "position_ids"}
_DEVICES, _FAMILIES = ("cuda",), ("llama", "mistral", "qwen2", "qwen3")
_RECORDABLE_MODULES = ("torch.nn.", "transformers.", "msa_dist.", "peft.tuners.lora.", "peft.utils.")
# A dynamic cache gets room for this many tokens in all its rows together, since more room means a new graph.
_ROOM_FOR_A_GRAPH = 1024


def wants_replay(model: Any, inputs: dict[str, Any], generation: Any) -> bool:
    """Whether `generate` should go through `ReplayedDecoding`.

    Nobody asked for a graph with a dynamic cache, so it gets one only where recording is known to work.
    """
    conversion, device, cache = conversion_of(model), model.device.type, cache_of(inputs)
    # A replay runs no Python, such as the user's or that which gathers weights, and takes no padding.
    if conversion.find_user_code(model) or has_sharded_weights(model) or generation.prefill_chunk_size == 1:
        return False
    if type(cache) is not DynamicCache:
        return getattr(type(model), internals.WANTS_COMPILING)(model, inputs, generation)
    obstacles = (
        generation.disable_compile or generation.num_beams > 1 or generation.is_assistant or cache.offloading,
        model.training or torch.is_autocast_enabled(device) or getattr(model, "is_quantized", False),
        conversion.anatomy.windows or conversion.settings.backend == "torch",
        "longrope" in rope_types(model.config),
        not all(type(module).__module__.startswith(_RECORDABLE_MODULES) for module in model.modules()),
        threading.current_thread() is not threading.main_thread(),  # recording would break other requests
    )
    return device in _DEVICES and model.config.model_type in _FAMILIES and not any(obstacles)


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    """torch's own stream for recording stays on the first device that used it."""
    return torch.cuda.Stream(device)


def _captured(step: Callable[[], Any]) -> Callable[[], Any]:
    """Records `step` without running it."""
    graph, stream = torch.cuda.CUDAGraph(), _stream(torch.cuda.current_device())
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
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


def _is_one_token(inputs: dict[str, Any]) -> bool:
    """With nothing else that changes from step to step, and no output but the logits."""
    tensors = {name for name, x in inputs.items() if isinstance(x, Tensor)}
    if any(inputs.get(name) for name in inputs if name.startswith("output_")):
        return False
    return _MOVING <= tensors <= {"attention_mask", *_MOVING} and inputs["input_ids"].shape[1] == 1


def _is_plain(cache: Any, dtype: torch.dtype) -> bool:
    layers = (type(x) is DynamicLayer and x.is_initialized for x in cache.layers)
    return all(layers) and all(x.keys.dtype == x.values.dtype == dtype for x in cache.layers)


class ReplayedDecoding:
    """Stands for the model in one call of `generate`, whose generated tokens are never padding.

    The first step runs as it is, and the second is recorded. From a step that differs, all run as they are:
    one with several tokens, one of the prompt, or one on a cache that beams have moved.
    """

    def __init__(self, model: Any, compile_config: Any = None) -> None:
        self._model, self._is_off = model, False
        self._inputs: dict[str, Any] = {}  # with a static cache, and buffers in place of the tensors
        self._replay: Callable[[], Any] | None = None
        self._addresses: list[int] = []
        self._first = self._past = self._end = 0  # places in the cache, known without a wait for the device

    def __call__(self, **inputs: Any) -> Any:
        self._is_off = self._is_off or not self._can_replay(inputs)
        if self._is_off:
            return self._model(**inputs)
        for name in _MOVING:
            self._inputs[name].copy_(inputs[name])
        with torch.cuda.device_of(inputs["input_ids"]):
            if self._past == self._first + 1:
                self._replay = _captured(self._step)
            output = (self._replay or self._step)()
        self._past += 1
        if not is_static(cache := cache_of(inputs)):
            show_tokens(cache_of(self._inputs), cache, self._past)
        own = dict.fromkeys(output.keys() & CACHE_NAMES, cache) | {"logits": output.logits.clone()}
        return type(output)(**dict(output) | own)

    def _can_replay(self, inputs: dict[str, Any]) -> bool:
        if not _is_one_token(inputs):
            return False
        if self._past == self._end:
            return self._begin(inputs)
        cache = cache_of(inputs)
        was_cropped = not is_static(cache) and cached_tokens(cache) != self._past
        return _addresses(cache) == self._addresses and not was_cropped

    def _begin(self, inputs: dict[str, Any]) -> bool:
        """Prepares for as many steps as the cache has room for, if it can. It waits for the device."""
        cache, padding, mask = cache_of(inputs), _padding(inputs.get("attention_mask")), None
        self._inputs, self._replay = {}, None  # which frees a dynamic cache's outgrown tensors
        self._first = self._past = cached_tokens(cache)
        reads_prompt = not self._past or (padding is not None and not padding[:, -1].all())  # its last chunk
        if reads_prompt or not (is_static(cache) or _is_plain(cache, self._model.dtype)):
            return False
        room = 1 + _ROOM_FOR_A_GRAPH // len(inputs["input_ids"])
        static = cache if is_static(cache) else static_twin(cache, self._model.config, room)
        self._end, self._addresses = static.layers[0].max_cache_len, _addresses(cache)
        if self._past == self._end:  # the model will say that it is full
            return False
        if padding is not None and not padding.all():
            mask = padding.new_ones(len(padding), self._end, dtype=torch.bool)
            mask[:, : padding.shape[1]] = padding
        buffers = {name: inputs[name].clone() for name in _MOVING} | {"attention_mask": mask}
        self._inputs = inputs | buffers | dict.fromkeys(inputs.keys() & CACHE_NAMES, static)
        return True

    def _step(self) -> Any:
        with setting(replayable, True):
            return self._model(**self._inputs)
