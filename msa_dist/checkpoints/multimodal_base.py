"""The multimodal model from which an export takes what a run of its text model does not keep."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from msa_dist.checkpoints.checkpoint import Checkpoint
from msa_dist.checkpoints.description import CONFIG
from msa_dist.checkpoints.identity import are_base_weights
from msa_dist.checkpoints.tensor_file import DTYPES, Entry
from msa_dist.errors import UserError
from msa_dist.models import transformers_internals as internals
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.models.load.stored_weights import Dequantized, drop_quantization, stored_weights
from msa_dist.models.load.text_model import is_multimodal, text_model, whole_names
from msa_dist.models.load.weight_files import find_file, weight_files
from msa_dist.nn import is_indexer_parameter
from msa_dist.recipe.model_config import blamed_on, read_config
from msa_dist.recipe.paths import could_be_on_the_hub

log = logging.getLogger(__name__)

_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "chat_template.jinja", "audio_tokenizer_config.json"),
)
_CURE = "name the multimodal model in --base, or export the text model alone with --text-only"


class MultimodalBase:
    """The run's own base, which must be unchanged, or any that is `named` and fits the run's `config`.

    Attributes:
        config: As transformers reads it.
        written_config: As its file spells it, which is what servers read.
        processor_files: Their contents by name.
        has_other_tokenizer: Whether the run named another than its base's.
        model: Without weights. It saves them under keys like those of the base's files.
        dtype: The export's.
        tensors: The `stored_weights`.
    """

    def __init__(self, checkpoint: Checkpoint, config: Any, named: str | None, dtype: str | None) -> None:
        own = checkpoint.state["recipe"]["model"]
        self._path: str = named or own["path"]
        self._revision: str | None = None if named else own.get("revision")
        self.has_other_tokenizer = own["tokenizer"] not in (None, own["path"])
        if self._path is None or (not named and Path(self._path).is_file()):
            raise UserError(f"the run began with random weights, so it has no vision tower: {_CURE}")
        try:
            with blamed_on(f"the base {self._path}"):
                files = self._open(config, dtype)
        except UserError as error:
            raise UserError(f"{error}: {_CURE}") from None
        self._check_origin(files, checkpoint.state.get("base"), is_named=bool(named))

    def _open(self, config: Any, dtype: str | None) -> list[Path]:
        if not could_be_on_the_hub(self._path) and not Path(self._path).is_dir():
            raise ValueError("no such folder")
        self.config = read_config(self._path, self._revision)
        if not is_multimodal(self.config):
            raise ValueError(f"it is a {self.config.model_type}, with no vision tower to take")
        drop_quantization(self.config)
        for key in ("model_type", "hidden_size"):
            if (theirs := getattr(self.config.text_config, key)) != (ours := getattr(config, key)):
                raise ValueError(f"its {key} is {theirs}, and the run's is {ours}")
        found = {name: self._content(name) for name in (CONFIG, *_PROCESSOR_FILES)}
        self.processor_files = {name: content for name, content in found.items() if content is not None}
        self.written_config = json.loads(self.processor_files.pop(CONFIG))
        self.dtype = getattr(torch, dtype) if dtype else self.config.dtype or config.dtype
        self.tensors = stored_weights(self._path, self.dtype, revision=self._revision)
        self.model = weightless_model(self.config)
        names = internals.names_of_keys(self.model, self.tensors)
        own = whole_names(self.model, text_model(self.model))
        self._prefixes = {name.split(".")[0]: own[name].removesuffix(name.partition(".")[2]) for name in own}
        text = set(own.values())
        self._others = [
            key for key, name in names.items() if name not in text and not is_indexer_parameter(name)
        ]
        present = {*names.values(), *self.model.all_tied_weights_keys}
        for child, module in self.model.base_model.named_children():
            if module.state_dict() and not any(f"{child}." in name for name in present):
                raise ValueError(f"it has no tensors for its {child}")
        return weight_files(self._path, revision=self._revision)

    def _content(self, name: str) -> bytes | None:
        if (file := find_file(self._path, name, revision=self._revision)) is None:
            return None
        content = file.read_bytes()
        if name.endswith(".json") and b'"auto_map"' in content:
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

    def name_of(self, name: str) -> str:
        """In the whole model, of a tensor of the text model."""
        child, _, rest = name.partition(".")
        return self._prefixes[child] + rest

    def other_entries(self) -> Iterator[Entry]:
        """All that no run holds: towers, projectors, and layers for multi-token prediction."""
        for key in self._others:
            stored = self.tensors[key]
            dtype = self.dtype if isinstance(stored, Dequantized) else DTYPES[stored.get_dtype()]
            yield Entry(key, dtype, tuple(stored.get_shape()), partial(stored.__getitem__, ...))
