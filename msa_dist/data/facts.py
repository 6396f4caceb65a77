"""Writes invented facts into a document, and asks for each of them further on.

Few tokens of ordinary text depend on one distant passage, so text alone hardly teaches an indexer to find it.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, islice
from random import Random
from statistics import fmean
from typing import Any

import numpy as np

from msa_dist.data.tokenizer import exportable
from msa_dist.data.tokens import check_vocabulary
from msa_dist.parallel.layout import IGNORED_LABEL

_THINGS = (
    *("code", "label", "serial", "ticket", "account", "address", "password", "signal", "title", "owner"),
    *("route", "batch", "permit", "channel", "symbol", "record", "partner", "station", "mark", "entry"),
)
# A statement, and a question that the statement's value continues. None is worded as `evaluate.tasks` are.
_WORDINGS = (
    ("The {thing} of {name} is", "Recall the {thing} of {name}. It is"),
    ("{name} has the {thing}", "As noted above, {name} has the {thing}"),
    ("Note that {name} was given {thing}", "Which {thing} was {name} given? {name} was given {thing}"),
    ("# {thing}[{name}] =", "# again, {thing}[{name}] ="),
    ("A {thing} belonging to {name}:", "Question: name each {thing} belonging to {name}. Answer:"),
    ("{name} leads to", "We saw that {name} leads to"),
    ("Write down this {thing} under {name}:", "The {thing} written under {name} was"),
    ("After {name} comes", "Once more: after {name} comes"),
)
_FILLERS = (
    *("the", "a", "of", "to", "in", "on", "at", "by", "for", "from", "with", "and", "is", "was", "has"),
    *("got", "old", "new", "first", "last", "our", "their", "keeps", "uses", "sent", "needs", "made"),
    *("holds", "near", *_THINGS),
)
_MOST_FILLERS = 6  # between a name and its value
_MOST_ALIKE = 12  # facts that only their names tell apart
_VALUES_OF_A_NAME = (1, 1, 1, 2, 3)
_MOST_AT_ONCE, _USUAL_TOKENS = 32, 40  # problems that are tokenized together, and the size of one
_MOST_STEPS = 16  # to a character's start

_Line = tuple[float, list[int], list[int]]  # its depth in the document from 0 to 1, its tokens, their labels
_Text = tuple[np.ndarray, np.ndarray]  # its tokens and their labels


def _word(random: Random) -> str:
    syllables = random.randint(2, 3)
    return "".join(random.choice("bdfgklmnprstvz") + random.choice("aeiou") for _ in range(syllables))


def _value(random: Random) -> str:
    return _word(random) if random.random() < 0.5 else str(random.randrange(100, 10 ** random.randint(4, 7)))


def _wording(random: Random) -> tuple[str, str]:
    """Half are words at random, so that a model cannot get by with knowing the others."""
    if random.random() < 0.5:
        return random.choice(_WORDINGS)
    lead, before, after = (
        " ".join(random.choices(_FILLERS, k=random.randint(1, most))) for most in (3, 3, _MOST_FILLERS)
    )
    statement = f"{before.capitalize()} {{name}} {after}"
    return statement, f"{lead.capitalize()}? {statement}"


def _texts(random: Random) -> Iterator[list[str]]:
    """Without end: a question, the same with its answer, and the statements."""
    while True:
        wording, thing, spell = _wording(random), random.choice(_THINGS), random.choice((str, str.capitalize))
        for _ in range(random.randint(1, _MOST_ALIKE)):
            name = spell(_word(random))
            statement, question = ("\n" + text.format(thing=thing, name=name) for text in wording)
            values = [_value(random) for _ in range(random.choice(_VALUES_OF_A_NAME))]
            yield [question, f"{question} {', '.join(values)}.\n", *(f"{statement} {x}.\n" for x in values)]


def _placed(random: Random, asked: list[int], answered: list[int], *statements: list[int]) -> list[_Line]:
    # Every distance is as likely as any other. Two random places would seldom be far apart.
    distance = random.random()
    first = random.uniform(0, 1 - distance)
    depths = [first, *sorted(random.uniform(first, first + distance) for _ in statements[1:])]
    lines = [(at, ids, [IGNORED_LABEL] * len(ids)) for at, ids in zip(depths, statements, strict=True)]
    return [*lines, (first + distance, answered, [IGNORED_LABEL] * len(asked) + answered[len(asked) :])]


def _size(lines: list[_Line]) -> int:
    return sum(len(tokens) for _, tokens, _ in lines)


def can_write_facts(tokenizer: Any) -> bool:
    """One for DNA or for another script has no tokens for them."""
    sample = "".join(chain(*(next(_texts(Random(seed))) for seed in range(_MOST_AT_ONCE))))
    return tokenizer.unk_token_id not in tokenizer(sample, add_special_tokens=False, verbose=False).input_ids


class FactWriter:
    """Turns a `share` of a document's tokens into facts and questions. Only the answers have labels."""

    def __init__(self, tokenizer: Any, share: float, vocab_size: int) -> None:
        self._tokenizer, self._share, self._vocab_size = tokenizer, share, vocab_size
        self._decoder = exportable(tokenizer)  # which shows a broken character

    @cached_property
    def least_length(self) -> int:
        """The length of a document with room for two usual facts. Shorter ones fall far below the share."""
        return math.ceil(2 * fmean(map(_size, islice(self._problems(Random(0)), 64))) / self._share)

    def _problems(self, random: Random, at_once: int = _MOST_AT_ONCE) -> Iterator[list[_Line]]:
        """Without end. They are tokenized many at a time, as each call of the tokenizer is slow."""
        source = _texts(random)
        while True:
            batch = list(islice(source, at_once))
            flat = self._tokenizer(list(chain(*batch)), add_special_tokens=False, return_attention_mask=False)
            check_vocabulary("a line of data.facts", np.concatenate(flat.input_ids), self._vocab_size)
            tokens = iter(flat.input_ids)
            for texts in batch:
                yield _placed(random, *islice(tokens, len(texts)))

    def write(
        self,
        ids: np.ndarray,
        labels: np.ndarray,
        seed: str,
        change: Callable[..., _Text] = lambda *text: text,
    ) -> _Text:
        """The document with facts in place of one span of its text. Its length and both ends stay.

        `change` rewrites the rest of the text, before the facts go between its tokens.
        """
        random, lines, taken, room = Random(seed), list[_Line](), 0, self._share * len(ids)
        for problem in self._problems(random, min(1 + int(room / _USUAL_TOKENS), _MOST_AT_ONCE)):
            size = _size(problem)
            if taken + size > room:
                break
            lines += problem
            taken += size
        if not lines:
            return change(ids, labels)
        gap = random.randrange(1, len(ids) - taken)
        start, stop = self._character_edge(ids, gap, -1), self._character_edge(ids, gap + taken, 1)
        if spare := stop - start - taken:  # filled with the line break that ends a fact
            lines.append((0.0, lines[0][1][-1:] * spare, [IGNORED_LABEL] * spare))
        text = np.delete(np.stack([ids, labels]), slice(start, stop), axis=1)
        text[1, start] = IGNORED_LABEL
        text = np.stack(change(*text))
        depths, *rows = zip(*sorted(lines, key=lambda line: line[0]), strict=True)
        places = 1 + (np.array(depths) * (text.shape[1] - 2)).astype(np.int64)
        places = np.array([self._character_edge(text[0], place, 1) for place in places])
        added = np.stack([np.concatenate(row) for row in rows])
        ids, labels = np.insert(text, places.repeat(list(map(len, rows[0]))), added, axis=1)
        return ids, labels

    def _character_edge(self, ids: np.ndarray, place: int, step: int) -> int:
        """The nearest place in that direction at which a character starts, as tokens may be parts of one."""
        for near in range(place, place + step * _MOST_STEPS, step):
            if not 0 < near < len(ids):
                break
            # Some decoders spoil a whole run of bytes that ends inside a character.
            runs = (self._decoder.decode(ids[near : near + size].tolist()) for size in (4, 3, 2, 1))
            if not all(run.startswith("\ufffd") for run in runs):
                return near
        return place
