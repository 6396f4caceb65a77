"""Splits a model's layers into pipeline stages."""

import functools
from typing import Any

import torch

from msa_dist.errors import UserError
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.models.probe.replica import skeleton, survives


@functools.cache
def split_layers(pattern: str, pipeline_stages: int) -> tuple[range, ...]:
    """Each pipeline stage's layers: the most even split that keeps every S layer with its F layer."""
    layers = len(pattern)
    cuts = [layer for layer in range(1, layers) if not pattern[layer:].lstrip("D").startswith("S")]
    if len(cuts) < pipeline_stages - 1:
        raise UserError(
            f"parallel.pipeline is {pipeline_stages}, but the layers {pattern} make at most {len(cuts) + 1} "
            "pipeline stage(s), since an IndexShare group stays whole"
        )

    @functools.cache
    def best(start: int, count: int) -> tuple[range, ...]:
        if count == 1:
            return (range(start, layers),)
        ahead = [cut for cut in cuts if cut > start]
        splits = [(range(start, cut), *best(cut, count - 1)) for cut in ahead[: len(ahead) - count + 2]]
        return min(splits, key=lambda split: sorted(map(len, split), reverse=True))

    return best(0, pipeline_stages)


class _Elsewhere(torch.nn.Module):
    """Takes the place of another pipeline stage's module, so that the other weights keep their names."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        # Some backbones ask each layer for its kind.
        vars(self).update({name: value for name, value in vars(module).items() if isinstance(value, str)})

    def forward(self, hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return hidden


def other_stages_modules(model: Any, own: range) -> list[str]:
    """Beside the layers, the first stage has the embedding, and the last all else that has weights."""
    ends = {f"model.{name}": x for name, x in model.model.named_children() if name != "layers"}
    first = [name for name, x in ends.items() if x is model.get_input_embeddings()]
    last = ["lm_head", *(name for name, x in ends.items() if name not in first and list(x.parameters()))]
    layers = range(len(model.model.layers))
    names = [f"model.layers.{index}" for index in layers if index not in own]
    return names + first * (own.start > 0) + last * (own.stop < len(layers))


def keep_stage(model: Any, own: range) -> None:
    """Drops all weights but those of the `own` layers, and the embeddings or the head beside them."""
    embedding = model.get_input_embeddings()
    # A tied head goes by the embedding's name.
    is_tied = own.stop == len(model.model.layers) and model.lm_head.weight is embedding.weight
    for name in other_stages_modules(model, own):
        if (module := model.get_submodule(name)) is not embedding or not is_tied:
            model.set_submodule(name, _Elsewhere(module))


def can_split(config: Any) -> bool:
    """Whether this family gives the same logits when it is cut after its first layer."""

    def cut(whole: Any) -> Any:
        first: Any = skeleton(whole)
        rest = skeleton(whole)
        keep_stage(first, range(1))
        keep_stage(rest, range(1, len(whole.model.layers)))
        return lambda ids: rest(inputs_embeds=first.model(ids, use_cache=False)[0], use_cache=False).logits

    return survives(weightless_model(config), cut)
