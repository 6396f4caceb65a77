"""The private parts of transformers that a conversion relies on."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from msa_dist.models.saved_attention import allow_building

# The methods through which transformers replaces forwards with hub kernels, at each `train()` and `eval()`,
# and sets each layer's checkpoint function.
SETS_KERNELS, SETS_CHECKPOINTING = "set_use_kernels", "_set_gradient_checkpointing"
WANTS_COMPILING = "_valid_auto_compile_criteria"
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
# What a model notes about hooks and kernels that its replica does not have.
NOTES = {"_output_capturing_hooks_installed", "_use_kernels"}
QUANTIZATION_NOTES = {"hf_quantizer", "is_loaded_in_4bit", "is_quantized", "quantization_method"}


def attention_of(config: Any) -> str:
    """The name of its attention implementation."""
    return config._attn_implementation


def set_attention(config: Any, implementation: str) -> None:
    """For this config alone. The public setter also changes a vision tower's."""
    config._attn_implementation_internal = implementation


def use_eager_experts(config: Any) -> None:
    config._experts_implementation_internal = "eager"


def default_attention(model: Any) -> str:
    return "sdpa" if model._supports_sdpa else "eager"


def enable_checkpointing(model: Any, function: Callable[..., Any]) -> None:
    """The public switch also makes embeddings require gradients, which costs a frozen backbone a backward."""
    getattr(model, SETS_CHECKPOINTING)(enable=True, gradient_checkpointing_func=function)


def loss_choice(model: nn.Module) -> tuple[Any, str | None]:
    """Any loss function that was put on the model, and the name of the one that it takes otherwise."""
    return vars(model).get("_loss_function"), getattr(model, "loss_type", None)


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """As the Auto classes' `from_config`, for any class."""
    allow_building()
    return model_class._from_config(config, **options)


def loading_from(model_class: Any, read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """The members of a subclass whose `from_pretrained` takes the slices that `read` gives for a dtype."""
    from transformers.integrations import is_deepspeed_zero3_enabled

    def load(model: Any, _: Any, files: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
        slices: dict[str, Any] | None = read(settings.dtype)
        if slices and all(hasattr(x, "get_dtype") for x in slices.values()):  # the files' own
            slices = None
        elif slices and is_deepspeed_zero3_enabled():
            slices = {key: x[...] for key, x in slices.items()}
        return model_class._load_pretrained_model(model, slices, files, settings, *args, **kwargs)

    return {"_load_pretrained_model": staticmethod(load)}


def names_of_keys(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """The tensor that each stored key is loaded into. `revert_weight_conversion` then gives such keys."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    kinds = [[x for x in conversions if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter)]
    names = {key: rename_source_key(key, *kinds, model.base_model_prefix, state)[0] for key in keys}
    model._weight_conversions = [x for x in conversions if x.was_used()]
    return {key: key if key in state and name not in state else name for key, name in names.items()}


def was_loaded(model: nn.Module) -> bool:
    """Whether `from_pretrained` has filled it."""
    return any("_weight_conversions" in vars(module) for module in model.modules())


def save_under_own_names(model: Any) -> None:
    """`save_pretrained` then neither renames nor fuses weights."""
    model._weight_conversions = []


def settle_saved_names(model: Any) -> None:
    """`revert_weight_conversion` then no longer walks a model that was not loaded, at each call."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    if getattr(model, "_weight_conversions", None) is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [x for x in conversions if not isinstance(x, PrefixChange)]


def compute_buffers(model: Any, module: nn.Module) -> None:
    """As after loading, since the meta device has no values."""
    model._init_weights(module)
