"""How far a model's predictions are from those of the dense model that it was made from."""

from collections.abc import Iterable

import torch
from torch import Tensor

from msa_dist.evaluate.runner import Document, Runner, summed
from msa_dist.kernels.geometry import ceil_div
from msa_dist.parallel.layout import IGNORED_LABEL

SAMPLED = 2048  # predictions of each sequence, so that their logits are few


def _log_probabilities(runner: Runner, document: Document, attention: str) -> Tensor:
    """At this rank's share of evenly spaced labelled tokens."""
    places = (document["labels"].flatten()[1:] != IGNORED_LABEL).nonzero().flatten()
    sampled = places[:: max(1, ceil_div(len(places), SAMPLED))].to(runner.device)
    inputs = runner.inputs(document, attention)
    labelled = inputs.pop("shift_labels")[0] != IGNORED_LABEL
    del inputs["num_items_in_batch"]
    rows = (torch.isin(inputs["position_ids"][0], sampled) & labelled).nonzero().flatten()
    return runner.model(**inputs, logits_to_keep=rows).logits[0].float().log_softmax(-1)


@torch.no_grad()
def divergence(runner: Runner, original: Runner, documents: Iterable[Document]) -> dict[str, float]:
    """The mean KL of the sparse model from the dense `original`, and how often both pick one token."""
    sums = torch.zeros(3, dtype=torch.float64, device=runner.device)
    for document in documents:
        ours, theirs = (
            _log_probabilities(runner, document, "sparse"),
            _log_probabilities(original, document, "dense"),
        )
        kl = torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True)
        sums += torch.stack([kl, (ours.argmax(-1) == theirs.argmax(-1)).sum(), kl.new_tensor(len(ours))])
    kl, same, count = summed(sums, runner.cp).tolist()
    return {"kl": kl / count, "same_token": same / count}
