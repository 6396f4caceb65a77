"""What ranks really send: against the least possible, against the cost model, and in NCCL's order."""

import weakref
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from benchmarks.ring_bytes import CountingPeers, measure
from msa_dist import ContextParallel, Selection, msa_attention, select_blocks
from msa_dist.kernels.backend import Heads
from msa_dist.parallel.cost import LayerShape, Network, Split, fastest_split, layer_traffic
from msa_dist.parallel.peers import Peers
from tests.cases import BLOCK, run_sharded, sharded_case, strategies
from tests.ranks import run_ranks


@dataclass(frozen=True)
class WatchingPeers(Peers):
    buffers: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    transfers: list = field(default_factory=list)

    def exchange(self, sends, receives):
        self.buffers.update(tensor.untyped_storage() for _, tensor in (*sends, *receives))
        self.transfers.append(super().exchange(sends, receives))
        return self.transfers[-1]


def check_the_ring_holds_few_shards_and_overlaps():
    for node_size, most_shards in ((8, 2), (1, 2), (4, 4)):
        peers = WatchingPeers.of(dist.group.WORLD)
        layout = ContextParallel(peers, strategy="ring", node_size=node_size).layout([0, 1024], BLOCK)
        kv = torch.randn(2, layout.local_tokens, 2, 8)
        route = layout.route(LayerShape(Heads(2, 2, 2), 8), None, kv.device)
        parts = []
        for keys in route.keys.stream(kv.unbind()):
            assert sum(buffer.nbytes() for buffer in peers.buffers) <= most_shards * kv.nbytes
            assert peers.transfers[-1].works or keys.part == 7
            parts.append(keys.part)
        assert parts == list(range(8))


def count_ring_bytes():
    check_the_ring_holds_few_shards_and_overlaps()
    return measure(2048, BLOCK, 3, ["contiguous"])


def test_the_ring_holds_little_and_sends_little_more_than_the_least():
    for name, sent in run_ranks(8, count_ring_bytes)[0].items():
        assert sent["least"] <= sent["forward"] <= 1.05 * sent["least"] < sent["everything"], (name, sent)
        assert sent["backward"] <= 3 * sent["least"], (name, sent)


def log_batches():
    peers = CountingPeers.of(dist.group.WORLD)
    case = sharded_case((0, 20, 150, 200), heads=6, index_heads=6, index_key_heads=2)
    for options in strategies(peers.size):
        run_sharded(case, case.inputs(), ContextParallel(peers, **options), "contiguous")
    return peers.log


def test_every_message_meets_its_counterpart_in_the_same_batch():
    """NCCL runs a rank's batches in turn and ignores tags, so anything else could hang. gloo would not."""
    for batches in zip(*run_ranks(6, log_batches), strict=True):
        for sender, (sends, _) in enumerate(batches):
            for receiver, (_, receives) in enumerate(batches):
                sent = [size for peer, size in sends if peer == receiver]
                assert sent == [size for peer, size in receives if peer == sender]
                assert sender != receiver or not sent


@dataclass(frozen=True)
class PayloadPeers(CountingPeers):
    """Leaves the agreement check out of the log, as the cost model does."""

    def gather_bytes(self, message):
        logged = len(self.log)
        messages = super().gather_bytes(message)
        del self.log[logged:]
        return messages


def check_cost_model():
    peers = PayloadPeers.of(dist.group.WORLD)
    for options in strategies(peers.size):
        for index_key_heads, fast_path in ((1, True), (2, False)):
            cp = ContextParallel(peers, **options)
            case = sharded_case((0, 128), heads=8, index_heads=4, index_key_heads=index_key_heads, topk=8)
            layout = cp.layout(case.bounds, BLOCK)
            inputs = [layout.shard(x.bfloat16()).requires_grad_() for x in case.inputs()]
            selection = select_blocks(*inputs[3:], topk=case.topk, layout=layout)
            weight = 1.0 if fast_path else None
            out, _ = checkpoint(
                msa_attention, *inputs, selection=selection, kl_weight=weight, use_reentrant=False
            )
            out.sum().backward()

            heads = Heads(case.heads, case.kv_heads, case.index_heads)
            layer = LayerShape(heads, case.dim, case.index_dim, index_key_heads, case.topk)
            split = cp.resolve(layer, 128)
            traffic = layer_traffic(layer, 128, cp.degree, split, cp.node_size, fast_path=fast_path)
            sent, modelled = peers.take_total() / cp.degree, traffic.total.total
            assert sent <= modelled if split.strategy == "ring" else sent == modelled, (cp, sent, modelled)


def check_a_shared_selection_is_exchanged_once():
    peers = PayloadPeers.of(dist.group.WORLD)
    layout = ContextParallel(peers, strategy="ring", head_degree=2).layout([0, 128], BLOCK)
    q, k, v = torch.randn(3, layout.local_tokens, 2, 8)
    selection = Selection.from_indices(
        torch.zeros(layout.local_tokens, 2, 1, dtype=torch.int32), layout=layout
    )
    batches = []
    for _ in range(3):
        peers.log.clear()
        msa_attention(q, k, v, None, None, selection=selection)
        batches.append(len(peers.log))
    # The first layer also trades the selection's heads and gathers the bitmaps.
    assert batches[0] - 2 == batches[1] == batches[2]


def check_a_window_costs_its_blocks():
    peers = PayloadPeers.of(dist.group.WORLD)
    cases = (
        ("ring", "balanced", 100),
        ("allgather", "balanced", 300),
        ("ring", "contiguous", 129),
        ("ring", "zigzag", 1),
    )
    for strategy, order, window in cases:
        layout = ContextParallel(peers, strategy=strategy).layout([0, 900, 16384], 128, order)
        q, k, v = (
            x.requires_grad_() for x in torch.randn(3, layout.local_tokens, 2, 4, dtype=torch.bfloat16)
        )
        held = layout.shard(torch.arange(16384), pad_value=-1)[layout.mask].tolist()
        blocks = {(t >= 900, (t - 900 * (t >= 900)) // 128) for t in held}
        reached = {(d, b - back) for d, b in blocks for back in range(min(b, -(-(window - 1) // 128)) + 1)}
        wanted = torch.tensor(len(reached - blocks))
        dist.all_reduce(wanted)
        peers.log.clear()
        msa_attention(q, k, v, None, None, window=window, layout=layout)[0].sum().backward()
        # K and V in the forward and again in the backward, and their gradients in float32.
        assert (sent := peers.take_total()) == wanted * 128 * k[0].numel() * 2 * (2 + 2 + 4)
        layer = LayerShape(Heads(2, 2, 2), 4, window=window)
        assert sent / 4 <= layer_traffic(layer, 16384, 4, Split(strategy, 1), 4, recompute=False).total.total


def check_counts():
    check_a_window_costs_its_blocks()
    check_cost_model()
    check_a_shared_selection_is_exchanged_once()


def test_the_cost_model_counts_what_is_sent():
    run_ranks(4, check_counts)


M3 = LayerShape(Heads(64, 4, 4), 128, index_dim=128, topk=16)
LLAMA_8B = LayerShape(Heads(32, 8, 8), 128, index_dim=128, topk=16)


@pytest.mark.parametrize(
    ("layer", "degree", "expected"),
    [(M3, 2, Split("allgather", 1)), (LLAMA_8B, 8, Split("heads", 8)), (LLAMA_8B, 32, Split("allgather", 8))],
)
def test_auto_moves_keys_at_low_degrees_and_heads_inside_a_node_at_high_ones(layer, degree, expected):
    assert fastest_split(layer, 1 << 20, degree, Network()) == expected
