"""Multimodal models under a prepared trainer, against transformers' own model in one process."""

import pytest
import torch
import torch.distributed as dist
import transformers

from msa_dist import convert, prepare_trainer
from msa_dist.nn import is_indexer_parameter
from tests.nn.families import family_model
from tests.nn.models import BLOCK, gradients
from tests.nn.sweep import assert_same_gradients
from tests.ranks import run_ranks
from tests.trainer import jobs

# Frames, height and width in patches, of which four make a token. The last record has only text.
IMAGES, VIDEO = [[1, 4, 6], [1, 8, 4], [1, 2, 2]], [3, 4, 4]


def batch_of(config, with_video):
    """Two padded rows. Without the video there is one image, so that a rank has nothing to encode."""
    vision, generator = config.vision_config, torch.Generator().manual_seed(0)
    width = 3 * vision.temporal_patch_size * vision.patch_size**2
    ids, kinds = torch.randint(12, 80, (2, 90), generator=generator), torch.zeros(2, 90, dtype=torch.int)
    grids = torch.tensor(IMAGES if with_video else IMAGES[:1])
    for (row, start), grid in zip([(0, 5), (0, 60), (1, 3)], grids, strict=False):
        kinds[row, start : start + grid.prod() // 4] = 1
    batch = {"image_grid_thw": grids}
    batch["pixel_values"] = torch.randn(int(grids.prod(1).sum()), width, generator=generator)
    if with_video:
        apart = 4 if config.model_type == "qwen2_5_vl" else 7  # later families put a time before each frame
        for frame in range(VIDEO[0]):
            kinds[1, 20 + apart * frame :][:4] = 2
        batch["video_grid_thw"] = torch.tensor([VIDEO])
        batch["pixel_values_videos"] = torch.randn(48, width, generator=generator)
    ids = ids.masked_fill(kinds == 1, config.image_token_id).masked_fill(kinds == 2, config.video_token_id)
    mask = torch.arange(90) < torch.tensor([[90], [61]])
    labels = ids.masked_fill((kinds > 0) | ~mask, -100)
    return batch | {
        "input_ids": ids,
        "mm_token_type_ids": kinds,
        "attention_mask": mask.long(),
        "labels": labels,
    }


def dense(family):
    return family_model(family, multimodal=True, image_token_id=90, video_token_id=91)


def step(family, engine, with_video, folder):
    """An SGD step's gradients, and the patches that this rank encoded in it."""
    jobs.forget_accelerator()
    model, job, patches = convert(dense(family), block_size=BLOCK), jobs.Job(engine=engine), []
    model.model.visual.patch_embed.register_forward_hook(lambda _, x, __: patches.append(len(x[0])))
    before, batch = jobs.weights_of(model), batch_of(model.config, with_video)
    arguments = {"output_dir": str(folder), "max_steps": 1, "optim": "sgd", "learning_rate": jobs.RATE}
    arguments |= {"max_grad_norm": 0.0, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments |= {"gradient_checkpointing": True, "dataloader_pin_memory": False} | jobs.engine_arguments(job)
    arguments = jobs.as_on_an_accelerator(job, transformers.TrainingArguments, arguments)
    trainer = transformers.Trainer(model, arguments, lambda _: dict(batch), train_dataset=[{}] * 8)
    prepare_trainer(trainer, cp=dist.get_world_size(), warmup_steps=0).train()
    after = jobs.weights_of(trainer.model)
    return {name: (before[name] - after[name]) / jobs.RATE for name in before}, patches


long = pytest.mark.long


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "engine", "patches"),
    [
        ("qwen3_vl", "ddp", [[24, 32], [36, 16]]),
        pytest.param("qwen3_vl", "zero3", [[24], [24]], marks=long),
        pytest.param("qwen3_vl_moe", "fsdp", [[24, 16], [32, 16], [4, 16]], marks=long),
        pytest.param("qwen3_5", "ddp", [[24, 32], [36, 16]], marks=long),
        pytest.param("qwen2_5_vl", "ddp", [[24, 32], [36, 16]], marks=long),
    ],
)
def test_ranks_share_the_frames_and_take_the_step_of_one_process(family, engine, patches, tmp_path):
    plain, with_video = dense(family), len(patches[0]) > 1
    plain(**batch_of(plain.config, with_video)).loss.backward()
    expected = gradients(plain)
    assert all(grad.any() for name, grad in expected.items() if "visual" in name)
    results = run_ranks(len(patches), step, family, engine, with_video, tmp_path)
    for found, _ in results:
        assert_same_gradients(found, expected)
        assert all(grad.any() for name, grad in found.items() if is_indexer_parameter(name))
    assert [encoded for _, encoded in results] == patches
