"""Chooses the keys that a recipe leaves out and that decide what is learned."""

import copy
import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from msa_dist.engines.optimizer import makes_queries_or_keys
from msa_dist.engines.pipeline_stages import split_layers
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.models.probe.recurrent import is_recurrent
from msa_dist.models.rates import MOST_WARMUP_STEPS, warmup_length, warmup_steps
from msa_dist.models.settings import checkpoint_settings, narrow_indexers
from msa_dist.nn import MSAConfig
from msa_dist.recipe.keys import TRAINING_KEYS, Recipe
from msa_dist.recipe.model_config import is_pretrained, load_config, own_reach, split_rope
from msa_dist.recipe.phases import batches_of
from msa_dist.recipe.rope_scaling import first_full_layers, scale_rope, scaling_far, scaling_to_reach

KEPT = "as the run had it"
_MOST_SEQUENCES, _LEAST_TOKENS, _MOST_WARMUP_TOKENS = 8, 2**15, 2**19  # in a step
_FAR = 8  # times a model's reach, from which a larger base retrieves less than `scaling_far`
_PATTERN = 6  # layers within which a family shows its kinds of attention
_TEACHING_SHARE = 0.1
_MOST_FACT_TOKENS = 13_000  # in a sequence, since every rank that shares it writes them all
_WEIGHTS_FOR_A_TOKEN = 4096  # of a step: 32,768 tokens for 135M weights, and 2M for 8B


class DataSize(NamedTuple):
    sequences: int = 0  # in a pass over all sources
    longest_record: int = 0  # with masked labels, of those that fit a sequence


def keep_choices(recipe: Recipe, stored: Mapping[str, Any]) -> None:
    """Gives the open keys the values that a checkpoint's recipe has."""
    model = stored["model"]
    anew = {"model.revision": recipe.model.path != model["path"], "data.path": recipe.data.sources}
    # A later stage may be the first to extend the context.
    chosen = stored.get("chosen", {})
    still_open = set(chosen.get("left_out", ())) - set(chosen.get("reasons", ()))
    anew |= {key: key in still_open for key in ("data.facts", "data.quotes")}
    for key in TRAINING_KEYS:
        *path, name = key.split(".")
        if name in (section := functools.reduce(operator.getitem, path, stored)) and not anew.get(key):
            recipe.choose(key, section[name], KEPT)
    for number, (now, was) in enumerate(zip(recipe.stages, stored.get("stages", ()), strict=False)):
        if (now.seq_len, now.reach) != (was["seq_len"], was.get("reach")):
            break  # each later stage's RoPE builds on this one's
        recipe.choose(f"stages.{number}.rope", was["rope"], KEPT)


def choose_extension(recipe: Recipe) -> None:
    """What a run needs that passes a pretrained model's reach. The config depends on it."""
    _choose_rope(recipe)
    _choose_retrieval_data(recipe)


def _choose_rope(recipe: Recipe) -> None:
    """Scales a pretrained model's RoPE wherever the sequences pass its reach, unless the recipe sets one."""
    model, stages = recipe.model, recipe.stages
    if not is_pretrained(model) or "max_position_embeddings" in (model.config or {}):
        return
    keys = [f"stages.{number}.rope" for number in range(len(stages))] or ["model.rope"]
    changes = split_rope(model)[1]
    if (changes or model.rope is not None) and "model.rope" not in recipe.chosen.reasons:
        return
    if changes.keys() - {"rope"} or not any(map(recipe.is_open, keys)):
        return
    config, longest = copy.deepcopy(load_config(model)), max(x.span for x in batches_of(recipe))
    is_all_ours = set(keys) <= set(recipe.chosen.left_out)
    for key, batches in zip(keys, batches_of(recipe), strict=True):
        if key not in recipe.chosen.left_out:
            return  # how far the user's own reaches is for the user to say
        if scaling := scaling_to_reach(config, batches.span):
            reach, tokens = config.max_position_embeddings, batches.span
            if is_all_ours and longest >= _FAR * reach and _choose_narrow_indexers(recipe, config):
                scaling, tokens = scaling_far(config, longest), longest
                _choose_fast_queries_and_keys(recipe, config)
            recipe.choose(key, scaling, f"the model reaches {reach:,} of {tokens:,} tokens")
        if stages and recipe[key]:
            scale_rope(config, recipe[key])


