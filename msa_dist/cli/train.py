"""`msa-dist train`."""

import sys
import warnings

import torch.distributed as dist

from msa_dist.cli.console import show_log
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.scope import lasting_objects


def main(argv: list[str]) -> None:
    recipe = parse_recipe(argv)
    with lasting_objects():
        from msa_dist.train.trainer import prepared  # late, so that --help and a mistyped key answer at once

        show_log()
        # DeepSpeed's calls of collectives that torch has renamed; nothing a user could act on.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        trainer = prepared(recipe)
    stopped_by = trainer.run()
    dist.destroy_process_group()
    if stopped_by:
        sys.exit(128 + stopped_by)
