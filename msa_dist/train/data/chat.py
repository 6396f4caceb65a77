"""Conversations as tokens, with labels on the assistant's turns and their end tokens.

Few templates mark those turns, so they are found by rendering other forms of the conversation, and seeing
which part of the text changes.
"""

import inspect
import os
from typing import Any, NamedTuple

import numpy as np

from msa_dist.parallel.layout import IGNORED_LABEL
from msa_dist.train.data.encoder import LONGEST_PIECE

_MARKER = "\ue000turn\ue000"
# For templates that write today's date, which would give other tokens when a run resumes.
_FIXED_DATE = (
    "{% macro strftime_now(f) %}{{ f | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01') "
    "| replace('%b', 'Jan') | replace('%B', 'January') }}{% endmacro %}"
)


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    first_trained: int  # the assistant's turns before this message belong to the prompt
    variables: dict[str, Any]  # of the template, such as tools


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


class _Rendering:
    def __init__(self, tokenizer: Any, conversation: Conversation) -> None:
        self._tokenizer, self._messages = tokenizer, conversation.messages
        template = tokenizer.get_chat_template(tools=conversation.variables.get("tools"))
        template = _FIXED_DATE + template if "strftime_now" in template else template
        self._variables = {**conversation.variables, "chat_template": template}
        self.text = self._render(self._messages)

    def _render(self, messages: list[dict[str, Any]], prompting: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompting, **self._variables
            )
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"the tokenizer's chat template fails on it: {error}") from None

    def _length_if_prefix(self, messages: list[dict[str, Any]], prompting: bool = False) -> int | None:
        """None where the template writes a turn otherwise once others follow it."""
        if messages and self.text.startswith(text := self._render(messages, prompting)):
            return len(text)
        return None

    def span(self, turn: int) -> tuple[int, int]:
        """The characters that the model writes in this turn, perhaps without its end token."""
        before, own, after = self._messages[:turn], self._messages[turn], self._messages[turn + 1 :]
        start, end = self._length_if_prefix(before, True), self._length_if_prefix([*before, own])
        if not after and self._render(self._messages, prompting=True) == self.text:
            end = None  # some templates open a further turn unasked
        if start is not None and end is not None:
            return start, end
        content = [{"type": "text", "text": _MARKER}] if isinstance(own["content"], list) else _MARKER
        if end is not None:  # a template may refuse a tool's answer without its call
            after = []
        marked = self._render([*before, {"role": "assistant", "content": content}, *after])
        head, found, tail = marked.partition(_MARKER)
        if not found or _MARKER in tail:
            raise ValueError(f"the tokenizer's chat template does not write its message {turn + 1} once")
        start = _shared_start(head, self.text) if start is None else start
        return start, end or len(self.text) - _shared_start(tail[::-1], self.text[start:][::-1])


def _check_written(message: dict[str, Any], turn: int, written: str) -> None:
    """Templates pass over what they do not know."""
    calls = message.get("tool_calls") or ()
    names = [call.get("function", call).get("name", "") for call in calls if isinstance(call, dict)]
    if not all(name in written for name in names):
        raise ValueError(
            f"the tokenizer's chat template leaves out the tool_calls of message {turn + 1}: "
            "write them into its content, or use a template that has tools"
        )
    content = message["content"]
    words = (content if isinstance(content, str) else " ".join(x.get("text", "") for x in content)).split()
    if not calls and words and not any(word.rpartition(">")[2] in written for word in words):
        raise ValueError(
            f"the tokenizer's chat template writes nothing of message {turn + 1}: "
            "give its content in the form that the template takes, a string or a list of parts"
        )


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._is_special = {token: added.special for token, added in tokenizer.added_tokens_decoder.items()}
        self._options = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {
            "tools",
            "documents",
        }

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the labels. Raises a ValueError that says what is wrong with the record."""
        tokenizer, messages = self._tokenizer, conversation.messages
        if not tokenizer.chat_template or not tokenizer.is_fast:
            raise ValueError(
                "it is a conversation, and the tokenizer has no chat template or no tokenizer.json: "
                "set model.tokenizer to that of the model's instruction-tuned sibling"
            )
        if options := self._options & conversation.variables.keys():
            raise ValueError(
                f"its chat_template_kwargs has {min(options)!r}, which is no variable: remove it"
            )
        rendering = _Rendering(tokenizer, conversation)
        if len(text := rendering.text) > LONGEST_PIECE:
            raise ValueError(f"a conversation may have {LONGEST_PIECE:,} characters: shorten it")
        text.encode()  # for its error, which unlike the tokenizer's names half a surrogate pair
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = encoded["input_ids"], np.array(encoded["offset_mapping"]).reshape(-1, 2)
        trained = np.zeros(len(ids) + 1, bool)

        def is_blank(place: int) -> bool:
            return ids[place] not in self._is_special and not text[slice(*offsets[place])].strip()

        for turn in range(conversation.first_trained, len(messages)):
            if messages[turn]["role"] != "assistant":
                continue
            start, end = rendering.span(turn)
            first, stop = offsets[:, 1].searchsorted(start, "right"), int(offsets[:, 0].searchsorted(end))
            last = next((n for n in range(stop - 1, first - 1, -1) if not is_blank(n)), None)
            following = next((n for n in range(stop, len(ids)) if not is_blank(n)), len(ids))
            if last is not None and self._is_special.get(ids[last]):
                stop = last + 1
            elif following == len(ids) or ids[following] in self._is_special:
                stop = following + 1
            trained[first:stop] = True
            _check_written(messages[turn], turn, text[start:end])
        if trained[-1] and tokenizer.eos_token_id is not None:  # the template leaves its last turn open
            ids.append(tokenizer.eos_token_id)
        return np.array(ids), np.where(trained[: len(ids)], ids, IGNORED_LABEL)
