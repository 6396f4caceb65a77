"""An export's README. It names no local path, since exports get published."""

import json
from typing import Any

import yaml

from msa_dist import __version__
from msa_dist.checkpoints.checkpoint import Checkpoint
from msa_dist.models.settings import checkpoint_settings
from msa_dist.recipe.paths import could_be_on_the_hub

_SPARSE = """This model has MiniMax Sparse Attention. Load it with msa_dist, since transformers has
indexers only for MiniMax-M3.

```python
import msa_dist

model = msa_dist.from_pretrained("NAME_OR_FOLDER")
```"""
_DENSE = """This model was trained with MiniMax Sparse Attention, and exported without its indexers.
It runs dense.

```python
from transformers import {auto}

model = {auto}.from_pretrained("NAME_OR_FOLDER")
```"""


def model_card(checkpoint: Checkpoint, config: Any, *, dense: bool, multimodal: bool) -> str:
    recipe, progress, sparsity = checkpoint.state["recipe"], checkpoint.progress, checkpoint_settings(config)
    model, train, warmup = recipe["model"], recipe["train"], recipe["warmup"]
    header = {"library_name": "transformers" if dense else "msa-dist", "tags": ["msa-dist"]}
    had_base = (checkpoint.state.get("base") or {}).get("digest", model["path"])
    base = "a local model" if had_base else "random weights"
    if model.get("revision") and could_be_on_the_hub(model["path"]):
        header["base_model"], base = model["path"], f"`{model['path']}` at `{model['revision']}`"
    stages = [(x["steps"], x["seq_len"] or train["seq_len"]) for x in recipe.get("stages", ())]
    stages = stages or [(max(train["steps"] - warmup["steps"], 0), train["seq_len"])]
    rank = model["lora"]["rank"]
    facts, quotes = (recipe["data"].get(key, 0) for key in ("facts", "quotes"))
    merged = "merged into the NF4 base's values" if model.get("quantize") else "merged"
    rate = f"{train['lr']:g}" + ("" if train.get("qk_lr") is None else f" (Q and K: {train['qk_lr']:g})")
    rows = {
        "started from": base,
        "trained": f"LoRA of rank {rank}, now {merged}, and the indexers" if rank else "all weights",
        "steps done": f"{progress.step:,} of {train['steps']:,}",
        "tokens read": f"{progress.position:,}",
        "in plain text, if any": f"up to {facts:.1%} invented facts, {quotes:.1%} repeated passages",
        "dense warm-up": f"{warmup['steps']:,} steps" + ", of the indexers alone" * warmup["freeze_backbone"],
        "sparse steps": ", then ".join(f"{steps:,} at {length:,} tokens" for steps, length in stages),
        "peak learning rate": f"{rate}, {train['schedule']}",
        "attention": "top {topk} of blocks of {block_size}, layers `{pattern}`".format(**sparsity),
        "RoPE": f"`{json.dumps(getattr(config, 'rope_parameters', None))}`",
    }
    table = "".join(f"| {name} | {value} |\n" for name, value in rows.items())
    auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
    usage = _DENSE.format(auto=auto) if dense else _SPARSE
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# A {config.model_type} model trained with msa_dist\n\n"
        f"{usage}\n\n## How it was made\n\n| | |\n|---|---|\n{table}\n"
        f"Exported by msa_dist {__version__}. It is untested beyond the length that it was trained at.\n"
    )
