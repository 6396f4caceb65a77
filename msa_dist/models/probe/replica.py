"""A replica of a model that runs anywhere in moments, whatever its size and wherever its weights are.

It has the model's classes, shapes and settings, and made-up float32 weights. So what it shows holds for
weights that are on the meta device, partitioned by ZeRO-3, or still zero, and is the same on every rank.
"""

import contextlib
import copy
import logging
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from msa_dist.models import m3
from msa_dist.models import transformers_internals as internals
from msa_dist.models.conversion import ATTRIBUTE
from msa_dist.models.quantized import is_quantized
from msa_dist.models.rotary import is_rotary
from msa_dist.models.sharded import full_shape
from msa_dist.nn.indexer import Indexer
from msa_dist.torch_internals import hide_from_global_hooks

Result = TypeVar("Result")

TOKENS = 12
_LARGE = 2**16  # elements
_RANK = 32
# Far above float32's and TF32's rounding, and far below what a different computation does to these weights.
_TOLERANCE = 3e-3
_ATTACHED = {"msa", ATTRIBUTE, *internals.NOTES}


class _LargeWeight(Tensor):
    """Overlapping rows of one short vector. A product with it reads only its first few inputs."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.linear and len(args) > 1 and isinstance(args[1], cls):
                args = (args[0][..., :_RANK], args[1][:, :_RANK], *args[2:])
            elif name in ("matmul", "__matmul__", "mm", "bmm", "addmm") and isinstance(args[-1], cls):
                args = (*args[:-2], args[-2][..., :_RANK], args[-1][..., :_RANK, :])
            result = function(*args, **kwargs)
            source = args[0] if args and isinstance(args[0], cls) else None
            if source is None or not isinstance(result, Tensor) or result.dim() < 2:
                return result
            is_view = result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
            return result.as_subclass(cls) if is_view else result


def _made_up(name: str, shape: torch.Size, generator: torch.Generator, device: torch.device) -> Tensor:
    """Gains are positive, and a product keeps the size of its input."""
    if len(shape) < 2:
        values = torch.rand(shape, generator=generator)
        return (0.02 * values if "bias" in name else 0.5 + values / 2).to(device)
    if shape.numel() < _LARGE:
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(device)
    vector = torch.randn(sum(shape), generator=generator).to(device) / _RANK**0.5
    return vector.as_strided(shape, [1] * len(shape)).as_subclass(_LargeWeight)


def own_configs(model: nn.Module) -> None:
    """Gives the model its own copies of its configs, which other models may have been built from too."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _is_indexer(name: str, module: nn.Module) -> bool:
    """Ours, also in peft's wrapper."""
    return name == "indexer" and any(isinstance(part, Indexer) for part in module.modules())


def skeleton(module: nn.Module, made: dict[int, Any] | None = None) -> nn.Module:
    """The tree of modules without what has been attached to it: hooks, patched forwards, our indexers."""
    made = {} if made is None else made
    if id(module) not in made:
        own_class = next(cls for cls in type(module).__mro__ if not cls.__name__.startswith("FSDP"))
        replica: nn.Module = object.__new__(nn.Linear if is_quantized(module) else own_class)
        made[id(module)] = replica
        for name, value in vars(module).items():
            if name not in _ATTACHED and not callable(getattr(type(replica), name, None)):
                vars(replica)[name] = value
        nn.Module.__init__(replica)
        hide_from_global_hooks(replica)  # a profiler's would take the replica's passes for the model's
        replica._parameters, replica._buffers = dict(module._parameters), dict(module._buffers)
        if isinstance(module, nn.Linear) and is_quantized(module):
            dense = torch.empty(module.out_features, module.in_features, device="meta")
            replica._parameters["weight"] = nn.Parameter(dense, requires_grad=False)
        for name, child in module._modules.items():
            replica._modules[name] = (
                None if child is None or _is_indexer(name, child) else skeleton(child, made)
            )
    return made[id(module)]


