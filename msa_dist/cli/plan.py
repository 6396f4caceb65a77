"""`msa-dist plan`."""

import argparse
import math
from collections.abc import Callable

from msa_dist.errors import UserError
from msa_dist.parallel.cost import Network
from msa_dist.plan.hardware import GIB, GPUS, HOST_GIB_FOR_A_GPU, STORAGE_BYTES_PER_S, Cluster
from msa_dist.recipe.keys import DEVICE_KEYS
from msa_dist.scope import lasting_objects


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
    parser.add_argument(
        "--host-memory", type=speed, default=HOST_GIB_FOR_A_GPU, metavar="GIB", help="for a GPU (%(default)g)"
    )
    parser.add_argument("--rows", type=count, default=10, help="plans to show (%(default)s)")
    return parser


@lasting_objects()
def main(argv: list[str]) -> None:
    options, arguments = _parser().parse_known_args(argv)
    gpu = GPUS[options.gpu]
    inside_node = options.inside_node * 1e9 if options.inside_node else gpu.nvlink
    network = Network(options.gpus_per_node, inside_node, options.between_nodes * 1e9)
    cluster = Cluster(gpu, options.nodes, network, options.storage * 1e9, options.host_memory * GIB)

    from msa_dist.recipe.parsing import parse_recipe

    recipe = parse_recipe(arguments)

    from msa_dist.plan import defaults, placement, report
    from msa_dist.plan.checks import check_ranges
    from msa_dist.plan.search import best_plan, check_modelled, ranked_plans
    from msa_dist.plan.shape import ModelShape
    from msa_dist.recipe.model_config import fit_length, load_config
    from msa_dist.recipe.phases import batches_of

    if recipe.train.epochs:
        raise UserError("train.epochs follows from the data, which is not read here: pass --train.steps")
    check_ranges(recipe)
    check_modelled(recipe)
    defaults.choose_extension(recipe)
    config = load_config(recipe.model)
    fit_length(recipe.model, config, max(x.span for x in batches_of(recipe)), warns=False)
    defaults.choose_lora_targets(recipe, config)
    model = ModelShape.of(recipe.model, config)
    defaults.choose_training(recipe, config, model.msa)
    placement.choose_without_devices(recipe, on_gpu=True)
    plans = ranked_plans(recipe, model, cluster)
    shown = {str(place): plan for place, plan in enumerate(plans[: options.rows], 1)}
    print(report.describe(recipe, model, cluster, options.gpu), end="\n\n")
    print("Left out, and chosen:", *report.choices(recipe), sep="\n  ", end="\n\n")
    try:
        if any(key not in recipe.chosen.left_out for key in DEVICE_KEYS) or recipe.parallel.pipeline > 1:
            shown["as given"] = best_plan(recipe, model, cluster)
    except UserError as error:
        print(f"As given, the recipe cannot run here: {error}", end="\n\n")
    print(report.table(shown), report.explain(plans[0]), sep="\n\n", end="\n\n")
    print(report.whole_job("row 1", plans[0]), end="\n\n")
    if (given := shown.get("as given")) and given.fits and given.job_seconds != plans[0].job_seconds:
        print(report.whole_job("as given", given), end="\n\n")
    if recipe.parallel.deepspeed:
        print("Of parallel.deepspeed, only reduce_bucket_size was taken into account.", end="\n\n")
    if not plans[0].fits:
        raise UserError(
            f"nothing fits: the smallest plan needs {plans[0].memory.peak / GIB:.1f} GiB a GPU. Add nodes, "
            "shorten the sequences, or try --model.lora.rank 16"
        )
    where = " on every node, with MASTER_ADDR naming one of them" if cluster.nodes > 1 else ""
    print(f"To run row 1{where}:", report.command(plans[0], recipe, arguments), sep="\n")
