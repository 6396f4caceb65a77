"""Conversations, and tokenizers for any chat template."""

import itertools
import re
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import transformers

PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
PLAIN = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONTROL = r"<\|\w+\|>|<\|\w+>|<\w+\|>|<\w*turn>|<\uff5c\S+?\uff5c>|<end_of_utterance>|\[/?[A-Z_]{4,}\]"
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"x": 1}}}


def turns(*contents, roles=("user", "assistant")):
    return [{"role": role, "content": x} for role, x in zip(itertools.cycle(roles), contents, strict=False)]


def answered(content, **fields):
    return {"messages": [*turns("a"), {"role": "assistant", "content": content, **fields}]}


def byte_tokenizer(template):
    """A token for each byte, and for each of the template's control words."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(CONTROL, template))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def published(name):
    return byte_tokenizer((PUBLISHED / f"{name}.jinja").read_text())


def labelled_runs(tokenizer, ids, labels):
    runs = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] >= 0)
    return [tokenizer.decode([token for token, _ in run]) for labelled, run in runs if labelled]