class Replica:
    """Make and use it inside `isolated`. It starts with eager attention, the form that every family has."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.model: Any = skeleton(model).eval()
        own_configs(self.model)
        self._fill(self.model, self.model, {})
        self.use_attention("eager")
        config: Any = self.model.config
        special = [*vars(config).items(), *vars(config.get_text_config()).items()]
        taken = {value for name, value in special if "token" in name and type(value) is int}
        vocabulary = min(getattr(config.get_text_config(), "vocab_size", 64), 64)
        plain = torch.tensor([token for token in range(vocabulary) if token not in taken] or [0])
        self.tokens = plain[torch.randint(len(plain), (1, TOKENS), generator=self.generator)].to(device)

    def _fill(self, module: nn.Module, owner: Any, made: dict[int, Any]) -> None:
        owner = module if isinstance(module, PreTrainedModel) else owner
        for name, parameter in module._parameters.items():
            if parameter is not None:
                if id(parameter) not in made:
                    values = _made_up(name, full_shape(parameter), self.generator, self.device)
                    made[id(parameter)] = made[id(values)] = values
                module._parameters[name] = made[id(parameter)]
        buffers = {name: buffer for name, buffer in module._buffers.items() if buffer is not None}
        for name, buffer in buffers.items():
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            values = torch.ones(buffer.shape) if buffer.is_meta else buffer.detach()
            module._buffers[name] = values.to(self.device, dtype, copy=True)
        if not module._parameters and (is_rotary(module) or any(x.is_meta for x in buffers.values())):
            internals.compute_buffers(owner, module)
        for child in module.children():
            self._fill(child, owner, made)

    def use_attention(self, implementation: str) -> None:
        for module in self.model.modules():
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                internals.set_attention(config, implementation)
                internals.use_eager_experts(config)

    def __call__(self, tokens: Tensor | None = None, **keywords: Any) -> Any:
        tokens = self.tokens if tokens is None else tokens
        return self.model(input_ids=tokens, use_cache=False, return_dict=True, **keywords)

    def result(self, tokens: Tensor | None = None, **keywords: Any) -> Tensor:
        """The logits, or a bare backbone's hidden states."""
        output = self(tokens, **keywords)
        return output["logits" if "logits" in output else "last_hidden_state"]


def agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    # Some families rule tokens out by the lowest float.
    actual, expected = (x.where(expected > -1e30, 0) for x in (actual, expected))
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())


@contextlib.contextmanager
def _plain_process() -> Iterator[None]:
    """Suspends what loading sets for all threads, and keeps the replica's warnings to itself."""
    partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    with contextlib.ExitStack() as undo:
        if partitioning is not None:
            partitioning.shutdown_init_context()
            undo.callback(partitioning.restore_init_context)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # On these many tiny products, the thread pools of several processes get in each other's way.
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        log = logging.getLogger("transformers")
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        # Or a warning that is given once, such as that of a slow path, would be spent on the replica.
        undo.callback(logging.Logger.warning_once.cache_clear)  # type: ignore[attr-defined]
        undo.enter_context(torch.random.fork_rng(devices=[]))
        yield


def isolated(work: Callable[[], Result]) -> Result:
    """Runs it on a new thread, which has none of the caller's default device, autocast or dispatch modes."""
    with _plain_process(), ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.no_grad()(work)).result()


def running_replica(model: Any) -> tuple[Replica, Tensor]:
    """A replica and its result: on the CPU, or on this rank's GPU if the model's kernels need one."""
    devices = [torch.device("cpu")]
    if torch.cuda.is_available():
        own = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        devices.append(model.device if model.device.type == "cuda" else own)
    for device in devices:
        try:
            replica = Replica(model, device)
            m3.make_dense(replica.model)
            return replica, replica.result()
        except Exception as error:
            failure = error
    raise ValueError(
        f"{type(model).__name__} cannot be examined, since it does not run on input_ids alone: {failure!r}"
    ) from failure


def survives(model: Any, change: Callable[[Any], object]) -> bool:
    """Whether a replica of the model gives the same result after `change`, which may return a new forward."""

    def compare() -> bool:
        replica, expected = running_replica(model)
        try:
            forward = change(replica.model)
            return agree(forward(replica.tokens) if callable(forward) else replica.result(), expected)
        except Exception:  # the change took something for granted
            return False

    return isolated(compare)
