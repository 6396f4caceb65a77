"""Converted models on real ranks, against one process."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from msa_dist import ContextParallel, convert, from_pretrained
from msa_dist.nn import recompute_layers, tile_mlp
from tests.nn.models import (
    BLOCK,
    M3,
    TOPK,
    assert_same_tensors,
    dense_model,
    gradients,
    packed_positions,
    sparse_model,
    tiny_config,
    tokens,
)
from tests.ranks import run_ranks

pytest.importorskip("deepspeed")

LENGTHS = [75, 75, 9]
DOCUMENT = tokens(1, 75)
IDS = torch.cat([DOCUMENT, DOCUMENT, tokens(1, 9, seed=1)], dim=1)
LAST_THREE = torch.cat([torch.full_like(IDS[:, :-3], -100), IDS[:, -3:]], dim=1)
SPLITS = {
    2: [("allgather", 1), ("ring", 1), ("heads", 1)],
    4: [("allgather", 1), ("ring", 2)],
}
# model type, pattern, labels, keywords of the call
CASES = [
    ("llama", "DFSS", IDS, {}),
    ("qwen3", "FS", LAST_THREE, {"kl_scale": 1.0}),
    ("llama", "FSDS", torch.full_like(IDS, -100), {"dense": True}),
    (M3, "FFS", IDS, {"kl_scale": 1.0}),
]


def run_case(model_type, pattern, labels, options, cp=None):
    model = sparse_model(model_type, index_share=pattern)
    if cp is None:
        output = model(IDS, labels=labels, position_ids=packed_positions(LENGTHS), **options)
        output.loss.backward()
        return {"logits": output.logits, "lm_loss": output.lm_loss, "kl": output.kl, **gradients(model)}
    recompute_layers(model)
    layout = cp.layout([0, *accumulate(LENGTHS)], block_size=BLOCK)
    output = model(**layout.shard_batch({"input_ids": IDS, "labels": labels}), **options)
    output.loss.backward()
    shares = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    shares |= {"lm_loss": output.lm_loss.detach(), "kl": output.kl.detach()}
    for share in shares.values():
        dist.all_reduce(share)
    return {"logits": layout.unshard(output.logits.detach(), dim=1), **shares}


def run_all_cases(degree):
    groups = [ContextParallel(strategy=strategy, head_degree=heads) for strategy, heads in SPLITS[degree]]
    return [[run_case(*case, cp) for cp in groups] for case in CASES]


@pytest.mark.parametrize("degree", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_every_strategy_matches_one_process(degree):
    for case, results in zip(CASES, run_ranks(degree, run_all_cases, degree)[0], strict=True):
        expected = run_case(*case)
        for result in results:
            assert_same_tensors(result, expected)
            torch.testing.assert_close(
                result["logits"][:, :75], result["logits"][:, 75:150], atol=1e-4, rtol=0
            )


def test_a_shard_needs_shifted_labels_and_their_count():
    model, layout = sparse_model(), ContextParallel().layout([0, IDS.shape[1]], block_size=BLOCK)
    batch = layout.shard_batch({"input_ids": IDS})
    for wrong in ({"labels": batch["input_ids"]}, {"num_items_in_batch": None}):
        with pytest.raises(ValueError, match="shard_batch"):
            model(**batch | wrong)
    with pytest.raises(ValueError, match="shard_batch"):
        model(IDS[:, :20], layout=layout)


SETTINGS = {"topk": TOPK, "block_size": BLOCK, "index_share": "FSDF"}


def rank_batch(rank):
    ids = tokens(1, 50 + 37 * rank, seed=rank)
    return {"input_ids": ids, "labels": ids}


def zero3_step(folder):
    """Ranks with different numbers of tokens take an SGD step of size 1 on weights that were never whole."""
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    from msa_dist.nn import loss

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    loss.LOGITS_AT_ONCE = 2048
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "reduce_bucket_size": 10_000,
        },
    }
    partition_while_loading = HfDeepSpeedConfig(config)
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    assert partition_while_loading.is_zero3()
    assert not model.lm_head.weight.numel()
    convert(model, **SETTINGS)
    recompute_layers(model)
    tile_mlp(model, tiles=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def weights():
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: p.detach().clone() for name, p in model.named_parameters()}

    history = [weights()]
    for kl_scale in (None, 1.0):
        engine.backward(engine(**rank_batch(dist.get_rank()), kl_scale=kl_scale, return_logits=False).loss)
        engine.step()
        history.append(weights())

    with deepspeed.zero.Init(config_dict_or_path=config):
        inside = convert(AutoModelForCausalLM.from_config(tiny_config("qwen3")), **SETTINGS)
    attention = inside.model.layers[0].self_attn
    with deepspeed.zero.GatheredParameters(list(attention.parameters())):
        assert torch.equal(attention.indexer.k_proj.weight, attention.k_proj.weight)

    model.save_pretrained(folder / "converted", state_dict=dict(history[-1]))
    dist.barrier()
    model = from_pretrained(folder / "converted")
    assert not model.model.layers[0].self_attn.indexer.q_proj.weight.numel()
    assert_same_tensors(weights(), history[-1], tolerance=0)
    return history


def test_zero3_converts_and_trains_partitioned_weights(tmp_path):
    dense_model("qwen2").save_pretrained(tmp_path)
    history = run_ranks(2, zero3_step, tmp_path)[1]
    model = convert(dense_model("qwen2"), **SETTINGS)
    assert_same_tensors(history[0], model.state_dict(), tolerance=1e-6)
    for before, after in pairwise(history):
        model.load_state_dict(before)
        for rank in range(2):
            (model(**rank_batch(rank)).loss / 2).backward()
        assert_same_tensors({name: before[name] - after[name] for name in before}, gradients(model), 1e-3)


def ddp_and_fsdp_gradients():
    results = []
    for kl_scale in (None, 1.0):
        replicated, sharded = sparse_model(index_share="FSDS"), sparse_model(index_share="FSDS")
        mesh = init_device_mesh("cpu", (2,))
        for module in (*sharded.model.layers, sharded):
            fully_shard(module, mesh=mesh)
        for model in (DistributedDataParallel(replicated), sharded):
            recompute_layers(model)
            model(**rank_batch(dist.get_rank()), kl_scale=kl_scale, return_logits=False).loss.backward()
        results.append(gradients(replicated))
        results.append({name: grad.full_tensor() for name, grad in gradients(sharded).items()})
    return results


def test_ddp_and_fsdp_average_the_gradients_of_the_ranks():
    model = sparse_model(index_share="FSDS")
    for rank in range(2):
        (model(**rank_batch(rank)).loss / 2).backward()
    expected = gradients(model)
    for result in run_ranks(2, ddp_and_fsdp_gradients)[0]:
        assert_same_tensors(result, expected)