def _choose_narrow_indexers(recipe: Recipe, config: Any) -> bool:
    """Returns whether they are narrow. Fast channels, which `scaling_far` keeps, drown out distant text."""
    model, stored = recipe.model, checkpoint_settings(config)
    if not (narrow := narrow_indexers(first_full_layers(config, _PATTERN), model.topk)):
        return False
    if not (stored or model.index_key_heads or model.backend == "flash_msa"):  # those two need a wide index
        recipe.choose(
            "model.index_dim", narrow["index_dim"], "the slower half of the channels finds far text"
        )
    is_narrow = (model.index_dim or stored.get("index_dim") or math.inf) <= narrow["index_dim"]
    if is_narrow and not stored:
        recipe.choose(
            "model.local_blocks", narrow["local_blocks"], "slow channels cannot tell what is recent"
        )
    return is_narrow


def _choose_fast_queries_and_keys(recipe: Recipe, config: Any) -> None:
    """Only those meet RoPE. At a rate that adapts them, the other weights forget what they knew."""
    if (
        recipe.model.lora.rank
        or not recipe.is_open("train.lr")
        or any(x.lr is not None for x in recipe.stages)
    ):
        return
    if any(map(makes_queries_or_keys, weightless_model(config).state_dict())):
        usual = _usual_rate(config.hidden_size)
        recipe.choose(
            "train.qk_lr", float(f"{10 * usual:.2g}"), "ten times the usual rate, to adapt to the RoPE"
        )
        recipe.choose("train.lr", float(f"{usual / 3:.2g}"), "a third of the usual rate, to forget less")


def _choose_retrieval_data(recipe: Recipe) -> None:
    """Text alone hardly teaches a model to use a longer context."""
    batches = batches_of(recipe)
    if is_pretrained(recipe.model) and max(x.span for x in batches) > own_reach(recipe.model):
        reason = (
            "in place of that share of the text, which alone hardly teaches retrieval in a longer context"
        )
        facts = min(_TEACHING_SHARE, _MOST_FACT_TOKENS / max(x.seq_len for x in batches))
        recipe.choose("data.facts", float(f"{facts:.2g}"), reason)
        recipe.choose("data.quotes", _TEACHING_SHARE, reason)


def choose_lora_targets(recipe: Recipe, config: Any) -> None:
    """Some families have other names for the projections, and a hybrid has attention in only a few layers."""
    if not recipe.model.lora.rank or not recipe.is_open("model.lora.targets"):
        return

    def projections(modules: Iterable[nn.Module]) -> list[str]:
        return [
            name
            for module in modules
            for name, child in module.named_children()
            # peft refuses the last one of a scan with a skip `D`, which the family's fused kernel bypasses.
            if isinstance(child, nn.Linear) and not (name == "out_proj" and hasattr(module, "D"))
        ]

    modules, usual = list(weightless_model(config).modules()), recipe.model.lora.targets
    own = projections(x for x in modules if "Attention" in type(x).__name__) or usual
    targets = [*(usual if set(usual) <= set(own) else own), *projections(filter(is_recurrent, modules))]
    if targets != usual:
        reason = "the projections of every layer that mixes tokens"
        recipe.choose("model.lora.targets", list(dict.fromkeys(targets)), reason)


def has_trained_indexers(recipe: Recipe, config: Any, settings: MSAConfig) -> bool:
    """Indexers that serve other layers than before must learn those."""
    stored = checkpoint_settings(config) if is_pretrained(recipe.model) else {}
    unshared = settings.pattern.replace("S", "F")  # as MiniMax-M3 is published
    return bool(stored) and stored.get("pattern", unshared) == settings.pattern


