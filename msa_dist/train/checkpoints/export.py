"""Turns a training checkpoint into a folder that `msa_dist.from_pretrained` loads."""

import tempfile
from pathlib import Path

import torch
import transformers
from transformers.initialization import no_init_weights

from msa_dist.nn import convert
from msa_dist.train.checkpoints.checkpoint import Checkpoint, newest_checkpoint
from msa_dist.train.checkpoints.engine_state import load_weights
from msa_dist.train.data import load_tokenizer
from msa_dist.train.errors import UserError
from msa_dist.train.model import add_lora
from msa_dist.train.recipe import LoraRecipe


def export(source: Path, destination: Path, *, dtype: str | None = None) -> int:
    """`source` is a checkpoint, or a run's folder for its newest. Returns the step. LoRA is merged in."""
    checkpoint = Checkpoint(source) if (source / "state.json").exists() else newest_checkpoint(source)
    if checkpoint is None:
        raise UserError(f"{source} holds no checkpoint: train with --checkpoint.every above 0")
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{destination} is in use: name a new or empty folder")
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    final_dtype = getattr(torch, dtype) if dtype else config.dtype
    lora = LoraRecipe(**checkpoint.state["recipe"]["model"]["lora"])
    with no_init_weights():
        # Adapters are merged in float32, so that the sum is rounded once.
        working_dtype = torch.float32 if lora.rank else final_dtype
        model = convert(transformers.AutoModelForCausalLM.from_config(config, dtype=working_dtype))
    model.tie_weights()
    adapted = add_lora(model, lora) if lora.rank else None
    load_weights(model, checkpoint.read)
    if adapted is not None:
        model = adapted.merge_and_unload().to(final_dtype)
    model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        staged = Path(scratch, "export")
        model.save_pretrained(staged)
        load_tokenizer(str(checkpoint.folder)).save_pretrained(staged)
        staged.rename(destination)
    return checkpoint.progress.step
