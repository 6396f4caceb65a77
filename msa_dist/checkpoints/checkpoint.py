"""Reads checkpoints. They hold tensors by name and no pickle, so any ranks can resume from them.

checkpoints/step-00000020/
    state.json                  the format's version, `Progress`, the recipe, the run's identity and sources,
                                every other file's `Seal`, where each tensor's parts lie, and its own checksum
    rank-00003.safetensors      that rank's parts of "weights/NAME", "exp_avg/NAME" and "exp_avg_sq/NAME"
    frozen-00003.safetensors    its parts of the weights that do not train: a hard link to the last save's
    config.json, generation_config.json and the tokenizer's files

A part is a range of a flattened tensor, stored as "KEY@START". A folder gets its name only when it is
complete and verified, and loses it before it is deleted.

Format 1 has whole tensors in `rank-*` files, and no checksums. `migrate` has the formats' other differences.
"""

import contextlib
import errno
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from msa_dist.checkpoints.tensor_file import Damaged, Seal, TensorFile, checksum
from msa_dist.errors import UserError, explained

FORMAT_VERSION = 4
STATE = "state.json"
WEIGHTS = "weights"
_REMAKE_FROZEN = (
    "the run's other checkpoints may share that file, so keep them all. Train up to the first save of the "
    "same phase in a new output_dir, with the same recipe and ranks, and copy the file from there"
)
_OWN_CHECKSUM = re.compile(rb'\A\{\n"checksum": "(\w*)",\n')


@dataclass(frozen=True)
class Progress:
    """Where a run stands. The learning rates and the random state follow from the step and the recipe."""

    step: int = 0
    position: int = 0  # tokens taken from the data
    frozen: bool = False  # whether the optimizer state is that of the indexers alone
    optimizer_steps: int = 0
    data: dict[str, Any] | None = None  # `Mixture.state`


