"""From a recipe's `model` section and its config to a converted transformers model."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import safetensors
import torch
import transformers
from transformers.initialization import no_init_weights

from msa_dist.integrations.transformers.conversion import converted_backbone
from msa_dist.integrations.transformers.experts import routed_experts
from msa_dist.integrations.transformers.loading import (
    load_converted,
    load_whole,
    m3_text_model,
    widen_routing_biases,
)
from msa_dist.integrations.transformers.m3 import M3_WITH_VISION
from msa_dist.integrations.transformers.settings import checkpoint_settings
from msa_dist.integrations.transformers.weight_files import weight_files
from msa_dist.nn import (
    convert,
    fuse_layers,
    is_indexer_parameter,
    reconfigure,
    tile_mlp,
    use_fp8,
)
from msa_dist.train.errors import UserError
from msa_dist.train.experts import LORA_TARGET, add_adapters
from msa_dist.train.model_config import (
    blamed_on,
    changeable_settings,
    head_and_embeddings,
    index_shapes,
    is_pretrained,
)
from msa_dist.train.recipe import LoraRecipe, ModelRecipe, Recipe

log = logging.getLogger(__name__)


def weight_dtype(model: ModelRecipe, device: torch.device) -> torch.dtype:
    low_precision = model.dtype == "bfloat16" or (model.dtype == "auto" and device.type == "cuda")
    return torch.bfloat16 if low_precision else torch.float32


def build_model(
    model: ModelRecipe,
    config: Any,
    dtype: torch.dtype,
    *,
    zero3: dict[str, Any] | None = None,
    experts: bool = True,
) -> Any:
    """The converted model, on the CPU. Seed torch first: whatever is not pretrained is drawn at random.

    Given `zero3`, a DeepSpeed config, pretrained weights are partitioned as they load. Random ones never
    are, so that they do not depend on the ZeRO stage or the world size. Without `experts`, pretrained
    routed experts are left for `spread_experts` to read.
    """
    if not is_pretrained(model):
        return _converted(_from_config(config, dtype), model)
    path = str(model.path)
    try:
        if _has_its_own_head(path, config):
            log.warning("%s has an output layer of its own, so that is not tied to the embeddings", path)
            config.tie_word_embeddings = False
        # Loading under zero.Init draws random numbers, which must not change those drawn afterwards.
        with _partitioned_loading(zero3), torch.random.fork_rng(devices=[]):
            network = _load_weights(path, config, dtype, experts)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"model.path: {error}") from error
    return _converted(network, model)


def empty_model(
    config: Any, dtype: torch.dtype, model: ModelRecipe | None = None, *, zero3: dict[str, Any] | None = None
) -> Any:
    """As `build_model`, for a checkpoint to fill: its weights are neither read nor drawn."""
    with _partitioned_loading(zero3), no_init_weights():
        network = _from_config(config, dtype)
    network.tie_weights()
    return _converted(network, model or ModelRecipe())


def _from_config(config: Any, dtype: torch.dtype) -> Any:
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    widen_routing_biases(network)
    return network


def _converted(network: Any, model: ModelRecipe) -> Any:
    changes = changeable_settings(model)
    first_changes = {} if checkpoint_settings(network.config) else changes
    return reconfigure(
        convert(network, backend=model.backend, **index_shapes(model), **first_changes), **changes
    )


def _load_weights(path: str, config: Any, dtype: torch.dtype, experts: bool) -> Any:
    # The hub's kernels are code from the network, and a resumed run, which loads no base, would lack them.
    options: dict[str, Any] = {"dtype": dtype, "use_kernels": False}
    if not checkpoint_settings(config):
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        return load_whole(model_class, path, {"config": config, **options}, experts=experts)
    stored = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    if stored.model_type == M3_WITH_VISION:
        stored.text_config = config
        return m3_text_model(path, {"config": stored, **options}, experts=experts)
    return load_converted(path, "auto", {"config": config, **options}, experts=experts)


def _has_its_own_head(path: str, config: Any) -> bool:
    """Though the config ties it. transformers would keep the flag, or under ZeRO-3 drop the head."""
    if not (tied := head_and_embeddings(config)):
        return False
    files = [safetensors.safe_open(file, "pt") for file in weight_files(path)]
    stored = {key: file for file in files for key in file.keys()}  # noqa: SIM118

    def find(name: str) -> str | None:
        """A file may have other prefixes than the model."""
        tail = ".".join(["", *name.split(".")[-2:]])
        return name if name in stored else next((key for key in stored if f".{key}".endswith(tail)), None)

    pairs = ((find(head), find(embeddings)) for head, embeddings in tied.items())
    return any(
        not torch.equal(stored[head].get_tensor(head), stored[embeddings].get_tensor(embeddings))
        for head, embeddings in pairs
        if head and embeddings
    )


@contextlib.contextmanager
def _partitioned_loading(zero3: dict[str, Any] | None) -> Iterator[None]:
    """transformers builds models under `zero.Init` for as long as such an object lives."""
    switch = transformers.integrations.HfDeepSpeedConfig(zero3) if zero3 else None
    yield
    del switch


def add_lora(network: Any, lora: LoraRecipe) -> Any:
    """Changes `network` in place. Returns peft's wrapper around it, which merges linear layers' adapters."""
    import peft

    linear = [
        name
        for name, module in converted_backbone(network).named_modules(prefix=network.msa_backbone_name)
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
        wrapper = peft.get_peft_model(network, config, autocast_adapter_dtype=False)
    if LORA_TARGET in lora.targets:
        add_adapters(network, lora.rank)
    return wrapper


def tune_layers(network: Any, recipe: Recipe) -> None:
    """All that changes how the layers compute, apart from recomputation, which depends on the phase."""
    if recipe.model.fuse:
        log.info("Fusing the elementwise steps of %d modules", len(fuse_layers(network)))
    if recipe.model.fp8:
        with blamed_on("model.fp8"):
            use_fp8(network, recipe.model.fp8)
    if recipe.memory.mlp_tiles > 1:
        with blamed_on("memory.mlp_tiles"):
            tile_mlp(network, recipe.memory.mlp_tiles)
