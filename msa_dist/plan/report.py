"""Plans as text."""

import json
import shlex
from collections.abc import Sequence

from msa_dist.plan.hardware import GIB, Cluster
from msa_dist.plan.search import RUN_KEYS, JobPlan, settings_of
from msa_dist.plan.shape import ModelShape
from msa_dist.recipe.keys import DEVICE_KEYS, USABLE_MEMORY, Recipe
from msa_dist.recipe.phases import batches_of


def describe(recipe: Recipe, model: ModelShape, cluster: Cluster, gpu: str) -> str:
    network, pattern = cluster.network, model.msa.pattern
    last = batches_of(recipe)[-1]
    layers = ", ".join(f"{pattern.count(role)} {role}" for role in "FSD" if role in pattern)
    return (
        f"Model:   {model.name}, {model.weights / 1e6:,.0f}M parameters, layers {layers}\n"
        f"Step:    {last.batch_size} × {last.seq_len:,} tokens\n"
        f"Cluster: {cluster.nodes} × {network.node_size} {gpu}; a GPU sends "
        f"{network.inside_node / 1e9:g} GB/s in its node and {network.between_nodes / 1e9:g} across nodes"
    )


def choices(recipe: Recipe) -> list[str]:
    """A line for each value that was chosen, with its reason."""
    lines = []
    for key, reason in recipe.chosen.reasons.items():
        if key in recipe.chosen.phases:
            settings = recipe.chosen.phases[key].items()
            lines.append(
                f"{key}: {', '.join(f'{name} {json.dumps(x)}' for name, x in settings if x)} ({reason})"
            )
        elif recipe[key] is not None:
            lines.append(f"{key}: {json.dumps(recipe[key])} ({reason})")
    return lines


def _row(plan: JobPlan) -> dict[str, object]:
    job, parallel, memory = plan.job, plan.job.recipe.parallel, plan.job.phase.memory
    tiled = memory.mlp_tiles > 1
    saves = {"recompute": memory.recompute, "tiles": tiled, "offload": memory.offload_activations}
    return {
        "PP": parallel.pipeline,
        "DP": job.phase.groups,
        "CP": job.phase.cp,
        "strategy": job.phase.strategy,
        "head_degree": job.split.head_degree,
        "EP": parallel.ep,
        "ZeRO": parallel.zero_stage,
        "saves by": "+".join(name for name in saves if saves[name]) or "-",
        "needs GiB": f"{plan.memory.peak / GIB:.1f}",
        "fits": "yes" if plan.fits else "NO",
        "fills GiB": f"{plan.peak / GIB:.1f}",
        "sent in node": f"{plan.sent.total.inside_node / GIB:,.1f}",
        "sent across": f"{plan.sent.total.between_nodes / GIB:,.1f}",
        "job hours": f"{plan.job_seconds / 3600:,.1f}",
        "projected s": f"{plan.step.total:.2f}",
    }


def _aligned(*rows: Sequence[object]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def table(plans: dict[str, JobPlan]) -> str:
    rows = [{"": label} | _row(plan) for label, plan in plans.items()]
    unused = {
        "PP": not any(plan.job.pipelined for plan in plans.values()),
        "EP": all(plan.job.whole.family.spreadable_experts == 1 for plan in plans.values()),
    }
    columns = [name for name in rows[0] if not unused.get(name)]
    return _aligned(columns, *([row[name] for name in columns] for row in rows))


def whole_job(label: str, plan: JobPlan) -> str:
    rows: list[tuple[object, ...]] = []
    for phase in plan.phases:
        shape, saved = phase.job.phase, phase.save_bytes + phase.frozen_bytes
        parts = {
            f"steps of {shape.batch_size} × {shape.seq_len:,} tokens": (len(shape.steps), phase.step.total),
            "held-out measurements": (phase.measurements, phase.measurement_seconds),
            f"saves of {saved / GIB:,.1f} GiB": (phase.saves, phase.save_seconds),
        }
        rows += [
            (shape.name, f"{count:,}", what, f"{seconds:,.2f}", f"{count * seconds / 3600:,.2f}")
            for what, (count, seconds) in parts.items()
            if count
        ]
    total = ("whole job", "", "", "", f"{plan.job_seconds / 3600:,.2f}")
    return _aligned((label, "count", "", "s each", "hours"), *rows, total)


def explain(plan: JobPlan) -> str:
    memory, sent, step, cluster = plan.memory, plan.sent, plan.step, plan.job.cluster
    layers = [(job, layer) for job in plan.pipeline_stages for layer in range(len(job.model.layers))]
    attention = sum(job.keeps_attention(layer) for job, layer in layers)
    matmuls = sum(not result.is_attention for job, layer in layers for result in job.kept[layer].on_device)
    uses = {"for experts": sent.experts.total, "to other stages": sent.pipeline.total}
    others = "".join(f", {size / GIB:,.1f} {use}" for use, size in uses.items() if size)
    on_host, every = memory.host * cluster.network.node_size, plan.job.host.input_every
    lines = [
        f"Row 1 peaks in {memory.moment}:",
        f"{memory.state / GIB:.1f} GiB of weights, gradients and optimizer, "
        f"{memory.kept / GIB:.1f} kept for the backward, {memory.working / GIB:.1f} working.",
        attention + matmuls and f"Recomputation keeps {attention} layers' attention and {matmuls} products.",
        every > 1 and f"The host holds the input of one layer in {every}.",
        on_host and f"It offloads {on_host / GIB:,.0f} GiB to each node's host memory.",
        f"It computes for {step.computing:.2f} s with the {plan.job.kernels} kernels, and waits "
        f"{step.waiting:.2f} s for transfers.",
        step.idle and f"Its slowest stage idles for {step.idle:.2f} s while the pipeline fills and drains.",
        f"It sends {sent.attention.total / GIB:,.1f} GiB for attention{others} "
        f"and {sent.zero.total / GIB:,.1f} for ZeRO.",
        "Figures are for one GPU and one step, bytes in GiB. "
        f"A plan fits in {cluster.usable_memory / GIB:.1f} GiB, {USABLE_MEMORY:.0%} of a GPU.",
        "Times are a projection: H100 kernel rates, scaled by datasheet for other GPUs, and link speeds.",
    ]
    return "\n".join(str(line) for line in lines if line)


def command(plan: JobPlan, recipe: Recipe, arguments: Sequence[str]) -> str:
    """The line that runs the plan, given the `arguments` that made `recipe`."""
    cluster, changes = plan.job.cluster, []
    settings = {key: plan.job.recipe[key] for key in ("parallel.pipeline", *RUN_KEYS)}
    if not recipe.stages:  # whose own settings the trainer plans in the same way
        last = settings_of(plan.job.phase)
        settings |= {key: last[name] for key in DEVICE_KEYS if (name := key.partition(".")[2]) in last}
        settings["warmup.cp"] = plan.phases[0].job.phase.cp if len(plan.phases) > 1 else None
    for key, value in settings.items():
        if value != recipe[key] or (value is not None and recipe.is_open(key) and key.startswith("parallel")):
            changes += [f"--{key}", "null" if value is None else str(value).lower()]
    launcher = f"torchrun --nproc-per-node {cluster.network.node_size}"
    if cluster.nodes > 1:
        launcher += f' --nnodes {cluster.nodes} --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:29500"'
    # torchrun reads a script's arguments as templates, in which $$ stands for $.
    words = [word.replace("$", "$$") for word in ("-m", "msa_dist", "train", *arguments, *changes)]
    return f"{launcher} {shlex.join(words)}"
