"""A chat template, and the form in which it takes messages."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msa_dist.data.messages import REASONING_FIELDS, Call, Fields, Message

# For templates that write today's date, which would give other tokens when a run resumes.
_FIXED_DATE = (
    "{% macro strftime_now(f) %}{{ f | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01') "
    "| replace('%b', 'Jan') | replace('%B', 'January') }}{% endmacro %}"
)
_CLOSING, _HIDDEN = "</think>", "Xq7hiddenZ"  # many templates cut a content at that tag
THINKING = {"enable_thinking": True, "thinking": True}  # the templates' switches
MARKER = re.compile(r"Xq7m\d+[a-z]+\d*Z")


def marker(place: int, part: str) -> str:
    """A word that no text has, and that no template escapes."""
    return f"Xq7m{place}{part}Z"


class Dialect(NamedTuple):
    parts: bool = False  # a content is a list of parts
    json_arguments: bool = False  # a call's arguments are a string
    reasoning: str = "field"  # or "part", or "tags" in the content, or "none"

    def spell(self, message: Message) -> Fields:
        """The message as the template takes it."""
        text, reasoning = message.content, message.reasoning
        spelled = message.others | {"role": message.role}
        if message.tagged and (
            self.reasoning == "none" or (self.reasoning == "tags" and "<think>" in message.tagged)
        ):
            text = message.tagged
        elif reasoning and self.reasoning == "tags":
            text = f"<think>\n{reasoning}\n{_CLOSING}\n\n{text}"
        elif reasoning and self.reasoning != "part":  # some know the field only beside a call
            spelled |= dict.fromkeys(REASONING_FIELDS, reasoning)
        text = text.replace(_CLOSING, _HIDDEN)
        parts = [{"type": "text", "text": text}]
        if reasoning and self.reasoning == "part":
            spelled["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
        else:
            spelled["content"] = parts if self.parts else text
        if message.calls:
            spelled["tool_calls"] = list(map(self._spell_call, message.calls))
        if message.answers:
            spelled |= {"tool_call_id": message.answers.id, "name": message.answers.name}
        return spelled

    def _spell_call(self, call: Call) -> Fields:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.json_arguments else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Template:
    """One of a tokenizer's chat templates."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, _FIXED_DATE * ("strftime_now" in source) + source
        self.options = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        self._remembered = functools.lru_cache(1024)(lambda call: self._apply(*json.loads(call)))
        self.dialect = Dialect()
        self._find_dialect()

    def names(self, word: str) -> bool:
        return re.search(f"['\"]{re.escape(word)}['\"]", self._source) is not None

    def reads(self, field: str) -> bool:
        """Whether it looks at this field of a message."""
        return re.search(rf"(\.|\[['\"]|get\(['\"]){field}\b", self._source) is not None

    def render(
        self, messages: Sequence[Message], variables: Fields, *, prompting: bool = False, recurs: bool = False
    ) -> str:
        """Raises a ValueError if the template does. A rendering that `recurs` is remembered."""
        call = list(map(self.dialect.spell, messages)), variables, prompting
        return self._remembered(json.dumps(call, default=str)) if recurs else self._apply(*call)

    def _apply(self, messages: list[Fields], variables: Fields, prompting: bool) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=prompting,
                **variables,
            )
        except Exception as error:  # a template raises what it likes
            raise ValueError(
                f"the chat template refuses it ({error}): change the record, or the template"
            ) from None
        return text.replace(_HIDDEN, _CLOSING)

    def _find_dialect(self) -> None:
        """Tries each form of each part, and keeps the first that comes out once and as it should."""
        word = marker(1, "content")
        plain, thoughtful = Message("assistant", word), Message("assistant", "a", word)
        calling = Message("assistant", "", calls=(Call("f", {"key": word}, "c00000000"),))

        def has_arguments(text: str) -> bool:
            return word in text and repr({"key": word}) not in text

        def has_reasoning(text: str) -> bool:
            return text.count(word) == 1 and text.count(_CLOSING) <= 1 and f"'{word}'" not in text

        self._choose("parts", (False, True), False, plain, lambda text: word in text)
        self._choose("json_arguments", (False, True), False, calling, has_arguments)
        forms = ("field", "part", "tags") if "think>" in self._source else ("field", "part")
        self._choose("reasoning", forms, "none", thoughtful, has_reasoning)

    def _choose(
        self, key: str, forms: Sequence[Any], otherwise: Any, answer: Message, is_right: Callable[[str], bool]
    ) -> None:
        """Sets a field of the dialect to the first form for which the text after a question `is_right`."""
        question = Message("user", marker(0, "content"))
        for form in forms:
            self.dialect = self.dialect._replace(**{key: form})
            with contextlib.suppress(ValueError):
                if is_right(self.render([question, answer], THINKING).rpartition(question.content)[2]):
                    return
        self.dialect = self.dialect._replace(**{key: otherwise})
