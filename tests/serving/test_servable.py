"""The parts of the vLLM plugin that need no vLLM."""

import pytest
import torch
from transformers import AutoConfig

from msa_dist.integrations.vllm.servable import adapt_config, key_of_each_group, own_heads, rows_of
from msa_dist.nn.config import MSAConfig
from tests.nn.models import M3, tiny_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def converted(config, pattern="FSFD", **settings):
    config.get_text_config().msa = MSAConfig(pattern, **settings).to_stored()
    return config


def published_m3(pattern):
    return converted(AutoConfig.for_model("minimax_m3_vl", text_config=tiny_config(M3).to_dict()), pattern)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (converted(tiny_config(), block_size=32), "model.block_size is 32 and must be 128"),
        (
            converted(tiny_config(), index_heads=4, index_dim=256),
            "index_heads is 4 .*; model.index_dim is 256",
        ),
        (converted(tiny_config(), topk=48), "model.topk is 48"),
        (converted(tiny_config(rope_parameters={"rope_type": "dynamic", "factor": 2.0})), "RoPE"),
        (converted(tiny_config(rope_parameters=YARN | {"attention_factor": 1.0})), "RoPE"),
        (converted(tiny_config(head_dim=256)), "256 wide.*--dense"),
        (converted(tiny_config("qwen2", use_sliding_window=True)), "sliding-window.*--dense"),
        (converted(tiny_config("gemma3_text")), "this is gemma3_text.*--dense"),
        (converted(AutoConfig.for_model("llava")), "this is llava"),
        (converted(tiny_config(M3), "DFFF"), "--published"),
        (published_m3("DFSF"), "S layers would run dense"),
    ],
)
def test_what_would_not_run_sparse_is_refused_with_the_fix(config, reason):
    with pytest.raises(ValueError, match=reason):
        adapt_config(config)


@pytest.mark.parametrize("config", [tiny_config(), published_m3("DFFF")], ids=["dense", "m3"])
def test_what_vllm_runs_by_itself_is_left_alone(config):
    before = config.to_dict()
    adapt_config(config)
    assert config.to_dict() == before


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 12, 24])
@pytest.mark.parametrize("heads", [1, 4, 12])
def test_a_rank_loads_the_index_heads_of_its_kv_heads_and_pairs_them(heads, ranks):
    kv_heads, dim = 12, 3
    weight = torch.arange(heads).repeat_interleave(dim)
    # vLLM gives each rank an equal run of the KV heads, and repeats them if there are too few.
    of_ranks = torch.arange(kv_heads).repeat_interleave(max(ranks // kv_heads, 1)).chunk(ranks)
    for rank, own in enumerate(of_ranks):
        needed = (own // (kv_heads // heads)).unique().repeat_interleave(dim)
        assert torch.equal(rows_of(weight, own_heads(heads, kv_heads, rank, ranks), dim), needed)
        if heads % ranks and ranks % heads:  # which the plugin refuses
            continue
        keys = key_of_each_group(len(own), len(needed) // dim)
        for key, some in zip(keys, own.view(len(keys), -1), strict=True):
            assert (some // (kv_heads // heads) == needed[key * dim]).all()
            assert len(some).bit_count() == 1
