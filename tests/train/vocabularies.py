"""Small tokenizers of the kinds that published models have."""

import argparse
import functools
from pathlib import Path

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

TOKENIZERS = ("byte-level", "sentencepiece", "unigram")
SPECIAL = ["<unk>", "<begin>", "<pad>", "<turn>", "<end>"]
SIZE = 400


@functools.cache
def _trained(kind):
    settings = {"vocab_size": SIZE, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "byte-level":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **settings)
    elif kind == "sentencepiece":  # as Llama 2's: a space before the text, and merges across words
        backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        trainer = trainers.BpeTrainer(**settings)
    else:
        backend = tokenizers.Tokenizer(models.Unigram())
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **settings)
    backend.train_from_iterator(Path(argparse.__file__).read_text().splitlines(keepends=True), trainer)
    if kind != "byte-level":
        backend.post_processor = processors.TemplateProcessing("<begin> $A", special_tokens=[("<begin>", 1)])
    return backend.to_str()


def trained_tokenizer(kind):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained(kind)),
        **{"bos_token": "<begin>", "eos_token": "<end>", "pad_token": "<pad>", "unk_token": "<unk>"},
        chat_template="{% for message in messages %}{{ message.content }}<turn>{% endfor %}",
    )
