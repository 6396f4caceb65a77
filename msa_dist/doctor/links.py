"""Measures how fast a rank sends inside its node and to the next, by the transfers that training makes."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from msa_dist.parallel.mesh import Mesh, ranks_a_node
from msa_dist.parallel.peers import Transfer

_BYTES = {"cuda": 2**28, "cpu": 2**22}  # that a rank holds
_ROUNDS = 5


def _rate(start: Callable[[], Transfer], sent: float, device: torch.device) -> float:
    """GB/s of the slowest rank. The first round makes the connections."""
    for rounds in (1, _ROUNDS):
        dist.barrier()
        began = time.perf_counter()
        for _ in range(rounds):
            start().wait()
        torch.get_device_module(device).synchronize()
    seconds = torch.tensor((time.perf_counter() - began) / _ROUNDS, device=device)
    dist.all_reduce(seconds, op=dist.ReduceOp.MAX)
    return sent / seconds.item() / 1e9


def measure_links(device: torch.device) -> str:
    """Collective. All ranks send at once, as they do in a step."""
    everyone = Mesh.current(cp=dist.get_world_size()).cp_peers()
    node, across = everyone.split(ranks_a_node(everyone))
    size = _BYTES[device.type] // (4 * everyone.size) * (4 * everyone.size)
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=device)
    rates, options = {}, [f"--nodes {across.size} --gpus-per-node {node.size}"]
    if node.size > 1:
        pieces = received.view(node.size, -1), sent.view(node.size, -1)
        inside = _rate(lambda: node.all_to_all(*pieces), size * (1 - 1 / node.size), device)
        rates["all-to-all inside a node"] = inside
        options.append(f"--inside-node {inside:.3g}")
    if across.size > 1:
        hop = [((across.rank + 1) % across.size, sent)], [((across.rank - 1) % across.size, received)]
        rates["to the next node"] = between = _rate(lambda: across.exchange(*hop), size, device)
        options.append(f"--between-nodes {between:.3g}")
    share, to_others = size // everyone.size, size * (1 - 1 / everyone.size)
    rates["all-gather"] = _rate(lambda: everyone.all_gather(received, sent[:share]), to_others, device)
    summed, terms = received[:share].view(torch.float32), sent.view(torch.float32)
    rates["reduce-scatter"] = _rate(lambda: everyone.reduce_scatter(summed, terms), to_others, device)
    measured = ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items())
    return f"GB/s a rank: {measured}. Plan with: msa-dist plan {' '.join(options)}"
