"""A run's text model in the form of its multimodal base, which is what servers read."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msa_dist.checkpoints.checkpoint import Checkpoint
from msa_dist.checkpoints.merging import merged
from msa_dist.checkpoints.multimodal_base import MultimodalBase
from msa_dist.checkpoints.tensor_file import Entry
from msa_dist.data.tokenizer import PROCESSOR_TEMPLATE
from msa_dist.experts.stored import NUMBERED_MATRICES
from msa_dist.recipe.rope_scaling import UNSCALED

# For MiniMax-M3, transformers' own way back splits a whole layer's experts at once, and in 5.17
# misnames the dense layers.
_RENAMED = {
    r"\.mlp\.gate\.(?=e_score_correction_bias)": ".block_sparse_moe.",
    r"\.mlp\.(?=(experts|gate|shared_experts)\.)": ".block_sparse_moe.",
    r"\.indexer\.": ".index_",
}
_SPARSE_KEYS = {
    "sparse_topk_blocks": "topk",
    "sparse_block_size": "block_size",
    "sparse_local_block": "local_blocks",
    "sparse_num_index_heads": "index_heads",
    "sparse_index_dim": "index_dim",
}
_NOT_THE_RUNS = ("_name_or_path", "architectures", "dtype", "model_type", "transformers_version")


def m3_entries(checkpoint: Checkpoint, likes: Mapping[str, Tensor], base: MultimodalBase) -> Iterator[Entry]:
    """The tensors to write, given the text model's on the meta device. Each reads one expert at most."""
    for name, like in likes.items():
        key = f"language_model.{name}"
        for pattern, replacement in _RENAMED.items():
            key = re.sub(pattern, replacement, key)
        module, _, leaf = key.rpartition(".")
        read = partial(merged, checkpoint, name, like)
        if module.endswith(".experts"):
            for expert in range(len(like)):
                keys = [f"{module}.{expert}.{matrix}.weight" for matrix in NUMBERED_MATRICES[leaf]]
                yield from _split(keys, like[expert], partial(read, expert))
        elif module.endswith(".gate_up_proj"):
            yield from _split([key.replace("gate_up", half) for half in ("gate", "up")], like, read)
        elif module.endswith(".gate"):
            router = partial(_router, checkpoint, name, like, base, key)
            yield Entry(key, torch.float32, tuple(like.shape), router)
        else:
            yield Entry(key, like.dtype, tuple(like.shape), read)


def laid_out_as_base(entry: Entry, base: MultimodalBase) -> Entry:
    """transformers reads stacked experts either way round, and saves them in its own."""
    stored = tuple(base.tensors[entry.key].get_shape()) if entry.key in base.tensors else entry.shape
    if stored == entry.shape or stored != (entry.shape[0], *entry.shape[:0:-1]):
        return entry
    return entry._replace(shape=stored, value=lambda: entry.value().mT)


def _split(keys: list[str], like: Tensor, read: partial[Tensor]) -> Iterator[Entry]:
    """Splits a tensor by rows. The whole is read once, for whichever part is written first."""
    held: dict[str, Tensor] = {}

    def value(key: str) -> Tensor:
        if not held:
            held.update(zip(keys, read().chunk(len(keys)), strict=True))
        return held.pop(key)

    for key in keys:
        yield Entry(key, like.dtype, (len(like) // len(keys), *like.shape[1:]), partial(value, key))


def _router(checkpoint: Checkpoint, name: str, like: Tensor, base: MultimodalBase, key: str) -> Tensor:
    """A router in float32. Some bf16 runs have rounded a frozen one, so that is taken from the base."""
    router = merged(checkpoint, name, like.float())
    if key in base.tensors:
        original = base.tensors[key][...].float()
        if torch.equal(original.bfloat16().float(), router):
            return original
    return router


def with_processor(own: Mapping[str, bytes], base: MultimodalBase) -> dict[str, bytes]:
    """The run's `own` files with the processor's."""
    files = {**base.processor_files, **own}
    # A processor prefers its own template, which may be the only one that places images, to the tokenizer's.
    if base.has_other_tokenizer and "chat_template.jinja" in own:
        files.pop(PROCESSOR_TEMPLATE, None)
    return files


def whole_config(model: Any, base: MultimodalBase) -> dict[str, Any]:
    """The base's config with the run's changes."""
    written, before, now = base.written_config, base.config.text_config.to_dict(), model.config.to_dict()
    changes = {key: x for key, x in now.items() if key not in _NOT_THE_RUNS and x != before.get(key)}
    # Some older configs have the text model's keys at their top.
    config = {key: x for key, x in _text_config(written, changes, now).items() if key in written}
    config["text_config"] = _text_config(written.get("text_config") or before, changes, now)
    config["tie_word_embeddings"] = getattr(model.config, "tie_word_embeddings", False)
    config.setdefault("dtype", None)
    for section in (config, *(config.get(name) or {} for name in base.config.sub_configs)):
        for key in section.keys() & {"dtype", "torch_dtype"}:
            section[key] = str(model.dtype).removeprefix("torch.")
    config.pop("transformers_weights", None)  # which names the base's files
    return config


def _text_config(written: dict[str, Any], changes: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The text config, with the run's changes also under the older keys that servers read."""
    text = written | changes
    if sparse := text.get("sparse_attention_config"):
        has_indexer = [int(role == "F") for role in now["msa"]["pattern"]]
        text["sparse_attention_config"] = sparse | {
            **{theirs: now["msa"][ours] for theirs, ours in _SPARSE_KEYS.items()},
            **dict.fromkeys(("sparse_attention_freq", "sparse_disable_index_value"), has_indexer),
        }
        if "layer_types" not in written:  # whose words differ between versions of transformers
            text.pop("layer_types", None)
    if "moe_layer_freq" in text:
        text["moe_layer_freq"] = [int(kind == "sparse") for kind in now["mlp_layer_types"]]
    if rope := changes.get("rope_parameters"):
        rope = rope.get("full_attention", rope)  # the older keys are for those layers
        is_old = "rope_parameters" not in written or written.get("rope_scaling")
        text |= {key: rope[key] for key in UNSCALED if key in rope and (is_old or key in written)}
        if is_old:
            is_plain = rope["rope_type"] == "default" and rope.keys() <= {"rope_type", *UNSCALED}
            text["rope_scaling"] = None if is_plain else rope
    return text
