"""The mesh's coordinates and groups, against torch's and DeepSpeed's, and how long its groups live."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from msa_dist.integrations.deepspeed.internals import forget_earlier_groups, start_deepspeed
from msa_dist.parallel.mesh import Mesh, destroy_groups
from msa_dist.train import Sharder
from msa_dist.train.trainer import Trainer
from tests.ranks import run_ranks
from tests.train.runs import PlainRun, assert_same_metrics, options, run_each, write_inputs


@pytest.mark.parametrize(("stages", "cp", "ep"), [(1, 1, 1), (1, 8, 3), (2, 3, 4), (3, 2, 8), (24, 1, 1)])
def test_coordinates_are_those_of_a_row_major_grid(stages, cp, ep):
    by_sequence = itertools.product(range(stages), range(24 // stages // cp), range(cp))
    by_experts = itertools.product(range(stages), range(24 // stages // ep), range(ep))
    for rank, (sequence, experts) in enumerate(zip(by_sequence, by_experts, strict=True)):
        mesh = Mesh(24, rank, stages, cp, ep)
        assert (mesh.pipeline_stage, mesh.data_rank) == sequence[:2]
        assert (mesh.pipeline_stage, mesh.expert_replica, mesh.expert_rank) == experts
        assert list(mesh.own_experts(48)) == torch.arange(48).chunk(ep)[experts[2]].tolist()


@pytest.mark.parametrize(
    ("degrees", "message"),
    [
        ({"pipeline_stages": 3}, "pipeline stages is 3; it must divide the world size, 8"),
        ({"cp": 0}, "cp is 0; it must divide the world size, 8"),
        ({"pipeline_stages": 2, "ep": 8}, "ep is 8; it must divide the ranks of a pipeline stage, 4"),
    ],
)
def test_a_degree_that_does_not_divide_is_refused(degrees, message):
    with pytest.raises(ValueError, match=message):
        Mesh(8, **degrees)


def live_groups():
    return len(dist.distributed_c10d._world.pg_map)


def members(group):
    """Found by communicating."""
    ranks = [None] * group.size()
    dist.all_gather_object(ranks, dist.get_rank(), group=group)
    return ranks


def check_groups():
    from deepspeed.utils import groups

    start_deepspeed()
    for stages, degree in (1, 2), (2, 2), (2, 1), (1, 4):
        mesh, name = Mesh.current(pipeline_stages=stages, cp=degree, ep=degree), f"ep_size_{degree}"
        forget_earlier_groups()
        groups._create_expert_and_data_parallel(degree, pp_size=stages)
        assert members(mesh.expert_group()) == members(groups._get_expert_parallel_group(name))
        assert members(mesh.expert_replica_group()) == members(groups._get_expert_data_parallel_group(name))
        assert members(mesh.cp_group()) == members(dist.new_subgroups(degree)[0])
        assert mesh.cp_group() is not mesh.expert_group()
    forget_earlier_groups()

    group, before = Sharder(2).cp.group, live_groups()
    assert Sharder(2, stages=2, strategy="ring").cp.group is group
    assert live_groups() == before
    destroy_groups([group])
    assert live_groups() == before - 1
    assert members(Sharder(2).cp.group) == [[0, 1], [2, 3]][dist.get_rank() // 2]


def test_groups_have_the_right_ranks_and_are_made_once():
    run_ranks(4, check_groups)


def groups_in_each_step(command_lines):
    counts, destroyed, step, destroy = [], {}, Trainer._step, dist.destroy_process_group

    def counted(*arguments):
        counts[-1].append(live_groups())
        return step(*arguments)

    def noted(group):
        destroyed[group] = group._get_sequence_number_for_group()
        destroy(group)

    with (
        mock.patch.object(Trainer, "_step", counted),
        mock.patch.object(dist, "destroy_process_group", noted),
    ):
        for arguments in command_lines:
            counts.append([])
            run_each([arguments])
    # Gloo would go on serving a destroyed group, and NCCL would not.
    assert any(destroyed.values())
    assert {group: group._get_sequence_number_for_group() for group in destroyed} == destroyed
    return counts


@pytest.mark.parametrize(
    "backend", [pytest.param("gloo", marks=pytest.mark.slow), pytest.param("nccl", marks=pytest.mark.gpu)]
)
def test_the_groups_do_not_grow_with_the_phases(backend, tmp_path):
    """The frozen warm-up has an engine of its own, and every phase another degree than the one before."""
    write_inputs(tmp_path)
    common = {"warmup.freeze_backbone": True, "train.steps": 3, "train.micro_batch_size": 1}
    if backend == "nccl":
        common |= {"parallel.device": "cuda", "model.dtype": "float32", "model.backend": "torch"}
    spreads = {
        "zero3": {"parallel.zero_stage": 3, "warmup.cp": 1, "stages": [2, 4]},
        "pipeline": {"parallel.pipeline": 2, "warmup.cp": 2, "stages": [1, 2]},
    }
    runs = [
        options(
            tmp_path, tmp_path / name, common | x | {"stages": [{"steps": 1, "cp": cp} for cp in x["stages"]]}
        )
        for name, x in spreads.items()
    ]
    for zero3, pipeline in run_ranks(4, groups_in_each_step, runs, backend=backend):
        assert zero3 == [zero3[0]] * 3
        # The tied embeddings, once they train, have a group.
        assert pipeline == [pipeline[0]] + [pipeline[0] + 1] * 2

    plain = PlainRun(options(tmp_path, tmp_path / "plain", common | {"parallel.device": "cpu"}))
    for name in spreads:
        assert_same_metrics(tmp_path / name, plain.metrics, rtol=1e-4)
        plain.assert_same_updates(tmp_path / name)
