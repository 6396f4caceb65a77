"""Conversations as tokens, with labels on the answers and their end tokens."""

import functools
from typing import Any

import numpy as np

from msa_dist.data.conversation import Conversation
from msa_dist.data.encoder import LONGEST_PIECE
from msa_dist.data.rendering import render
from msa_dist.data.template import Template
from msa_dist.parallel.layout import IGNORED_LABEL


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._template = tokenizer, functools.cache(functools.partial(Template, tokenizer))
        self._is_special = {token: added.special for token, added in tokenizer.added_tokens_decoder.items()}

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the labels. Raises a ValueError that says what is wrong with the record."""
        tokenizer = self._tokenizer
        if not tokenizer.chat_template or not tokenizer.is_fast:
            raise ValueError(
                "it is a conversation, and the tokenizer has no chat template or no tokenizer.json: "
                "set model.tokenizer to that of the model's instruction-tuned sibling"
            )
        template = self._template(tokenizer.get_chat_template(tools=conversation.variables.get("tools")))
        text, answers, sequel = render(template, conversation)
        if len(text) > LONGEST_PIECE:
            raise ValueError(f"a conversation may have {LONGEST_PIECE:,} characters: shorten it")
        text.encode()  # for its error, which unlike the tokenizer's names half a surrogate pair
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = encoded["input_ids"]
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T.copy()
        trained = np.zeros(len(ids) + 1, bool)

        def is_blank(place: int) -> bool:
            return ids[place] not in self._is_special and not text[starts[place] : ends[place]].strip()

        for span in answers:
            first, stop = ends.searchsorted(span, "right").tolist()
            last = next((n for n in range(stop - 1, first - 1, -1) if not is_blank(n)), None)
            following = next((n for n in range(stop, len(ids)) if not is_blank(n)), len(ids))
            if last is not None and self._is_special.get(ids[last]):
                stop = last + 1
            elif following == len(ids) or ids[following] in self._is_special:
                stop = following + 1
            elif starts[stop] < span[1]:  # a token that the answer shares with what follows
                stop += 1
            trained[first:stop] = True
        if trained[-1]:  # the template leaves it to the next message to end an answer
            opener = tokenizer.encode(sequel.lstrip(), add_special_tokens=False)[:1]
            end = opener[0] if opener and opener[0] in self._is_special else tokenizer.eos_token_id
            ids += [end] * (end is not None)
        return np.array(ids), np.where(trained[: len(ids)], ids, IGNORED_LABEL)
