"""Loads tokenizers, and tells them apart."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
import xxhash
from transformers.convert_slow_tokenizer import bytes_to_unicode

from msa_dist.errors import UserError
from msa_dist.models.load.weight_files import find_file
from msa_dist.recipe.paths import could_be_on_the_hub

PROCESSOR_TEMPLATE = "chat_template.json"  # of a multimodal model, which a tokenizer does not read
_BYTE_TOKENS = 259


def load_tokenizer(name: str) -> Any:
    """Loads a tokenizer by its hub name or folder, or "bytes": 259 tokens, with nothing to download."""
    if name == "bytes":
        return transformers.ByT5Tokenizer(extra_ids=0)
    try:
        if not could_be_on_the_hub(name) and not Path(name).is_dir():
            raise ValueError("no such folder")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # For a folder that has a model's config alone, some families make a tokenizer with no vocabulary.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
        if not tokenizer.chat_template and (file := find_file(name, PROCESSOR_TEMPLATE)):
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    except Exception as error:  # a damaged file raises whatever its parser does
        raise UserError(
            f'no tokenizer at {name}: set model.tokenizer to one, or to "bytes" ({error})'
        ) from None
    return tokenizer


def takes_bytes(tokenizer: Any) -> bool:
    return isinstance(tokenizer, transformers.ByT5Tokenizer)


def exportable(tokenizer: Any) -> Any:
    """The tokenizer to save. "bytes" becomes a tokenizer.json, which loads beside any config and anywhere."""
    if not takes_bytes(tokenizer) or len(tokenizer) != _BYTE_TOKENS:
        return tokenizer
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    symbols = [*special.values(), *(symbol for _, symbol in sorted(bytes_to_unicode().items()))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: token for token, x in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, split_special_tokens=True, **special
    )


def vocabulary_digest(tokenizer: Any) -> str:
    """A digest of what the token ids mean. How text is cut into them shows in the digest of the data."""
    tokenizer = exportable(tokenizer)
    return xxhash.xxh3_64_hexdigest(
        ascii((sorted(tokenizer.get_vocab().items()), tokenizer.eos_token_id)).encode()
    )


def behaviour_digest(tokenizer: Any) -> str:
    """A digest that is equal only for tokenizers that give the same tokens."""
    rules: Any = sorted(tokenizer.get_vocab().items())
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None}  # which calls change
    settings = type(tokenizer).__name__, tokenizer.eos_token_id, tokenizer.split_special_tokens
    chat = tokenizer.chat_template, sorted(tokenizer.special_tokens_map.items())
    return xxhash.xxh3_128_hexdigest(ascii((rules, settings, chat, tokenizer("A b")["input_ids"])).encode())
