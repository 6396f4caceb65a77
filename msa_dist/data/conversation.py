"""Finds a record's conversation: in OpenAI's form, ShareGPT's or Alpaca's, or a prompt and a completion.

A ValueError says what is wrong with the record.
"""

import contextlib
import json
import re
from typing import Any, NamedTuple

from msa_dist.data.messages import (
    REASONING_FIELDS,
    Fields,
    Message,
    decoded,
    filled,
    is_blank,
    present,
    read_message,
    with_calls_answered,
)

_LISTS = ("messages", "conversations", "conversation")
_QUESTION = ("instruction", "context", "input")  # of Alpaca
_SYSTEM, _SWITCHES = ("system", "system_prompt"), ("reasoning_effort", "enable_thinking")
CONTENT_FIELDS = (*_LISTS, "completion", "instruction")
CONTEXT_FIELDS = (*_SYSTEM, "tools", "functions", "documents", "chat_template_kwargs")
FIELDS = (*CONTENT_FIELDS, *CONTEXT_FIELDS, *_QUESTION, "output", "history", "prompt")


class Conversation(NamedTuple):
    messages: list[Message]
    variables: Fields  # of the template, such as tools


def conversation_of(fields: Fields, text_key: str) -> Conversation | None:
    """The record's conversation, or None. With a text too, it is that text."""
    prompt, answer = _lists(fields, text_key)
    if not prompt and not answer:
        return None
    for system in map(fields.get, filled(fields, _SYSTEM)):
        if system not in [*prompt, *answer][0].values():
            prompt = [{"role": "system", "content": system}, *prompt]
    messages = []
    for number, given in enumerate([*prompt, *answer], start=1):
        try:
            messages.append(read_message(present(given), number, may_train=number > len(prompt)))
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
    _check_is_whole(fields, messages)
    if not any(message.trains for message in messages):
        roles = sorted({message.role for message in messages[len(prompt) :]})
        cause = "every answer is marked to have no loss" if "assistant" in roles else f"its roles are {roles}"
        raise ValueError(f"it has nothing to learn: {cause}, and only 'assistant' trains")
    return Conversation(with_calls_answered(messages), _variables(fields))


def _check_is_whole(fields: Fields, messages: list[Message]) -> None:
    """Beside a list of messages, other fields may repeat a part of it, but not hold what it lacks."""
    first = next((x for x in messages if x.role in ("user", "assistant")), messages[0])
    lacking = ["prompt"] * (first.role == "assistant" and not isinstance(fields.get("prompt"), list))
    lacking += ["completion", "chosen", "output", "response"] * (messages[-1].role == "user")
    if (given := filled(fields, lacking)) and any(map(fields.get, _LISTS)):
        raise ValueError(f"its {given[0]!r} is not among its messages: add it to them")


def _lists(fields: Fields, text_key: str) -> tuple[list[Fields], list[Fields]]:
    """The messages that are only a prompt, and those that may train."""
    if not is_blank(text := _as_list(fields.get(text_key))):
        is_list = text_key in _LISTS or (isinstance(text, list) and isinstance(text[0], dict))
        return [], _objects(text, text_key) if is_list else []
    if given := filled(fields, _LISTS):
        if any(fields[key] != fields[given[0]] for key in given):
            raise ValueError(f"it has both {given[0]!r} and {given[-1]!r}: name one in data.text_key")
        return [], _objects(fields[given[0]], given[0])
    prompt, completion = _as_list(fields.get("prompt")), fields.get("completion")
    if isinstance(prompt, list) or isinstance(completion, list):
        return _said(prompt, "user", "prompt"), _said(_as_list(completion), "assistant", "completion")
    question = "\n\n".join(str(fields[key]) for key in filled(fields, _QUESTION))
    if not question or "instruction" not in fields or "output" not in fields:
        return [], []
    history = decoded(fields.get("history") or [], "'history'") or []
    if not isinstance(history, list) or not all(isinstance(x, list) and len(x) == 2 for x in history):
        raise ValueError("'history' must be a list of pairs of a question and its answer")
    pairs, roles = [*history, [question, fields["output"]]], ("user", "assistant")
    turns = [{"role": role, "content": x} for pair in pairs for role, x in zip(roles, pair, strict=True)]
    return [], [*turns[:-1], turns[-1] | {key: fields.get(key) for key in REASONING_FIELDS}]


def _as_list(value: Any) -> Any:
    """The messages in a string that is JSON of them. Any other value stays."""
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content|from|value)"', value):
        with contextlib.suppress(ValueError):
            if all(isinstance(x, dict) and x.keys() & {"role", "from"} for x in json.loads(value)):
                return json.loads(value)
    return value


def _said(value: Any, role: str, key: str) -> list[Fields]:
    return [{"role": role, "content": value}] if isinstance(value, str) else _objects(value, key)


def _variables(fields: Fields) -> Fields:
    variables = decoded(fields.get("chat_template_kwargs") or {}, "'chat_template_kwargs'") or {}
    if not isinstance(variables, dict):
        raise ValueError("'chat_template_kwargs' must be an object")
    variables = present({key: fields.get(key) for key in _SWITCHES}) | present(variables)
    given = variables | {key: fields[key] for key in filled(fields, CONTEXT_FIELDS)}
    tools, functions, documents = (_objects(given.get(x, []), x) for x in ("tools", "functions", "documents"))
    tools = list(map(_tool, (*tools, *functions)))
    return present(variables | {"tools": tools or None, "documents": documents or None})


def _tool(given: Fields) -> Fields:
    """In OpenAI's form, which is the one that templates read."""
    if "function" in given:
        return given
    function = {
        "parameters" if key == "input_schema" else key: x for key, x in given.items() if key != "type"
    }
    parameters = function.get("parameters")
    if parameters and isinstance(parameters, dict) and parameters.get("type") not in ("object", "dict"):
        function["parameters"] = {"type": "object", "properties": parameters.get("properties", parameters)}
    return {"type": "function", "function": function}


def _objects(value: Any, key: str) -> list[Fields]:
    value = [] if value == "null" else decoded(value, repr(key))
    if isinstance(value, list):
        items = [decoded(x, f"an item of {key!r}") for x in value]
        if all(isinstance(item, dict) for item in items):
            return items
    raise ValueError(f"{key!r} must be a list of objects")
