"""What `msa-dist eval` reports, from plain transformers and loops over single queries."""

import math
from statistics import fmean

import torch
import torch.nn.functional as F

from tests.nn.models import BLOCK, dense_model


def window_blocks(position, topk):
    own = position // BLOCK
    return {own} if topk == 1 else {0, *range(max(own - topk + 2, 0), own + 1)}


def plain_logits(model, ids, window_topk=None):
    """Of the unconverted model with the same backbone: dense, or under the window's mask."""
    plain = dense_model()
    plain.load_state_dict({name: x for name, x in model.state_dict().items() if "indexer" not in name})
    mask = None
    if window_topk:
        places = range(len(ids))
        seen = [[j <= i and j // BLOCK in window_blocks(i, window_topk) for j in places] for i in places]
        mask = torch.tensor(seen)[None, None]
    return plain(ids[None], attention_mask=mask).logits[0]


def mean_loss(logits_of, documents):
    logits = torch.cat([logits_of(document["input_ids"])[:-1] for document in documents])
    return F.cross_entropy(logits, torch.cat([document["labels"][1:] for document in documents])).item()


def _probabilities(query, keys):
    return (keys.double() @ query.double() / math.sqrt(len(query))).softmax(0)


def _teacher(trace, position, head, keys):
    heads, kv_heads = trace.q.shape[1], trace.k.shape[1]
    group = heads // trace.index_q.shape[1]
    members = range(head * group, (head + 1) * group)
    return (
        sum(_probabilities(trace.q[position, h], trace.k[keys, h * kv_heads // heads]) for h in members)
        / group
    )


def layer_figures(traces, positions, sharpness=1.0):
    """Of one layer, from its trace for each document: the KL of all tokens and the recalls of `positions`."""
    found = {}
    for trace in (trace._replace(q=sharpness * trace.q) for trace in traces):
        indices, topk = trace.selection.indices.tolist(), trace.selection.topk
        for position, by_head in enumerate(indices):
            for head, selected in enumerate(by_head):
                keys = [j for j in range(position + 1) if j // BLOCK in selected]
                index_k = trace.index_k[keys, head * trace.index_k.shape[1] // len(by_head)]
                teacher = _teacher(trace, position, head, keys)
                student = _probabilities(trace.index_q[position, head], index_k)
                found.setdefault("kl", []).append((teacher * (teacher / student).log()).sum().item())
                if position not in positions:
                    continue
                dense = _teacher(trace, position, head, slice(position + 1))
                mass = [block.sum().item() for block in dense.split(BLOCK)]
                top = set(sorted(range(len(mass)), key=mass.__getitem__)[-topk:])
                for prefix, blocks in (("", set(selected)), ("window_", window_blocks(position, topk))):
                    figures = {
                        "block_recall": len(top & blocks) / topk,
                        "score_recall": sum(mass[b] for b in top & blocks) / sum(mass[b] for b in top),
                        "mass": sum(mass[b] for b in blocks),
                    }
                    for name, value in figures.items():
                        found.setdefault(prefix + name, []).append(value)
    return {name: fmean(values) for name, values in found.items()}
