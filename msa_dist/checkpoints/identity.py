"""What makes a run the same run: as the checkpoint in its folder, and on every rank.

It is content, not paths: the model's config and weights, the tokenizer, and the tokens with their labels.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
import xxhash

from msa_dist.checkpoints.tensor_file import Damaged, TensorFile
from msa_dist.cluster.ranks import failing_together, from_every_rank
from msa_dist.data import Corpus, cache
from msa_dist.data.sources import sources_of, stages_of
from msa_dist.data.tokenizer import vocabulary_digest
from msa_dist.errors import UserError
from msa_dist.models.load.weight_files import weight_files
from msa_dist.recipe.keys import Recipe

BASE_WEIGHTS = "the content of model.path's weights"
HELD_OUT = "the share of the documents that eval.fraction holds out"
DATA_SIZE, DATA_DIGEST = "the training data", "the content of the training data"
ROPE = "the model's rope_parameters"
_SPARSITY = ("topk", "block_size", "pattern", "local_blocks", "index_heads", "index_key_heads", "index_dim")
# Of a config's keys, these change nothing that is stored, or follow from settings that may change.
_FREE = {
    *("architectures", "bos_token_id", "dtype", "eos_token_id", "id2label", "label2id", "msa"),
    *("max_position_embeddings", "output_hidden_states", "return_dict", "transformers_version", "use_cache"),
}


def run_identity(
    recipe: Recipe, config: Any, sparsity: Mapping[str, Any], tokenizer: Any, corpus: Corpus, held_out: float
) -> dict[str, Any]:
    """The settings and digests that must stay the same when a run resumes.

    All else may change between launches. `base_weights` adds what one rank cannot find out alone.
    """
    identity = model_identity(config, sparsity, vars(recipe.model.lora), tokenizer) | {
        "model.quantize": recipe.model.quantize,
        "seed": recipe.seed,
        "train.optimizer": recipe.train.optimizer,
        "data.shuffle": recipe.data.shuffle,
        HELD_OUT: held_out,
        **data_identity(corpus),
    }
    return json.loads(json.dumps(identity))


def data_identity(corpus: Corpus) -> dict[str, str]:
    return {DATA_SIZE: f"{len(corpus):,} documents of {corpus.tokens:,} tokens", DATA_DIGEST: corpus.digest()}


def source_identity(corpus: Corpus) -> dict[str, Any]:
    """What a later version needs to tell a change of its own reader from a change of the data."""
    return {
        "reader": cache.READER_VERSION,
        "inputs": corpus.inputs,
        "documents": len(corpus),
        "tokens": corpus.tokens,
    }


def model_identity(
    config: Any, sparsity: Mapping[str, Any], lora: Mapping[str, Any], tokenizer: Any
) -> dict[str, Any]:
    keys = json.loads(config.to_json_string(use_diff=False))
    identity = {f"the model's {key}": keys[key] for key in keys if key not in _FREE and key[0] != "_"}
    rope = keys.get("rope_parameters") or {}
    if rope.get("rope_type", "default") != "default" and not rope.get("factor"):  # which then follows from it
        identity["the model's max_position_embeddings"] = keys["max_position_embeddings"]
    identity |= {f"model.{key.replace('pattern', 'index_share')}": sparsity[key] for key in _SPARSITY}
    adapters = [lora["rank"], lora["alpha"], sorted(set(lora["targets"]))] if lora["rank"] else None
    return identity | {"model.lora": adapters, "the tokenizer's vocabulary": vocabulary_digest(tokenizer)}


def check_same_run(output_dir: Path, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Raises if the two differ. A key that only one has is ignored: transformers adds some to configs."""
    changed = [key for key in stored if key in identity and stored[key] != identity[key]]
    if HELD_OUT in changed:
        was = f"eval.fraction {stored[HELD_OUT]}" if stored[HELD_OUT] else "eval.every 0, or an eval.path"
        raise UserError(
            f"the run in {output_dir} has trained with {was}, and eval.every would now hold out documents "
            "that it has seen: restore that setting, or name other documents in eval.path"
        )
    if changed:
        changes = "; ".join(f"{key} was {stored[key]}, now {identity[key]}" for key in changed[:4])
        raise UserError(
            f"{output_dir} holds the checkpoints of another run ({changes}): restore those settings to "
            "resume it, or choose a new output_dir. To go on from its weights with other settings, "
            "export them and name the export in model.path"
        )


def base_weights(path: str | None, known: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Collective. A `digest` of a pretrained model's tensors, however they are divided among files.

    The ranks share the reading, and skip it if the files are untouched since `known` was made.
    """
    if path is None:
        return {"digest": None, "stamp": None}
    with failing_together():
        try:
            files = weight_files(path)
        except (OSError, ValueError) as error:
            raise UserError(f"model.path: {error}") from None
        own_stamp = _stamp(files)
    # Nodes may each have a copy of the files.
    joint = cache.digest_of(sorted(set(from_every_rank(own_stamp))))
    if known is not None and known["stamp"] == joint:
        return dict(known)
    with failing_together():
        try:
            total = _share_of_digest(files, dist.get_rank(), dist.get_world_size())
        except Damaged as error:
            raise UserError(f"model.path {path}: {error}") from None
    return {"digest": f"{sum(from_every_rank(total)) % 2**64:016x}", "stamp": joint}


def are_base_weights(files: list[Path], known: Mapping[str, Any]) -> bool:
    """Whether `base_weights` made `known` of these tensors. It needs no ranks."""
    if known["stamp"] == cache.digest_of([_stamp(files)]):
        return True
    return int(known["digest"], 16) == _share_of_digest(files, 0, 1) % 2**64


def _stamp(files: list[Path]) -> str:
    return cache.digest_of([cache.stamp(file) for file in files])


def _share_of_digest(paths: list[Path], rank: int, ranks: int) -> int:
    tensors = [(key, file) for file in map(TensorFile, paths) for key in file.tensors]
    tensors.sort(key=lambda pair: (-pair[1].tensors[pair[0]].nbytes, pair[0]))
    total = 0
    for key, file in tensors[rank::ranks]:
        digest = xxhash.xxh3_64(repr((key, *file.tensors[key][:2])).encode())
        for block in file.blocks(key):
            digest.update(block)
        total += digest.intdigest()
    return total


def check_ranks_agree(recipe: Recipe, identity: Mapping[str, Any], step: int) -> None:
    """Collective. Raises if the ranks differ in settings that would make them hang or train on other data."""
    own = {**identity, "the step to resume from": step, "eval.every": recipe.eval.every}
    for section in ("train", "warmup", "parallel", "memory", "checkpoint"):
        own |= {f"{section}.{key}": value for key, value in vars(getattr(recipe, section)).items()}
    for number, stage in enumerate(recipe.stages, start=1):
        own |= {f"stage {number}'s {key}": value for key, value in vars(stage).items() if key != "data"}
    own |= {
        "data.facts": recipe.data.facts,
        "data.quotes": recipe.data.quotes,
        "the plan": recipe.chosen.phases,
    }
    own["the weights of the sources"] = [[x.weight for x in sources_of(recipe, y)] for y in stages_of(recipe)]
    views = from_every_rank(own)
    for rank, view in enumerate(views):
        for key, first in views[0].items():
            if view.get(key) != first:
                raise UserError(
                    f"{key} is {first} on rank 0 but {view.get(key)} on rank {rank}: "
                    "all nodes need the same recipe and data, and an output_dir that they share"
                )