def choose_training(recipe: Recipe, config: Any, settings: MSAConfig, data: DataSize = DataSize()) -> None:  # noqa: B008
    """All but the indexers' rate, which needs their weights, and the share that is held out."""
    _choose_batch(recipe, config)
    _choose_steps(recipe, config, settings, data)
    _choose_warmup_batch(recipe, settings, data)
    _choose_rates(recipe, config.hidden_size)
    recipe.choose(
        "eval.every", min(max(recipe.train.steps // 5, 50), 500), "a fifth of the steps, from 50 to 500"
    )


def _choose_batch(recipe: Recipe, config: Any) -> None:
    if recipe.is_open("train.batch_size"):
        weights = 0 if recipe.model.lora.rank else weightless_model(config).num_parameters()
        tokens = max(weights // _WEIGHTS_FOR_A_TOKEN, _LEAST_TOKENS)
        sequences = max(tokens // max(x.seq_len for x in batches_of(recipe)), 1)
        reason = f"{'LoRA learns' if recipe.model.lora.rank else 'a model of this size learns'} well from "
        reason += f"steps of {tokens:,} tokens, and a step has 1 to {_MOST_SEQUENCES} sequences"
        recipe.choose("train.batch_size", min(2 ** (sequences.bit_length() - 1), _MOST_SEQUENCES), reason)


def _choose_steps(recipe: Recipe, config: Any, settings: MSAConfig, data: DataSize) -> None:
    train, warmup, pretrained = recipe.train, recipe.warmup, is_pretrained(recipe.model)
    parts = (
        settings.pattern[x.start : x.stop] for x in split_layers(settings.pattern, recipe.parallel.pipeline)
    )
    if not pretrained:
        recipe.choose("warmup.freeze_backbone", False, "the backbone has nothing to lose")
    recipe.choose(
        "warmup.freeze_backbone",
        all("F" in part for part in parts),
        "the indexers learn from the pretrained attention, if every pipeline stage has one",
    )

    sparse = sum(stage.steps for stage in recipe.stages)
    passes = max(math.ceil((train.epochs or 0) * data.sequences / train.batch_size), 1)
    if train.epochs and warmup.freeze_backbone:
        sparse = passes
    elif train.epochs:
        recipe.choose("train.steps", passes, f"{train.epochs:g} × {data.sequences:,} sequences")
    elif not sparse:
        recipe.choose("train.steps", 1000, "neither steps nor epochs are given")

    if recipe.stages and not recipe.is_open("train.steps"):
        recipe.choose("warmup.steps", max(train.steps - sparse, 0), "what the stages leave of train.steps")
    if "F" not in settings.pattern or has_trained_indexers(recipe, config, settings):
        recipe.choose("warmup.steps", 0, "no indexer is new")
    steps = warmup_steps(sparse * 10 // 9 if sparse else train.steps)
    recipe.choose("warmup.steps", steps, f"a tenth of the steps, up to {MOST_WARMUP_STEPS}")
    after = "the stages" if recipe.stages else f"{train.epochs} × {data.sequences:,} sequences"
    recipe.choose("train.steps", warmup.steps + sparse, f"the warm-up, then {after}")


def _choose_warmup_batch(recipe: Recipe, settings: MSAConfig, data: DataSize) -> None:
    first, short = batches_of(recipe)[0], warmup_length(settings)
    reason = "dense attention is quadratic, and this is four times what a sparse query sees"
    if data.longest_record > short:
        short, reason = data.longest_record, "the longest record with masked labels stays whole"
    if short < first.seq_len:
        recipe.choose("warmup.seq_len", short, reason)
    recipe.choose("warmup.seq_len", None, "the sparse steps' sequences are short enough")
    tokens = min(first.batch_size * first.seq_len, _MOST_WARMUP_TOKENS)
    if (sequences := tokens // (recipe.warmup.seq_len or first.seq_len)) > first.batch_size:
        recipe.choose(
            "warmup.batch_size", sequences, f"a sparse step's tokens, up to {_MOST_WARMUP_TOKENS:,}"
        )
    recipe.choose("warmup.batch_size", None, "as in the sparse steps")


def _usual_rate(width: int) -> float:
    """For all weights of a pretrained model. It passes through AdamW's usual rates at 135M and at 8B."""
    return min(2e-4 * (576 / width) ** 1.5, 2e-4)


def _choose_rates(recipe: Recipe, width: int) -> None:
    pretrained = is_pretrained(recipe.model)
    kind, lr = "all weights", _usual_rate(width)
    if not pretrained:
        kind, lr = "training from scratch", min(0.5 / width, 3e-3)
    elif recipe.model.lora.rank:
        kind, lr = "LoRA", min(10 * lr, 1e-3)
    recipe.choose("train.lr", float(f"{lr:.2g}"), f"for {kind}, at a width of {width:,}")
    recipe.choose("train.schedule", "cosine", "a falling rate ends at a lower loss")
    most = 20 if pretrained else 2000
    recipe.choose(
        "train.ramp_steps", min(recipe.train.steps // 16, most), f"a sixteenth of the steps, up to {most}"
    )
