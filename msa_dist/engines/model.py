"""From a recipe's `model` section and its config to a converted transformers model."""

import contextlib
import copy
import importlib.util
import logging
import re
from collections.abc import Iterator
from typing import Any

import safetensors
import torch
import torch.distributed as dist
import transformers
from transformers.initialization import no_init_weights

from msa_dist.cluster.ranks import failing_together, from_every_rank
from msa_dist.cluster.startup import launched_ranks
from msa_dist.engines.quantize import quantize
from msa_dist.errors import UserError
from msa_dist.experts.find import routed_experts
from msa_dist.experts.spread import LORA_TARGET, add_adapters
from msa_dist.integrations.deepspeed.internals import partition
from msa_dist.models import transformers_internals as internals
from msa_dist.models.adapters import leave_indexers
from msa_dist.models.conversion import conversion_of, find_conversion
from msa_dist.models.load.placeholders import Skipped, leave_meta, weights_on_meta
from msa_dist.models.load.pretrained import load_text_model, load_whole, widen_routing_biases
from msa_dist.models.load.stored_weights import stored_weights
from msa_dist.models.load.text_model import is_multimodal, model_class, with_text_config
from msa_dist.models.m3 import freeze_routers
from msa_dist.models.quantized import count_weights
from msa_dist.models.settings import checkpoint_settings
from msa_dist.models.sharded import gathered
from msa_dist.nn import convert, fuse_layers, is_indexer_parameter, reconfigure, use_fp8
from msa_dist.nn.nf4 import import_bitsandbytes
from msa_dist.recipe.keys import LoraRecipe, ModelRecipe, Recipe
from msa_dist.recipe.model_config import (
    blamed_on,
    changeable_settings,
    head_and_embeddings,
    index_shapes,
    is_pretrained,
)

log = logging.getLogger(__name__)


def weight_dtype(model: ModelRecipe, device: torch.device) -> torch.dtype:
    low_precision = model.dtype == "bfloat16" or (model.dtype == "auto" and device.type == "cuda")
    return torch.bfloat16 if low_precision else torch.float32


def build_model(
    model: ModelRecipe,
    config: Any,
    dtype: torch.dtype,
    skipped: Skipped = lambda name: False,
    zero3: dict[str, Any] | None = None,
    *,
    device: torch.device | None = None,
    trains: bool = True,
) -> Any:
    """The converted model, on the CPU. Seed torch first: what is not pretrained is drawn at random.

    Reading pretrained weights is collective, and leaves out the `skipped` ones. Given `zero3`, a DeepSpeed
    config, the ranks share the reading and partition the weights. Random ones are built whole, so that they
    depend neither on the ZeRO stage nor on the ranks. `device` is where weights are quantized.
    """
    if not is_pretrained(model):
        return _converted(_quantized(_from_config(config, dtype), model, device), model)
    path, frozen = str(model.path), not trains or _has_frozen_base(model)
    # What loading draws must not change later random numbers.
    with torch.random.fork_rng(devices=[]):
        with _reading():
            has_head = launched_ranks()[0] == 0 and _has_its_own_head(path, config)
        if from_every_rank(has_head)[0]:
            log.warning("%s has an output layer of its own, so that is not tied to the embeddings", path)
            config.tie_word_embeddings = False
        if zero3:
            network = _load_partitioned(path, config, dtype, skipped, zero3, frozen)
        else:
            network = _load_weights(path, config, dtype, skipped, frozen)
    return _converted(_quantized(network, model, device), model)


def empty_model(
    config: Any,
    dtype: torch.dtype,
    model: ModelRecipe | None = None,
    skipped: Skipped = lambda name: False,
    zero3: dict[str, Any] | None = None,
) -> Any:
    """As `build_model`, for a checkpoint to fill: its weights are neither read nor drawn."""
    model = model or ModelRecipe()
    network = _empty(config, dtype, skipped, zero3, _has_frozen_base(model))
    return _converted(_quantized(network, model, None), model)


def _has_frozen_base(model: ModelRecipe) -> bool:
    return model.lora.rank > 0 and is_pretrained(model)


def _quantized(network: Any, model: ModelRecipe, device: torch.device | None) -> Any:
    """Before `convert`, so that new indexers imitate these weights. With no `device`, only their shapes."""
    if model.quantize:
        with blamed_on("model.quantize"):
            quantize(network, device)
        sizes = [(count_weights(x), x.dtype == torch.uint8) for x in network.parameters()]
        share = sum(size * packed for size, packed in sizes) / sum(size for size, _ in sizes)
        log.info("%.0f%% of the weights are in NF4. Embeddings and stacked experts never are", 100 * share)
    return network


def _empty(
    config: Any, dtype: torch.dtype, skipped: Skipped, zero3: dict[str, Any] | None, frozen: bool
) -> Any:
    # transformers builds under `zero.Init` for as long as this object lives.
    partitioning = transformers.integrations.HfDeepSpeedConfig(zero3) if zero3 else None
    with contextlib.nullcontext() if partitioning else weights_on_meta(), no_init_weights():
        network = _from_config(config, dtype)
    del partitioning
    if frozen:
        freeze_routers(network)
    leave_meta(network, skipped)
    return network


