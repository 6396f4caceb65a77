"""`msa-dist train`."""

import gc
import sys
import warnings

import torch.distributed as dist

from msa_dist.cli.console import show_log
from msa_dist.recipe.parsing import parse_recipe


def main(argv: list[str]) -> None:
    recipe = parse_recipe(argv)
    # The imports leave a million objects that never die, and each full collection would walk them all.
    gc.disable()
    try:
        from msa_dist.train.trainer import train  # late, so that --help and a mistyped key answer at once
    finally:
        gc.freeze()
        gc.enable()

    show_log()
    # DeepSpeed's calls of collectives that torch has renamed; nothing a user could act on.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

    stopped_by = train(recipe)
    dist.destroy_process_group()
    if stopped_by:
        sys.exit(128 + stopped_by)
