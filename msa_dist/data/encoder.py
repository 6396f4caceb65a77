"""Turns text into tokens, in bounded memory.

A tokenizer takes over a hundred bytes for each byte that it is given at once. So a long text is cut at white
space, where that changes no token, and each piece is given a little of the text before it.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from msa_dist.data.tokenizer import takes_bytes

Item = TypeVar("Item")

AT_ONCE = 2**20  # bytes of text in one call of the tokenizer
LONGEST_PIECE = 2**24  # characters that cannot be cut
_PIECE, _CONTEXT = 2**16, 512  # characters
_MOST_ITEMS = 4096
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>")
_PLACES = re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)")


class Uncuttable(ValueError):
    """A text has too long a run without white space."""


def batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Groups items so that their sizes add up to `AT_ONCE` at most. A larger one is a batch of its own."""
    batch: list[Item] = []
    room = AT_ONCE
    for item in items:
        size = size_of(item)
        if batch and (size > room or len(batch) == _MOST_ITEMS):
            yield batch
            batch, room = [], AT_ONCE
        batch.append(item)
        room -= size
    if batch:
        yield batch


class Encoder:
    """Tokenizes texts of any length."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        marked = tokenizer("a", return_special_tokens_mask=True)
        added, ids = marked["special_tokens_mask"], marked["input_ids"]
        own = [place for place, is_added in enumerate(added) if not is_added] or [len(ids)]
        self._opening, self._closing = ids[: own[0]], ids[own[-1] + 1 :]
        known = tokenizer.get_added_vocab() if tokenizer.chat_template else {}
        ends = [known[name] for name in _ENDS_OF_TEXT if name in known]
        self._end_of_text = None if tokenizer.eos_token_id in ends else next(iter(ends), None)

    def as_document(self, ids: np.ndarray) -> np.ndarray:
        """A chat tokenizer's end token closes a turn, and a document ends as it did in pretraining."""
        if self._end_of_text is None or ids[-1] != self._tokenizer.eos_token_id:
            return ids
        text = ids[:-1]
        return text if text[-1:].tolist() == [self._end_of_text] else np.append(text, self._end_of_text)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's tokens as the tokenizer gives them, closed by its end token."""
        if takes_bytes(self._tokenizer):  # its own loop takes a second a megabyte
            offset, end = self._tokenizer.offset, np.int32(self._tokenizer.eos_token_id)
            return [np.append(np.frombuffer(x.encode(), np.uint8) + np.int32(offset), end) for x in texts]
        pieces = ((number, *piece) for number, text in enumerate(texts) for piece in self._pieces(text))
        bodies: list[list[np.ndarray]] = [[] for _ in texts]
        for batch in batches(pieces, lambda piece: len(piece[1].encode())):
            for (number, _, skipped), ids in zip(batch, self._plain([x[1] for x in batch]), strict=True):
                bodies[number].append(np.array(ids[skipped:], np.int32))
        return [self._framed(np.concatenate(body)) for body in bodies]

    def _plain(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, **options)["input_ids"]

    def _pieces(self, text: str) -> Iterator[tuple[str, int]]:
        """Cuts a long text. Yields each piece with its context, and the number of the context's tokens."""
        start, skipped = 0, 0
        while len(text) - start > 2 * _PIECE and (cut := self._find_cut(text, start + _PIECE)):
            yield text[start : cut[0]], skipped
            start, skipped = cut[0] - _CONTEXT, cut[1]
        if len(text) - start > LONGEST_PIECE:
            raise Uncuttable
        yield text[start:], skipped

    def _find_cut(self, text: str, earliest: int) -> tuple[int, int] | None:
        """A place that no token crosses, and the tokens in the context before it."""
        latest = min(earliest + LONGEST_PIECE, len(text) - _CONTEXT)
        for start in range(earliest, latest, _PIECE):
            for match in itertools.islice(_PLACES.finditer(text, start, min(start + _PIECE, latest)), 8):
                place = match.start()
                context = text[place - _CONTEXT : place]
                before, across = self._plain([context, context + text[place : place + _CONTEXT]])
                # Inside one long word, the tokens would depend on where the context begins.
                if len(context.split()) > 2 and across[: len(before)] == before:
                    return place, len(before)
        return None

    def _framed(self, body: np.ndarray) -> np.ndarray:
        """Adds the opening and closing tokens, unless the text has them, as one from a chat template does."""
        opening, closing, end = self._opening, self._closing, self._tokenizer.eos_token_id
        opening = [] if body[: len(opening)].tolist() == opening else opening
        closing = [] if body[len(body) - len(closing) :].tolist() == closing else closing
        if end is not None and [*opening, *body[-1:], *closing][-1:] != [end]:
            closing = [*closing, end]
        return np.concatenate([np.array(opening, np.int32), body, np.array(closing, np.int32)])
