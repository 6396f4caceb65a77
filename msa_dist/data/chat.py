"""Conversations as tokens, with labels on the assistant's turns and their end tokens.

Few templates mark those turns, so they are found by rendering other forms of the conversation, and seeing
which part of the text changes.
"""

import inspect
import os
import re
from typing import Any, NamedTuple

import numpy as np

from msa_dist.data.encoder import LONGEST_PIECE
from msa_dist.parallel.layout import IGNORED_LABEL

_MARKER = "\ue000turn\ue000"
# For templates that write today's date, which would give other tokens when a run resumes.
_FIXED_DATE = (
    "{% macro strftime_now(f) %}{{ f | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01') "
    "| replace('%b', 'Jan') | replace('%B', 'January') }}{% endmacro %}"
)

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    first_trained: int  # the assistant's turns before this message belong to the prompt
    variables: dict[str, Any]  # of the template, such as tools


def trains(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


class _Rendering:
    def __init__(self, tokenizer: Any, conversation: Conversation) -> None:
        self._tokenizer, self._messages = tokenizer, conversation.messages
        template = tokenizer.get_chat_template(tools=conversation.variables.get("tools"))
        template = _FIXED_DATE + template if "strftime_now" in template else template
        self._variables = {**conversation.variables, "chat_template": template}
        self.text = self._render(self._messages)

    def _render(self, messages: list[Message], prompting: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompting, **self._variables
            )
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"the tokenizer's chat template fails on it: {error}") from None

    def _length_if_prefix(self, messages: list[Message], prompting: bool = False) -> int | None:
        """The length of these messages' text, or None if the template rewrites it once others follow."""
        if messages and self.text.startswith(text := self._render(messages, prompting)):
            return len(text)
        return None

    def span(self, turn: int) -> tuple[int, int]:
        """The characters that the model writes in this turn, perhaps without its end token."""
        before, own, after = self._messages[:turn], self._messages[turn], self._messages[turn + 1 :]
        start, end = self._length_if_prefix(before, True), self._length_if_prefix([*before, own])
        if not after and self._render(self._messages, prompting=True) == self.text:
            end = None  # some templates open a further turn unasked
        elif end is None and own.get("tool_calls"):
            end = self._end_of_calls(before, own["tool_calls"], after)
        if start is not None and end is not None:
            return start, end
        after = after if end is None else []  # a template may refuse a tool's answer without its call
        marked = self._render([*before, {"role": "assistant", "content": _MARKER}, *after])
        head, found, tail = marked.partition(_MARKER)
        keeps_results = all(_is_written(x, tail) for x in after if x["role"] == "tool")
        if not found or _MARKER in tail or not keeps_results:
            raise ValueError(f"where message {turn + 1} begins and ends in the chat template is not clear")
        start = _shared_start(head, self.text) if start is None else start
        return start, end or len(self.text) - _shared_start(tail[::-1], self.text[start:][::-1])

    def check_written(self, turn: int, text: str) -> None:
        """Raises if the message is missing from `text`: templates skip what they do not know."""
        message = self._messages[turn]
        names = [call.get("function", call)["name"] for call in message.get("tool_calls") or ()]
        if names and (not all(name in text for name in names) or self._ignores_calls(turn)):
            raise ValueError(
                f"the tokenizer's chat template leaves out the tool_calls of message {turn + 1}: "
                "write them into its content, or use a template that has tools"
            )
        if not names and not _is_written(message, text):
            raise ValueError(
                f"the tokenizer's chat template does not write message {turn + 1}, of the role "
                f"{message['role']!r}: give it a role and a form of content that the template knows"
            )

    def _ignores_calls(self, turn: int) -> bool:
        """Whether the text is the same without the calls, whose names may be in the turn's words too."""
        messages = list(self._messages)
        messages[turn] = {key: value for key, value in messages[turn].items() if key != "tool_calls"}
        try:
            return self._render(messages) == self.text
        except ValueError:  # it misses them
            return False

    def _end_of_calls(self, before: list[Message], calls: Any, after: list[Message]) -> int | None:
        """Where a turn with calls ends, found from one of the calls alone, with no reasoning to drop."""
        plain = [*before, {"role": "assistant", "content": "", "tool_calls": calls}]
        whole, so_far = self._render([*plain, *after]), self._render(plain)
        if whole.startswith(so_far) and self.text.endswith(whole[len(so_far) :]):
            return len(self.text) - len(whole) + len(so_far)
        return None


def _is_written(message: Message, text: str) -> bool:
    """Whether `text` has the message's longest word. A template may trim, escape and drop reasoning."""
    content = message["content"]
    if isinstance(content, list):
        if str(content) in text:
            return False
        content = " ".join(str(part.get("text", "")) for part in content)
    return max(re.findall(r"\w+", content.rpartition("</think>")[2]), key=len, default="") in text


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._is_special = {token: added.special for token, added in tokenizer.added_tokens_decoder.items()}
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._options = parameters.keys() - {"tools", "documents"}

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

        answers = [n for n in range(conversation.first_trained, len(messages)) if trains(messages[n])]
        for turn in sorted(set(range(len(messages))) - set(answers)):
            rendering.check_written(turn, text)
        for turn in answers:
            start, end = rendering.span(turn)
            first, stop = offsets[:, 1].searchsorted(start, "right"), int(offsets[:, 0].searchsorted(end))
            last = next((n for n in range(stop - 1, first - 1, -1) if not is_blank(n)), None)
            following = next((n for n in range(stop, len(ids)) if not is_blank(n)), len(ids))
            if last is not None and self._is_special.get(ids[last]):
                stop = last + 1
            elif following == len(ids) or ids[following] in self._is_special:
                stop = following + 1
            trained[first:stop] = True
            rendering.check_written(turn, text[start:end])
        if trained[-1] and tokenizer.eos_token_id is not None:  # the template leaves its last turn open
            ids.append(tokenizer.eos_token_id)
        return np.array(ids), np.where(trained[: len(ids)], ids, IGNORED_LABEL)
