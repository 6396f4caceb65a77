"""`msa-dist plan`."""

import argparse
import math
from collections.abc import Callable

from msa_dist.errors import UserError
from msa_dist.parallel.cost import Network
from msa_dist.plan.hardware import GIB, GPUS, STORAGE_BYTES_PER_S, Cluster


def _positive(kind: type) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="msa-dist plan",
        description="Ranks the ways to spread a training run over a cluster. Needs no GPU and no weights.",
        epilog="All other arguments are those of msa-dist train: --config RECIPE.yaml, or for instance "
        "--model.path NAME_OR_CONFIG_JSON --train.seq_len 1048576 --train.batch_size 1.",
        allow_abbrev=False,
    )
    count, speed = _positive(int), _positive(float)
    parser.add_argument("--gpu", type=str.upper, choices=GPUS, default="H100")
    parser.add_argument("--nodes", type=count, default=1)
    parser.add_argument("--gpus-per-node", type=count, default=Network.node_size, metavar="GPUS")
    parser.add_argument(
        "--inside-node", type=speed, metavar="GB/S", help="gigabytes a second that a GPU sends (its NVLink)"
    )
    parser.add_argument(
        "--between-nodes",
        type=speed,
        default=Network.between_nodes / 1e9,
        metavar="GB/S",
        help="gigabytes a second that a GPU sends (%(default)g: a 400 Gb/s link for each GPU)",
    )
    parser.add_argument(
        "--storage",
        type=speed,
        default=STORAGE_BYTES_PER_S / 1e9,
        metavar="GB/S",
        help="gigabytes a second that a node writes to output_dir (%(default)g)",
    )
    parser.add_argument("--rows", type=count, default=10, help="plans to show (%(default)s)")
    return parser


def main(argv: list[str]) -> None:
    options, arguments = _parser().parse_known_args(argv)
    gpu = GPUS[options.gpu]
    inside_node = options.inside_node * 1e9 if options.inside_node else gpu.nvlink
    network = Network(options.gpus_per_node, inside_node, options.between_nodes * 1e9)
    cluster = Cluster(gpu, options.nodes, network, options.storage * 1e9)

    from msa_dist.recipe.parsing import parse_recipe

    recipe = parse_recipe(arguments)

    from msa_dist.plan import report
    from msa_dist.plan.job import ModelShape
    from msa_dist.plan.search import estimate, ranked_plans

    model = ModelShape.of(recipe.model)
    plans = ranked_plans(recipe, model, cluster)
    shown = {str(place): plan for place, plan in enumerate(plans[: options.rows], 1)}
    print(report.describe(recipe, model, cluster, options.gpu), end="\n\n")
    try:
        shown["as given"] = estimate(recipe, model, cluster)
    except UserError as error:
        print(f"As given, the recipe cannot run here: {error}", end="\n\n")
    print(report.table(shown), report.explain(plans[0]), sep="\n\n", end="\n\n")
    print(report.whole_job("row 1", plans[0]), end="\n\n")
    if "as given" in shown and shown["as given"].fits and recipe != plans[0].job.recipe:
        print(report.whole_job("as given", shown["as given"]), end="\n\n")
    if recipe.parallel.deepspeed:
        print("Of parallel.deepspeed, only reduce_bucket_size was taken into account.", end="\n\n")
    if not plans[0].fits:
        raise UserError(
            f"nothing fits: the smallest plan needs {plans[0].memory.peak / GIB:.1f} GiB a GPU. Add nodes, "
            "shorten the sequences, or try --parallel.offload_optimizer true or --model.lora.rank 16"
        )
    where = " on every node, with MASTER_ADDR naming one of them" if cluster.nodes > 1 else ""
    print(f"To run row 1{where}:", report.command(plans[0], recipe, arguments), sep="\n")
