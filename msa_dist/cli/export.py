"""`msa-dist export`."""

import argparse
from pathlib import Path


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
        "--dtype", choices=["float32", "bfloat16"], help="default: the one that the run trained in"
    )
    arguments = parser.parse_args(argv)

    from msa_dist.train.checkpoints.export import export

    step = export(
        arguments.checkpoint.expanduser(), arguments.destination.expanduser(), dtype=arguments.dtype
    )
    print(f"Exported step {step} to {arguments.destination}")
