"""The engines on NCCL ranks that share a GPU."""

import pytest

from tests.ranks import run_ranks
from tests.train.runs import PlainRun, assert_same_metrics, options, read_metrics, run_each

pytestmark = pytest.mark.gpu

# In float32, where an update can be held to one process's; the Triton kernels take only 16 bits.
EXACT = {
    "parallel.device": "cuda",
    "model.dtype": "float32",
    "model.backend": "torch",
    "train.micro_batch_size": 1,
}
TRITON = {"parallel.device": "cuda", "model.dtype": "bfloat16", "train.micro_batch_size": 1}
RESUMED = {
    "train.optimizer": "adamw",
    "train.lr": 0.001,
    "train.indexer_lr": 0.001,
    "warmup.freeze_backbone": True,
}


@pytest.mark.parametrize(
    "spread",
    [
        {"parallel.zero_stage": 3, "memory.recompute": True, "memory.offload_activations": True},
        {"parallel.pipeline": 2},
    ],
    ids=["zero3", "pipeline"],
)
def test_four_ranks_at_cp_2(inputs, tmp_path, spread):
    spread = spread | {"parallel.cp": 2}
    runs = [
        options(inputs, tmp_path / "exact", spread | EXACT),
        *(
            options(inputs, tmp_path / "triton", spread | TRITON | RESUMED | {"train.steps": last})
            for last in (2, 3)
        ),
    ]
    run_ranks(4, run_each, runs, backend="nccl")

    plain = PlainRun(options(inputs, tmp_path / "plain"))
    assert_same_metrics(tmp_path / "exact", plain.metrics, rtol=1e-4)
    plain.assert_same_updates(tmp_path / "exact")
    expected = [line["loss"] for line in PlainRun(options(inputs, tmp_path / "plain", RESUMED)).metrics]
    assert read_metrics(tmp_path / "triton", "loss") == pytest.approx(expected, rel=0.02)
