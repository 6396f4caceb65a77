"""The multimodal MiniMax-M3 from which an export takes what a run of its text model does not keep."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from msa_dist.checkpoints.checkpoint import Checkpoint
from msa_dist.checkpoints.description import CONFIG
from msa_dist.checkpoints.identity import are_base_weights
from msa_dist.checkpoints.tensor_file import TensorFile
from msa_dist.errors import UserError
from msa_dist.models.load.weight_files import find_file, weight_files
from msa_dist.models.m3 import M3, M3_WITH_VISION
from msa_dist.recipe.model_config import blamed_on
from msa_dist.recipe.paths import could_be_on_the_hub

log = logging.getLogger(__name__)

TEXT_MODEL = "language_model."
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "chat_template.jinja"),
)
_CURE = "name the multimodal MiniMax-M3 in --base, or drop --published to export the text model alone"


class MultimodalBase:
    """The run's own base, which must be unchanged, or any that is `named` and fits the run's `config`.

    Attributes:
        config: As transformers reads it.
        written_config: As its file spells it, which is what servers read.
        processor_files: Their contents by name.
    """

    def __init__(self, checkpoint: Checkpoint, config: Any, named: str | None) -> None:
        if config.model_type != M3:
            raise UserError(f"--published and --base are for MiniMax-M3, not {config.model_type}: drop them")
        own = checkpoint.state["recipe"]["model"]
        self._path: str = named or own["path"]
        self._revision: str | None = None if named else own.get("revision")
        if self._path is None or (not named and Path(self._path).is_file()):
            raise UserError(f"the run began with random weights, so it has no vision tower: {_CURE}")
        try:
            with blamed_on(f"the base {self._path}"):
                files = self._open(config)
        except UserError as error:
            raise UserError(f"{error}: {_CURE}") from None
        self._check_origin(files, checkpoint.state.get("base"), is_named=bool(named))

    def _open(self, config: Any) -> list[Path]:
        if not could_be_on_the_hub(self._path) and not Path(self._path).is_dir():
            raise ValueError("no such folder")
        self.config = transformers.AutoConfig.from_pretrained(
            self._path, revision=self._revision, trust_remote_code=False
        )
        if self.config.model_type != M3_WITH_VISION:
            raise ValueError(f"it is a {self.config.model_type}, with no vision tower to take")
        if getattr(self.config, "quantization_config", None):
            raise ValueError("it is quantized")
        if (width := self.config.text_config.hidden_size) != config.hidden_size:
            raise ValueError(f"its hidden_size is {width}, and the run's is {config.hidden_size}")
        found = {name: self._content(name) for name in (CONFIG, *_PROCESSOR_FILES)}
        self.processor_files = {name: content for name, content in found.items() if content is not None}
        self.written_config = json.loads(self.processor_files.pop(CONFIG))
        files = weight_files(self._path, revision=self._revision)
        self._files = {key: file for file in map(TensorFile, files) for key in file.tensors}
        self.tensors = {key: file.tensors[key] for key, file in self._files.items()}
        for prefix in (TEXT_MODEL, "vision_tower.", "multi_modal_projector."):
            if not any(key.startswith(prefix) for key in self.tensors):
                raise ValueError(f"it has no tensors named {prefix}*, as the published model has")
        return files

    def _content(self, name: str) -> bytes | None:
        if (file := find_file(self._path, name, revision=self._revision)) is None:
            return None
        content = file.read_bytes()
        if name.endswith(".json") and b'"auto_map"' in content:  # the code that it names is not exported
            without = json.loads(content, object_hook=lambda x: {k: x[k] for k in x if k != "auto_map"})
            return json.dumps(without, indent=2).encode()
        return content

    def _check_origin(self, files: list[Path], known: dict[str, Any] | None, *, is_named: bool) -> None:
        if known is None:
            log.warning("Format 1 does not record its base's content, so %s is taken unchecked", self._path)
        elif known["digest"] is None or not are_base_weights(files, known):
            if not is_named:
                raise UserError(
                    f"the weights in {self._path} have changed since the run began: name a copy of the "
                    "original in --base, or this one to take its vision tower as it is now"
                )
            log.warning("The vision tower is that of %s, from which the run did not begin", self._path)

    def read(self, key: str) -> Tensor:
        stored = self.tensors[key]
        values = torch.empty(math.prod(stored.shape), dtype=stored.dtype)
        self._files[key].read_into(values, key, 0)
        return values.view(stored.shape)
