"""Plans as text."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from itertools import compress

from msa_dist.plan.hardware import GIB, Cluster
from msa_dist.plan.job import ModelShape
from msa_dist.plan.schedule import checkpoint_bytes
from msa_dist.plan.search import JobPlan
from msa_dist.recipe.keys import USABLE_MEMORY, MemoryRecipe, Recipe
from msa_dist.recipe.phases import last_batches

_COLUMNS = (
    *("", "PP", "DP", "CP", "strategy", "head_degree", "EP", "ZeRO", "saves by"),
    *("needs GiB", "fits", "fills GiB", "sent in node", "sent across", "job hours", "projected s"),
)


def describe(recipe: Recipe, model: ModelShape, cluster: Cluster, gpu: str) -> str:
    network, pattern = cluster.network, model.msa.pattern
    last = last_batches(recipe)
    layers = ", ".join(f"{pattern.count(role)} {role}" for role in "FSD" if role in pattern)
    return (
        f"Model:   {model.name}, {model.weights / 1e6:,.0f}M parameters, layers {layers}\n"
        f"Step:    {last.batch_size} × {last.seq_len:,} tokens\n"
        f"Cluster: {cluster.nodes} × {network.node_size} {gpu}; a GPU sends "
        f"{network.inside_node / 1e9:g} GB/s in its node and {network.between_nodes / 1e9:g} across nodes"
    )


def _savings(memory: MemoryRecipe) -> str:
    used = {
        "recompute": memory.recompute,
        "tiles": memory.mlp_tiles > 1,
        "offload": memory.offload_activations,
    }
    return "+".join(name for name in used if used[name]) or "-"


def _row(label: str, plan: JobPlan) -> tuple[object, ...]:
    job = plan.job
    return (
        *(
            label,
            job.stages,
            job.phase.groups,
            job.phase.cp,
            job.recipe.parallel.strategy,
            job.split.head_degree,
        ),
        *(job.recipe.parallel.ep, job.recipe.parallel.zero_stage, _savings(job.recipe.memory)),
        *(f"{plan.memory.peak / GIB:.1f}", "yes" if plan.fits else "NO", f"{plan.peak / GIB:.1f}"),
        *(f"{plan.traffic.inside_node / GIB:,.1f}", f"{plan.traffic.between_nodes / GIB:,.1f}"),
        f"{plan.job_seconds / 3600:,.1f}",
        f"{plan.seconds:.2f}",
    )


def _aligned(*rows: Sequence[object]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def table(plans: dict[str, JobPlan]) -> str:
    rows = [_COLUMNS, *(_row(label, plan) for label, plan in plans.items())]
    unused = {
        "PP": all(plan.job.stages == 1 for plan in plans.values()),
        "EP": all(plan.job.whole.spreadable_experts == 1 for plan in plans.values()),
    }
    return _aligned(*(list(compress(row, (not unused.get(name) for name in _COLUMNS))) for row in rows))


def whole_job(label: str, plan: JobPlan) -> str:
    rows: list[tuple[object, ...]] = []
    for phase in plan.phases:
        shape = phase.job.phase
        parts = {
            f"steps of {shape.batch_size} × {shape.seq_len:,} tokens": (len(shape.steps), phase.step_seconds),
            "held-out measurements": (phase.measurements, phase.measurement_seconds),
            f"saves of {checkpoint_bytes(phase) / GIB:,.1f} GiB": (phase.saves, phase.save_seconds),
        }
        rows += [
            (shape.name, f"{count:,}", what, f"{seconds:,.2f}", f"{count * seconds / 3600:,.2f}")
            for what, (count, seconds) in parts.items()
            if count
        ]
    total = ("whole job", "", "", "", f"{plan.job_seconds / 3600:,.2f}")
    return _aligned((label, "count", "", "s each", "hours"), *rows, total)


def _kept(plan: JobPlan) -> str:
    layers = [(job, layer) for job in plan.stages for layer in range(len(job.model.layers))]
    attention = sum(job.keeps_attention(layer) for job, layer in layers)
    products = sum(not result.is_attention for job, layer in layers for result in job.kept(layer).on_device)
    text = ""
    if attention or products:
        text += f"Recomputation keeps {attention} layers' attention and {products} products.\n"
    if plan.job.host.input_every > 1:
        text += f"The host holds the input of one layer in {plan.job.host.input_every}.\n"
    return text


def explain(plan: JobPlan) -> str:
    memory, cluster = plan.memory, plan.job.cluster
    sent, step = plan.sent, plan.phases[-1].step
    uses = {"for experts": sent.experts.total, "to other stages": sent.stages.total}
    others = "".join(f", {size / GIB:,.1f} {use}" for use, size in uses.items() if size)
    on_host = memory.host * cluster.network.node_size
    return (
        f"Row 1 peaks in {memory.moment}:\n"
        f"{memory.state / GIB:.1f} GiB of weights, gradients and optimizer, "
        f"{memory.kept / GIB:.1f} kept for the backward, {memory.working / GIB:.1f} working.\n"
        + _kept(plan)
        + (f"It offloads {on_host / GIB:,.0f} GiB to each node's host memory.\n" if on_host else "")
        + f"It computes for {plan.compute_seconds:.2f} s with the {plan.job.kernels} kernels, and waits "
        f"{step.waiting:.2f} s for transfers.\n"
        + (
            f"Its slowest stage idles for {step.idle:.2f} s while the pipeline fills and drains.\n"
            if step.idle
            else ""
        )
        + f"It sends {sent.attention.total / GIB:,.1f} GiB for attention{others} "
        f"and {sent.zero.total / GIB:,.1f} for ZeRO.\n"
        f"Figures are for one GPU and one step, bytes in GiB. "
        f"A plan fits in {cluster.usable_memory / GIB:.1f} GiB, {USABLE_MEMORY:.0%} of a GPU.\n"
        "Times are a projection: H100 kernel rates, scaled by datasheet for other GPUs, and link speeds."
    )


def command(plan: JobPlan, recipe: Recipe, arguments: Sequence[str]) -> str:
    """The line that runs the plan, given the `arguments` that made `recipe`."""
    cluster, changes = plan.job.cluster, []
    given, planned = asdict(recipe), asdict(plan.job.recipe)
    for section in ("parallel", "memory"):
        for key, value in planned[section].items():
            if value != given[section][key]:
                changes += [f"--{section}.{key}", str(value).lower()]
    launcher = f"torchrun --nproc-per-node {cluster.network.node_size}"
    if cluster.nodes > 1:
        launcher += f' --nnodes {cluster.nodes} --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:29500"'
    # torchrun reads a script's arguments as templates, in which $$ stands for $.
    words = [word.replace("$", "$$") for word in ("-m", "msa_dist", "train", *arguments, *changes)]
    return f"{launcher} {shlex.join(words)}"
