"""Checks records, and turns each into tokens and labels."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from msa_dist.data import dialogue, encoder
from msa_dist.data.chat import ChatEncoder
from msa_dist.data.records import CONTENT_FIELDS, FOLDER, Record, Repeated
from msa_dist.data.token_file import BY_FOLDER, Tokens, join_key
from msa_dist.errors import UserError
from msa_dist.parallel.layout import IGNORED_LABEL
from msa_dist.recipe.keys import DataRecipe

_TOKEN_FIELDS = ("input_ids", "labels", "attention_mask")


class _Content(NamedTuple):
    """Either a text and perhaps the prompt that it starts with, or ids and their labels."""

    texts: tuple[str, ...] = ()
    tokens: tuple[np.ndarray, np.ndarray | None] | None = None
    from_text: bool = True

    @property
    def size(self) -> int:
        return sum(map(len, self.texts)) if self.tokens is None else len(self.tokens[0])


def tokenize_records(
    records: Iterable[Record], data: DataRecipe, texts: encoder.Encoder, chats: ChatEncoder, vocab_size: int
) -> Iterator[Tokens]:
    """The tokens and labels of each record that is not empty."""
    contents = ((record[0], *_content(record, data, chats)) for record in records)
    for batch in encoder.batches((x[1].size, x) for x in contents if x[1].size):
        try:
            encoded = iter(texts.encode([text for _, content, _ in batch for text in content.texts]))
        except encoder.Uncuttable:  # so long a text is a batch of its own
            raise UserError(
                f"{batch[0][0]} has over {encoder.LONGEST_PIECE:,} characters with no white space at which "
                "to cut them: split it into records, and join those with data.join_by"
            ) from None
        for where, content, key in batch:
            ids, labels = content.tokens or _from_texts(*(next(encoded) for _ in content.texts))
            check_vocabulary(where, ids, vocab_size)
            if labels is not None:
                check_vocabulary(where, labels[labels != IGNORED_LABEL], vocab_size)
            if len(ids):
                yield Tokens(ids, labels, key, content.from_text)


def _from_texts(ids: np.ndarray, prompt: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    """Masks the prompt's labels. A token that spans its end and the completion's start keeps its label."""
    if prompt is None:
        return ids, None
    shared = min(len(prompt), len(ids)) - 1  # without the end-of-text token
    masked = np.append(ids[:shared] == prompt[:shared], False).argmin()
    return ids, np.where(np.arange(len(ids)) < masked, IGNORED_LABEL, ids)


def _content(record: Record, data: DataRecipe, chats: ChatEncoder) -> tuple[_Content, int]:
    """What a record has to train on, and the key that joins it to others."""
    where, fields = record
    for name in (data.text_key, data.join_by, *_TOKEN_FIELDS, *dialogue.FIELDS):
        if name is not None and isinstance(fields.get(name), Repeated):
            raise UserError(f"{where} has {name!r} twice: keep one")
    if fields.get("input_ids") is not None:
        content = _Content(tokens=_given_tokens(record), from_text=False)
    elif (conversation := dialogue.conversation_of(record, data.text_key)) is not None:
        try:
            content = _Content(tokens=chats.encode(conversation))
        except ValueError as error:
            raise UserError(f"{where}: {error}") from None
    elif dialogue.is_blank(fields.get(data.text_key)) and fields.get("completion") is not None:
        prompt = _text(record, "prompt", keep_blank=True)
        content = _Content((prompt + _text(record, "completion", keep_blank=True), prompt))
    else:
        content = _Content((_text(record, data.text_key),))
    return content, _key(record, data.join_by) if content.size else 0


def _text(record: Record, text_key: str, keep_blank: bool = False) -> str:
    """The text to tokenize: none if it is blank."""
    where, fields = record
    if text_key not in fields and (keep_blank or fields.keys().isdisjoint(CONTENT_FIELDS)):
        raise UserError(
            f"{where} has neither {text_key!r} nor 'input_ids', only {sorted(fields)}: "
            "give it messages, or a prompt and a completion, or name its text's field in data.text_key"
        )
    text = fields.get(text_key)
    if text is None:
        return ""
    if not isinstance(text, str):
        raise UserError(f"{where}: {text_key!r} must be a string, but is of type {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: {text_key!r} has half a surrogate pair at character {error.start}"
        ) from None
    return "" if text.isspace() and not keep_blank else text


def _given_tokens(record: Record) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids and labels of a record that came tokenized, without its padding."""
    where, fields = record
    columns = {}
    for name in _TOKEN_FIELDS:
        if (values := fields.get(name)) is None:
            continue
        allowed = {int, bool, float} if name == "attention_mask" else {int}
        if not isinstance(values, list) or not set(map(type, values)) <= allowed:
            raise UserError(f"{where}: {name!r} must be a flat list of integers")
        if len(values) != len(fields["input_ids"]):
            raise UserError(f"{where} has {len(fields['input_ids'])} input_ids but {len(values)} {name}")
        if name == "attention_mask" and not all(value >= 0 and value % 1 == 0 for value in set(values)):
            raise UserError(f"{where}: 'attention_mask' must be 1 for a token and 0 for padding")
        try:
            columns[name] = np.array(values, dtype=np.int64)
        except OverflowError:
            raise UserError(f"{where}: {name!r} has a number that is far too large") from None
    real = columns["attention_mask"] != 0 if "attention_mask" in columns else slice(None)
    return columns["input_ids"][real], columns["labels"][real] if "labels" in columns else None


def check_vocabulary(where: str, ids: np.ndarray, vocab_size: int) -> None:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise UserError(
            f"{where} has token {outside[0]}, but the model's vocab_size is {vocab_size}: "
            "use the model's own tokenizer"
        )


def _key(record: Record, join_by: str | None) -> int:
    where, fields = record
    if join_by is None:
        return 0
    if fields.get(join_by) is None:
        raise UserError(
            f"{where} has no {join_by!r}, which data.join_by names; its fields are {sorted(fields)}"
        )
    return BY_FOLDER if fields[join_by] is FOLDER else join_key(str(fields[join_by]))
