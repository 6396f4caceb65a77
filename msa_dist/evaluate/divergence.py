"""How far a model's predictions are from those of the dense model that it was made from."""

from collections.abc import Iterable

import torch

from msa_dist.evaluate.runner import Document, Runner, labelled_places, summed
from msa_dist.kernels.geometry import ceil_div

SAMPLED = 2048  # predictions of each sequence, so that their logits are few


def divergence(runner: Runner, original: Runner, documents: Iterable[Document]) -> dict[str, float]:
    """The mean KL of the sparse model from the dense `original`, and how often both pick one token."""
    sums = torch.zeros(3, dtype=torch.float64, device=runner.device)
    for document in documents:
        places = labelled_places(document)
        sampled = places[:: max(1, ceil_div(len(places), SAMPLED))]
        ours = runner.logits(document, "sparse", sampled)[1].log_softmax(-1)
        theirs = original.logits(document, "dense", sampled)[1].log_softmax(-1)
        kl = torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True)
        sums += torch.stack([kl, (ours.argmax(-1) == theirs.argmax(-1)).sum(), kl.new_tensor(len(ours))])
    kl, same, count = summed(sums, runner.cp).tolist()
    return {"kl": kl / count, "same_token": same / count}