def _load_partitioned(
    path: str, config: Any, dtype: torch.dtype, skipped: Skipped, zero3: dict[str, Any], frozen: bool
) -> Any:
    """Loads under ZeRO-3, each rank reading some layers. transformers reads all on one rank, or on all."""
    network = _empty(copy.deepcopy(config), dtype, skipped, zero3, frozen)
    parts = dict.fromkeys(_part(name) for name, _ in network.named_parameters())
    readers = {part: place % dist.get_world_size() for place, part in enumerate(parts)}

    def unread(name: str) -> bool:
        return skipped(name) or readers.get(_part(name)) != dist.get_rank()

    read = _load_weights(path, config, dtype, unread, frozen)
    if find_conversion(read) is not None:  # the files have indexers, which are partitioned too
        convert(network)
        partition(list(network.parameters()), like=next(network.parameters()))
    with torch.no_grad():
        for name, weight in network.named_parameters():
            with gathered([] if skipped(name) else [weight], write=True, writer=readers[_part(name)]):
                if not unread(name):
                    weight.copy_(read.get_parameter(name))
        for name, buffer in read.named_buffers():
            network.get_buffer(name).copy_(buffer)
    network.generation_config = read.generation_config
    return network


def _part(name: str) -> str:
    """What one rank reads: a whole layer, since a stored tensor may give several of its weights."""
    return re.sub(r"(\.\d+)\..*", r"\1", name)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Collective. Raises any rank's failure to read on all ranks, as one of `model.path`."""
    with failing_together():
        try:
            yield
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise UserError(f"model.path: {error}") from error
        except RuntimeError as error:
            if "ignore_mismatched_sizes" not in str(error):  # an option that a recipe does not have
                raise
            reason = "its weights have other shapes than the config's: change no width in model.config"
            raise UserError(f"model.path: {reason}") from error


def _from_config(config: Any, dtype: torch.dtype) -> Any:
    network = internals.from_config(model_class(config), config, dtype=dtype)
    widen_routing_biases(network)
    return network


def _converted(network: Any, model: ModelRecipe) -> Any:
    """The changes apply once: a short pattern with a D would make more layers dense each time."""
    changes = changeable_settings(model)
    if checkpoint_settings(network.config):
        return reconfigure(convert(network, backend=model.backend, **index_shapes(model)), **changes)
    return convert(network, backend=model.backend, **index_shapes(model), **changes)


@_reading()
def _load_weights(path: str, config: Any, dtype: torch.dtype, skipped: Skipped, frozen: bool) -> Any:
    # The hub's kernels are code from the network, and a resumed run, which loads no base, would lack them.
    options: dict[str, Any] = {"dtype": dtype, "use_kernels": False}

    def prepare(network: Any) -> None:
        if checkpoint_settings(config):  # the files have indexers
            convert(network.eval())
        if frozen:
            freeze_routers(network)

    if is_multimodal(stored := transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)):
        return load_text_model(
            path, {"config": with_text_config(stored, config), **options}, skipped, prepare
        )
    return load_whole(model_class(config), path, {"config": config, **options}, skipped, prepare)


def _has_its_own_head(path: str, config: Any) -> bool:
    """Whether the files hold a head that differs from the embeddings, though the config ties the two."""
    if not (tied := head_and_embeddings(config)):
        return False
    stored = stored_weights(path, torch.float32)

    def find(name: str) -> str | None:
        """A weight's key in the files, which may have other prefixes than the model."""
        tail = ".".join(["", *name.split(".")[-2:]])
        return name if name in stored else next((key for key in stored if f".{key}".endswith(tail)), None)

    pairs = ((find(head), find(embeddings)) for head, embeddings in tied.items())
    return any(
        not torch.equal(stored[head][...], stored[embeddings][...])
        for head, embeddings in pairs
        if head and embeddings
    )


def add_lora(network: Any, lora: LoraRecipe) -> Any:
    """Adds the adapters in place. Returns peft's wrapper, which can merge those of linear layers."""
    if importlib.util.find_spec("bitsandbytes"):  # or peft would
        import_bitsandbytes()
    import peft

    conversion = conversion_of(network)
    linear = [
        name
        for name, module in conversion.backbone.named_modules(prefix=conversion.anatomy.backbone)
        if isinstance(module, torch.nn.Linear) and not is_indexer_parameter(f"{name}.weight")
    ]
    kinds = {name.rpartition(".")[2] for name in linear}
    kinds |= {LORA_TARGET} if routed_experts(network) else set()
    if not lora.targets or not kinds.issuperset(lora.targets):
        raise UserError(f"model.lora.targets is {lora.targets}; choose from {sorted(kinds)}")
    targets = [name for name in linear if name.rpartition(".")[2] in lora.targets]
    wrapper = network
    if targets:
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
        wrapper = peft.get_peft_model(network, leave_indexers(config), autocast_adapter_dtype=False)
        for layer in map(network.get_submodule, targets):  # peft cannot tell from a packed weight
            torch.nn.ModuleList([layer.lora_A, layer.lora_B]).to(network.dtype)
    if LORA_TARGET in lora.targets:
        add_adapters(network, lora.rank)
    return wrapper


def tune_layers(network: Any, recipe: Recipe) -> None:
    """Applies fusion and FP8. What saves memory is set later, since it depends on the phase."""
    if recipe.model.fuse:
        log.info("Fusing the elementwise steps of %d modules", len(fuse_layers(network)))
    if recipe.model.fp8:
        with blamed_on("model.fp8"):
            use_fp8(network, recipe.model.fp8)