def sealed_state(state: dict[str, Any]) -> bytes:
    """JSON with a line for each entry, after one that has the checksum of all the others."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in state.items())
    rest = (",\n".join(lines) + "\n}\n").encode()
    return f'{{\n"checksum": "{checksum(rest)}",\n'.encode() + rest


def tensor_file_name(group: str, rank: int) -> str:
    return f"{group}-{rank:05d}.safetensors"


class Checkpoint:
    """One saved step. All that it returns is verified, and a file of tensors is opened when first needed.

    Args:
        open_all_files: Open them at once, so that the checkpoint stays readable after its run has pruned it.

    Attributes:
        description: The contents of the config's and the tokenizer's files, by name.
        shapes: The stored tensors' shapes, by "KIND/NAME".
    """

    def __init__(self, folder: Path, *, open_all_files: bool = False) -> None:
        self.folder = folder
        self._opened: dict[str, TensorFile] = {}
        with self._blamed():
            self.state = self._read_state()
            self.progress = Progress(**self.state["progress"])
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in self.state["files"]):
                raise Damaged(f"{STATE} names a file outside the folder")
            if self.state["format_version"] == 1:
                self._open_format_1()
            else:
                self._open()
            for name in self.state["files"]:
                if open_all_files and name.endswith(".safetensors"):
                    self._file(name)

    def _read_state(self) -> dict[str, Any]:
        content = (self.folder / STATE).read_bytes()
        state = json.loads(content)
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self.folder} has format {state['format_version']}: upgrade msa-dist to read it"
            )
        if state["format_version"] != 1 or "checksum" in state:
            own = _OWN_CHECKSUM.match(content)
            if own is None or own[1].decode() != checksum(content[own.end() :]):
                raise Damaged(f"{STATE} does not match its checksum")
        return state

    def _open(self) -> None:
        self.seals = {name: Seal(*seal) for name, seal in self.state["files"].items()}
        self.shapes = {key: tuple(tensor["shape"]) for key, tensor in self.state["tensors"].items()}
        self.description = {}
        for name, seal in self.seals.items():
            if not name.endswith(".safetensors"):
                self.description[name] = content = (self.folder / name).read_bytes()
                if checksum(content) != seal.checksum:
                    raise Damaged(f"{name} does not match its checksum")

    def _open_format_1(self) -> None:
        _refuse_round_robin(self.folder, self.state["recipe"]["parallel"])
        self.seals = {}
        self._whole = {key: name for name in self.state["files"] for key in self._file(name).tensors}
        self.shapes = {key: self._file(name).tensors[key].shape for key, name in self._whole.items()}
        others = (path for path in self.folder.rglob("*") if path.is_file() and path.suffix != ".safetensors")
        self.description = {str(path.relative_to(self.folder)): path.read_bytes() for path in others}
        del self.description[STATE]

    def read(self, kind: str, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        shape = self.shape(kind, name)
        return self.read_range(kind, name, 0, math.prod(shape), dtype).view(shape)

    def shape(self, kind: str, name: str) -> tuple[int, ...]:
        if f"{kind}/{name}" not in self.shapes:
            raise UserError(f"{self.folder} has no {kind}/{name}: it is the checkpoint of another model")
        return self.shapes[f"{kind}/{name}"]

    def read_range(self, kind: str, name: str, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Reads a range of the flattened tensor."""
        values = torch.empty(stop - start, dtype=dtype, device="cpu")
        with self._blamed():
            for file, key, begin, end in self._parts(f"{kind}/{name}"):
                if (first := max(start, begin)) < (last := min(stop, end)):
                    self._file(file).read_into(values[first - start : last - start], key, first - begin)
        return values

    def _parts(self, key: str) -> Iterator[tuple[str, str, int, int]]:
        """Each part's file, its key there, and its range."""
        if self.state["format_version"] == 1:
            yield self._whole[key], key, 0, math.prod(self.shapes[key])
            return
        tensor, start = self.state["tensors"][key], 0
        for first_rank, ranks, size in tensor["parts"]:
            for rank in range(first_rank, first_rank + ranks):
                yield tensor_file_name(tensor["files"], rank), f"{key}@{start}", start, start + size
                start += size

    def _file(self, name: str) -> TensorFile:
        if name not in self._opened:
            self._opened[name] = TensorFile(self.folder / name, self.seals.get(name))
        return self._opened[name]

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (Damaged, OSError, ValueError, KeyError, TypeError) as error:
            if not self.folder.exists():
                raise Pruned(f"{self.folder} was pruned while it was read: raise checkpoint.keep") from None
            if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.EIO):
                raise UserError(f"{self.folder} cannot be read. {explained(error)}") from None
            cause = str(error) if isinstance(error, Damaged | OSError) else f"{STATE}: {error!r}"
            is_shared = isinstance(error, Damaged) and "frozen-" in cause
            cure = _REMAKE_FROZEN if is_shared else "move it away to use the one before it"
            raise UserError(f"{self.folder} is damaged ({cause}): {cure}") from None


def _refuse_round_robin(folder: Path, parallel: dict[str, Any]) -> None:
    """Only format 1 was saved with that option."""
    config = parallel["deepspeed"] or {}
    if parallel["zero_stage"] not in (1, 2):
        return
    if isinstance(config, str) and not Path(config).is_file():
        raise UserError(
            f"{folder} was saved with the DeepSpeed config {config}, which is needed to tell whether its "
            "weights are whole: put that file back, or work from the folder in which the run was launched"
        )
    config = json.loads(Path(config).read_bytes()) if isinstance(config, str) else config
    zero = config.get("zero_optimization", {})
    if zero.get("round_robin_gradients") or config.get("zero_optimization.round_robin_gradients"):
        raise UserError(
            f"{folder} was saved with DeepSpeed's round_robin_gradients, which scrambled its weights: "
            "train it again without that option"
        )


class Pruned(UserError):
    """A running job deleted the checkpoint while it was read."""


def complete_checkpoints(output_dir: Path) -> list[Path]:
    """The folders of a run's checkpoints, oldest first."""
    return sorted((output_dir / "checkpoints").glob("step-" + "[0-9]" * 8))


def newest_checkpoint(output_dir: Path, *, open_all_files: bool = False) -> Checkpoint | None:
    """The newest checkpoint, even of a run that is under way."""
    while folders := complete_checkpoints(output_dir):
        try:
            return Checkpoint(folders[-1], open_all_files=open_all_files)
        except Pruned:
            if complete_checkpoints(output_dir) == folders:
                raise
    return None
