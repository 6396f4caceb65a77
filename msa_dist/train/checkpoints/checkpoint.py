"""Checkpoints on disk. They hold whole tensors by name and no pickle, so any ranks can resume from them.

checkpoints/step-00000020/
    state.json                  the format's version, the `Progress`, the recipe, and the files below
    rank-00000-000.safetensors  "weights/NAME", "exp_avg/NAME" and "exp_avg_sq/NAME", spread over the ranks
    config.json and the tokenizer's files

A folder gets that name only when it is complete, and loses it before it is deleted.
"""

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import torch.distributed as dist

from msa_dist.train.errors import UserError

FORMAT_VERSION = 1
_FILE_BYTES = 2**31
_SCRATCH = "incomplete"


@dataclass(frozen=True)
class Progress:
    """Where a run stands. The learning rates and the random state follow from the step and the recipe."""

    step: int = 0
    position: int = 0  # tokens taken from the data
    frozen: bool = False  # whether the optimizer state is that of the indexers alone
    optimizer_steps: int = 0


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.state: dict[str, Any] = json.loads((folder / "state.json").read_text(encoding="utf-8"))
            if self.state["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{folder} has format {self.state['format_version']}: upgrade msa-dist to read it"
                )
            self.progress = Progress(**self.state["progress"])
            files = [safetensors.safe_open(folder / name, "pt") for name in self.state["files"]]
        except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
            raise UserError(
                f"{folder} is damaged ({error!r}): move it away to use the one before it"
            ) from None
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118

    def read(self, kind: str, name: str) -> torch.Tensor:
        key = f"{kind}/{name}"
        if key not in self._files:
            raise UserError(f"{self.folder} has no {key}: it is the checkpoint of another model")
        return self._files[key].get_tensor(key)


def newest_checkpoint(output_dir: Path) -> Checkpoint | None:
    folders = _complete(output_dir / "checkpoints")
    return Checkpoint(folders[-1]) if folders else None


def save_checkpoint(
    output_dir: Path,
    progress: Progress,
    tensors: Iterable[tuple[str, str, torch.Tensor]],
    *,
    writers: int,
    settings: dict[str, Any],
    save_files: Callable[[Path], object],
    keep: int,
) -> Path:
    """Collective. Each run of `writers` consecutive ranks sees the same `tensors`, and shares the writing."""
    root, rank = output_dir / "checkpoints", dist.get_rank()
    scratch, folder = root / _SCRATCH, root / f"step-{progress.step:08d}"
    if rank == 0:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
    dist.barrier()
    if not scratch.is_dir():
        raise UserError(
            f"rank {rank} cannot see {scratch}: output_dir must be on storage that all nodes share"
        )
    files: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(files, _write_tensors(scratch, tensors, rank, writers))
    if rank == 0:
        state = {
            "format_version": FORMAT_VERSION,
            "progress": dataclasses.asdict(progress),
            "files": [name for names in files for name in names],
            **settings,
        }
        (scratch / "state.json").write_text(json.dumps(state, indent=2), encoding="utf-8")
        save_files(scratch)
        for path in [*scratch.iterdir(), scratch]:
            _flush(path)
        scratch.rename(folder)
        _flush(root)
        for old in _complete(root)[:-keep]:
            shutil.rmtree(old.rename(scratch))
    dist.barrier()
    return folder


def _write_tensors(
    folder: Path, tensors: Iterable[tuple[str, str, torch.Tensor]], rank: int, writers: int
) -> list[str]:
    names: list[str] = []
    held: dict[str, torch.Tensor] = {}
    dealt = [0] * writers

    def write() -> None:
        names.append(f"rank-{rank:05d}-{len(names):03d}.safetensors")
        safetensors.torch.save_file(held, folder / names[-1])
        _flush(folder / names[-1])
        held.clear()

    for kind, name, tensor in tensors:
        writer = dealt.index(min(dealt))
        dealt[writer] += tensor.nbytes
        if writer != rank % writers:
            continue
        if not tensor.isfinite().all():
            raise UserError(
                f"{kind}/{name} is not finite, so nothing was saved: resume with a lower learning rate"
            )
        held[f"{kind}/{name}"] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if sum(value.nbytes for value in held.values()) >= _FILE_BYTES:
            write()
    if held:
        write()
    return names


def _complete(root: Path) -> list[Path]:
    return sorted(root.glob("step-" + "[0-9]" * 8))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
