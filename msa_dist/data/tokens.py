"""Checks records, and turns each into tokens and labels."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from msa_dist.data import conversation, encoder, tokenized
from msa_dist.data.chat import ChatEncoder
from msa_dist.data.messages import Fields, filled, is_blank, present
from msa_dist.data.records import CONTENT_FIELDS, FOLDER, Record, Repeated
from msa_dist.data.token_file import BY_FOLDER, Tokens, join_key
from msa_dist.errors import UserError
from msa_dist.parallel.layout import IGNORED_LABEL
from msa_dist.recipe.keys import DataRecipe

_WEIGHTS, _VERDICTS = ("weight", "loss", "train"), ("label", "kto_tag")  # of a whole record, and its answer


class _Content(NamedTuple):
    """Either a text and perhaps the prompt that it starts with, or each document's ids and labels."""

    texts: tuple[str, ...] = ()
    documents: Sequence[tuple[np.ndarray, np.ndarray | None]] = ()
    from_text: bool = True
    key: int = 0  # that joins it to others
    where: str = ""  # its record stands, for messages

    @property
    def size(self) -> int:
        return sum(map(len, self.texts)) + sum(len(ids) for ids, _ in self.documents)


def tokenize_records(
    records: Iterable[Record], data: DataRecipe, texts: encoder.Encoder, chats: ChatEncoder, vocab_size: int
) -> Iterator[Tokens | None]:
    """The tokens and labels of each record's documents, or None for a record that is empty."""
    contents = (_read(record, data, chats) for record in records)
    for batch in encoder.batches(contents, lambda x: x.size):
        try:
            encoded = iter(texts.encode([text for x in batch if x.size for text in x.texts]))
        except encoder.Uncuttable:  # so long a text is a batch of its own
            raise UserError(
                f"{max(batch, key=lambda x: x.size).where} has over {encoder.LONGEST_PIECE:,} characters "
                "with no white space at which to cut them: split it into records, and join those with "
                "data.join_by"
            ) from None
        for content in batch:
            if not content.size:
                yield None
                continue
            documents = content.documents or [_labelled(texts, *islice(encoded, len(content.texts)))]
            for ids, labels in documents:
                check_vocabulary(content.where, ids, vocab_size)
                if labels is not None:
                    check_vocabulary(content.where, labels[labels != IGNORED_LABEL], vocab_size)
                yield Tokens(ids, labels, content.key, content.from_text) if len(ids) else None


def _labelled(
    texts: encoder.Encoder, ids: np.ndarray, prompt: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Masks the prompt's labels. A token that spans its end and the completion's start keeps its label."""
    if prompt is None:
        return texts.as_document(ids), None
    shared = min(len(prompt), len(ids)) - 1  # without the end token
    masked = np.append(ids[:shared] == prompt[:shared], False).argmin()
    return ids, np.where(np.arange(len(ids)) < masked, IGNORED_LABEL, ids)


def _read(record: Record, data: DataRecipe, chats: ChatEncoder) -> _Content:
    where, fields = record
    try:
        for name in (data.text_key, data.join_by, *tokenized.FIELDS, *conversation.FIELDS):
            if name in fields and _has_repeats(fields[name]):
                raise ValueError(f"it has {name!r}, or a field in it, twice: keep one")
        content = _content(fields, data.text_key, chats)
        return content._replace(key=_key(fields, data.join_by), where=where) if content.size else content
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _has_repeats(value: Any) -> bool:
    is_nested = isinstance(value, list) and value and not isinstance(value[0], int)
    inner = value.values() if isinstance(value, dict) else value if is_nested else ()
    return isinstance(value, Repeated) or any(map(_has_repeats, inner))


def _content(fields: Fields, text_key: str, chats: ChatEncoder) -> _Content:
    _refuse_if_off(fields, _WEIGHTS)
    if fields.get("input_ids") is not None:
        if "labels" in fields or fields.keys() & tokenized.MASKS:
            _refuse_if_off(fields, _VERDICTS)
        return _Content(documents=tokenized.documents_of(fields), from_text=False)
    _refuse(fields, tokenized.MASKS, "is for input_ids: give those too, or remove it")
    found = conversation.conversation_of(fields, text_key)
    if not found and not (is_blank(fields.get(text_key)) and fields.get("completion") is not None):
        return _Content((_document(fields, text_key),))
    _refuse_if_off(fields, _VERDICTS)
    if fields.get("weight") not in (None, 1):
        raise ValueError("a record's 'weight' is not read: remove it, or give weights to data.sources")
    if found:
        return _Content(documents=[chats.encode(found)])
    _refuse(
        fields, conversation.CONTEXT_FIELDS, "needs a template: give the prompt and completion as messages"
    )
    prompt = _text(fields, "prompt")
    return _Content((prompt + _text(fields, "completion"), prompt))


def _refuse_if_off(fields: Fields, keys: Sequence[str]) -> None:
    for key in keys:
        if fields.get(key) in (False, "false", "False"):
            raise ValueError(f"its {key!r} is {fields[key]!r}, so it is not to be learned: remove the record")


def _refuse(fields: Fields, keys: Sequence[str], cause: str) -> None:
    if given := filled(fields, keys):
        raise ValueError(f"{given[0]!r} {cause}")


def _document(fields: Fields, text_key: str) -> str:
    """The record's text, or none if it is blank. Prose in other columns of a null row is not passed over."""
    given = present(fields)
    is_null = text_key not in given and not fields.keys().isdisjoint((text_key, *CONTENT_FIELDS))
    if is_null and not any(" " in str(x) or not str(x).isascii() for x in given.values() if not is_blank(x)):
        return ""
    return "" if (text := _text(given, text_key)).isspace() else text


def _text(fields: Fields, key: str) -> str:
    if key not in fields:
        raise ValueError(
            f"it has neither {key!r} nor 'input_ids', only {sorted(fields)}: give it messages, a prompt and "
            "a completion, or an instruction and an output. If one field is plain text, name it in "
            "data.text_key"
        )
    if not isinstance(text := "" if fields[key] is None else fields[key], str):
        raise ValueError(f"{key!r} must be a string, but is of type {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{key!r} has half a surrogate pair at character {error.start}") from None
    return text


def check_vocabulary(where: str, ids: np.ndarray, vocab_size: int) -> None:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise UserError(
            f"{where} has token {outside[0]}, but the model's vocab_size is {vocab_size}: "
            "use the model's own tokenizer"
        )


def _key(fields: Fields, join_by: str | None) -> int:
    if join_by is None:
        return 0
    if fields.get(join_by) is None:
        raise ValueError(f"it has no {join_by!r}, which data.join_by names; its fields are {sorted(fields)}")
    return BY_FOLDER if fields[join_by] is FOLDER else join_key(str(fields[join_by]))
