"""Under context parallelism: what recomputation sends again, when it is sent, and when the host waits."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from benchmarks.ring_bytes import CountingPeers
from msa_dist import ContextParallel
from msa_dist.nn import fuse_layers, is_indexer_parameter, recompute_layers, tile_mlp
from msa_dist.parallel.peers import Transfer
from tests.nn.models import (
    BLOCK,
    assert_same_tensors,
    by_definition,
    gradients,
    packed_positions,
    sparse_model,
    tokens,
)
from tests.ranks import run_ranks

LENGTHS = [100, 43]
IDS, BOUNDS = tokens(1, sum(LENGTHS)), [0, *accumulate(LENGTHS)]
KEPT = {"keep_gib": math.inf}
MIXED = {"offload": True, "input_every": 2, "keep_host_gib": 1e-5, "keep_gib": 1e-5}
# pattern, recomputation, whether only the indexers train, keywords of the call
CASES = [
    ("FSSS", KEPT, False, {"kl_scale": 1.0}),
    ("FSDS", MIXED, False, {}),
    ("FS", MIXED, False, {"kl_scale": 1.0, "dense": True}),
    ("FSS", KEPT, True, {}),
    ("FS", KEPT, True, {"kl_scale": 1.0}),
    ("FSSS", None, False, {"kl_scale": 1.0}),
]
SPLITS = {2: [("allgather", 1), ("heads", 1)], 4: [("allgather", 2), ("ring", 2), ("ring", 1)]}


def summed(shares):
    for share in shares.values():
        dist.all_reduce(share)
    return shares


def sharded_gradients(degree):
    results = []
    for pattern, settings, frozen, keywords in CASES:
        model = sparse_model(index_share=pattern).train()
        for name, weight in model.named_parameters():
            weight.requires_grad_(not frozen or is_indexer_parameter(name))
        if settings is not None:
            recompute_layers(model, **settings)
        results.append([])
        for strategy, head_degree in SPLITS[degree]:
            layout = ContextParallel(strategy=strategy, head_degree=head_degree).layout(BOUNDS, BLOCK)
            output = model(**layout.shard_batch({"input_ids": IDS}), **keywords)
            if not frozen and "kl_scale" not in keywords:
                # Backwards that end early leave transfers and gradients behind, which must do no harm.
                for early in (model.model.layers[3].mlp.up_proj, model.model.layers[3].self_attn.q_proj):
                    torch.autograd.grad(output.loss, early.weight, retain_graph=True)
            output.loss.backward()
            results[-1].append(summed(gradients(model) | {"kl": output.kl.detach()}))
    return results


@pytest.mark.parametrize("degree", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_kept_results_give_the_gradients_of_the_definition(degree):
    found = run_ranks(degree, sharded_gradients, degree)[0]
    for (pattern, _, frozen, keywords), results in zip(CASES, found, strict=True):
        model = sparse_model(index_share=pattern)
        values, grads = by_definition(model, IDS, LENGTHS, dense=keywords.get("dense", False))
        expected = {name: grad for name, grad in grads.items() if not frozen or is_indexer_parameter(name)}
        for result in results:
            assert_same_tensors(result, expected | {"kl": values["kl"]})


@dataclass(frozen=True)
class WatchedPeers(CountingPeers):
    """Notes each comparison of the ranks, and the start and the end of each transfer."""

    events: list = field(default_factory=list)

    def gather_bytes(self, message):
        self.events.append(("compare", 0))
        return CountingPeers.of(self.group).gather_bytes(message)

    def exchange(self, sends, receives):
        size = sum(tensor.nbytes for _, tensor in sends)
        self.events.append(("start", size))
        noted = Transfer((), None, lambda: self.events.append(("wait", size)))
        return Transfer([super().exchange(sends, receives), noted], None)


def events_of_a_step(settings, pattern="FSSS", **split):
    model, peers = sparse_model(index_share=pattern).train(), WatchedPeers.of(dist.group.WORLD)
    if settings is not None:
        recompute_layers(model, **settings)
    for layer in model.model.layers:
        layer.mlp.register_full_backward_hook(lambda *_: peers.events.append(("mlp", 0)))
    layout = ContextParallel(peers, **split).layout(BOUNDS, BLOCK)
    model(**layout.shard_batch({"input_ids": IDS}), kl_scale=1.0).loss.backward()
    return peers.events, layout.local_tokens


def sent(events):
    return sum(size for kind, size in events if kind == "start")


def check_transfers():
    plain, rows = events_of_a_step(None)
    kept = events_of_a_step(KEPT)[0]
    assert [kind for kind, _ in kept].count("compare") == 1
    assert sent(kept) == sent(plain) < sent(events_of_a_step({})[0])
    # Three more indexers each gather their keys to select and to learn, and send the gradients back.
    assert sent(events_of_a_step(None, "F")[0]) - sent(plain) == 3 * 3 * rows * 2 * 8 * 4

    for split, early in (({"strategy": "allgather"}, 1), ({"strategy": "heads"}, 3)):
        in_flight, beside_mlps = 0, []
        for kind, _ in events_of_a_step(KEPT, **split)[0]:
            in_flight += {"start": 1, "wait": -1}.get(kind, 0)
            beside_mlps += [in_flight] * (kind == "mlp")
        assert len(beside_mlps) == 4
        assert min(beside_mlps) >= early
        assert in_flight == 0


def disagreements():
    odd, messages = dist.get_rank() == 1, []
    batch = ContextParallel().layout(BOUNDS, BLOCK).shard_batch({"input_ids": IDS})
    faults = {
        "weights": lambda model: model.model.layers[3].self_attn.requires_grad_(not odd),
        "recomputation": lambda model: recompute_layers(model, keep_gib=float(odd)),
        "recomputed layers": lambda model: odd and model.gradient_checkpointing_enable(),
        "dense": lambda model: {"dense": odd},
        "kl_scale": lambda model: {"kl_scale": 1.0 if odd else None},
        "pattern": lambda model: {"index_share": "FFFS" if odd else "F"},
    }
    for name, fault in faults.items():
        model = sparse_model().train()
        keywords = fault(model)
        with pytest.raises(ValueError, match=f"(?s)ranks disagree.*{name}") as raised:
            model(**batch, **keywords if isinstance(keywords, dict) else {})
        messages.append(str(raised.value))
    return messages


def fsdp_gradients():
    model, mesh = sparse_model(index_share="FS").train(), init_device_mesh("cpu", (2,))
    fuse_layers(model)
    tile_mlp(model, 2)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    batch = ContextParallel().layout(BOUNDS, BLOCK).shard_batch({"input_ids": IDS})
    recompute_layers(model, offload=True, keep_gib=6e-5, keep_host_gib=1e-5)
    (2 * model(**batch).loss).backward()
    found = {name: grad.full_tensor() for name, grad in gradients(model).items()}
    recompute_layers(model, input_every=2)
    with pytest.raises(ValueError, match="input_every runs layers out of turn"):
        model(**batch)
    return found


def check_fsdp1_is_no_disagreement():
    """It shows each rank another part of each weight."""
    model, batch = sparse_model(), ContextParallel().layout(BOUNDS, BLOCK).shard_batch({"input_ids": IDS})
    expected, policy = model(**batch).loss, ModuleWrapPolicy({type(model.model.layers[0])})
    model = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device("cpu")
    )
    torch.testing.assert_close(model(**batch).loss, expected)


def check_an_observer_gets_the_gradient_of_shared_keys():
    model, layout, grads = sparse_model(index_share="FSSS"), ContextParallel().layout(BOUNDS, BLOCK), []
    whole = {"input_ids": IDS, "position_ids": packed_positions(LENGTHS)}
    for batch in (layout.shard_batch({"input_ids": IDS}), whole):
        traces = []
        kl = model(**batch, observer=traces.append).kl
        grads += torch.autograd.grad(kl, traces[0].index_k)
    torch.testing.assert_close(layout.unshard(grads[0]), grads[1])


def on_two_ranks():
    check_an_observer_gets_the_gradient_of_shared_keys()
    check_transfers()
    check_fsdp1_is_no_disagreement()
    return disagreements(), fsdp_gradients()


@pytest.fixture(scope="module")
def two_ranks():
    return run_ranks(2, on_two_ranks)


def test_ranks_that_differ_in_any_layer_all_raise(two_ranks):
    assert two_ranks[0][0] == two_ranks[1][0]


def test_fsdp_with_kept_results(two_ranks):
    assert_same_tensors(two_ranks[0][1], by_definition(sparse_model(index_share="FS"), IDS, LENGTHS)[1])


def gradients_on_nccl():
    model = sparse_model(index_share="FS", backend="torch").cuda().train()
    recompute_layers(model, **MIXED)
    layout = ContextParallel(strategy="allgather", head_degree=2).layout(BOUNDS, BLOCK)
    model(**layout.shard_batch({"input_ids": IDS.cuda()}), kl_scale=1.0).loss.backward()
    return {name: grad.cpu() for name, grad in summed(gradients(model)).items()}


@pytest.mark.gpu
def test_early_transfers_on_nccl():
    expected = by_definition(sparse_model(index_share="FS"), IDS, LENGTHS)[1]
    assert_same_tensors(run_ranks(4, gradients_on_nccl, backend="nccl")[0], expected)
