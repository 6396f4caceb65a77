"""What vLLM calls through its entry point, in each of its processes."""

from typing import Any

from vllm import ModelRegistry
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.transformers_utils.config import get_config_parser, register_config_parser

from msa_dist.integrations.vllm.servable import ARCHITECTURES, PAGE, adapt_config, checked_settings


def register() -> None:
    class Parser(type(get_config_parser("hf"))):  # type: ignore[misc]
        def parse(self, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any]:
            stored, config = super().parse(*args, **kwargs)
            adapt_config(config)
            return stored, config

    # A converted model names its base's architecture, so only its config tells it from a dense one.
    register_config_parser("hf")(Parser)
    for name in set(ARCHITECTURES.values()):
        ModelRegistry.register_model(name, f"{__package__}.models:{name}")
        MODELS_CONFIG_MAP[name] = _Options


class _Options(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        cache, parallel = vllm_config.cache_config, vllm_config.parallel_config
        unusable = {
            "--block-size": cache.user_specified_block_size and cache.block_size != PAGE,
            "--kv-cache-dtype": cache.cache_dtype != "auto",
            "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
            "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
            "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        }
        for option in filter(unusable.get, unusable):
            raise ValueError(f"msa_dist cannot serve a sparse model with this {option}: leave it out")
        cache.block_size, cache.user_specified_block_size = PAGE, True
        settings = checked_settings(vllm_config.model_config.hf_config)  # again, after --hf-overrides
        pattern, key_heads, ranks = settings.pattern, settings.index_key_heads, parallel.tensor_parallel_size
        if key_heads and key_heads % ranks and ranks % key_heads:
            raise ValueError(
                f"--tensor-parallel-size must be a factor or a multiple of the {key_heads} index key heads"
            )
        for stage in range(stages := parallel.pipeline_parallel_size):
            first, end = get_pp_indices(len(pattern), stage, stages)
            if pattern[first:end].lstrip("D").startswith("S"):
                raise ValueError(
                    f"pipeline stage {stage} would have layers {pattern[first:end]}, without the F layer "
                    "that selects for them: start each stage at an F with VLLM_PP_LAYER_PARTITION"
                )
