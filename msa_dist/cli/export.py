"""`msa-dist export`."""

import argparse
from pathlib import Path

from msa_dist.recipe.paths import expanded


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="msa-dist export",
        description="Writes a checkpoint's weights, config and tokenizer for msa_dist.from_pretrained.",
    )
    parser.add_argument(
        "checkpoint", type=Path, help="a run's output_dir (its newest checkpoint) or one checkpoint"
    )
    parser.add_argument("destination", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: the run's, or a multimodal base's"
    )
    parser.add_argument(
        "--dense", action="store_true", help="leave the indexers out: a plain model, for any server"
    )
    parser.add_argument(
        "--published",
        action="store_true",
        help="put the base's vision tower and names back: the default, except for MiniMax-M3",
    )
    parser.add_argument(
        "--base",
        type=expanded,
        help="as --published, with this multimodal model (a folder or a hub name) in place of model.path",
    )
    parser.add_argument("--text-only", action="store_true", help="leave a multimodal base's other towers out")
    arguments = parser.parse_args(argv)

    from msa_dist.checkpoints.export import export

    step = export(
        arguments.checkpoint.expanduser(),
        arguments.destination.expanduser(),
        dtype=arguments.dtype,
        dense=arguments.dense,
        as_published=arguments.published,
        base=arguments.base,
        text_only=arguments.text_only,
    )
    print(f"Exported step {step} to {arguments.destination}")
