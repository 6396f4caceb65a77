"""Brings a record's conversation to one form: from OpenAI's messages, ShareGPT, Alpaca, or a completion.

Its functions raise a ValueError that says what is wrong with the record.
"""

import json
import re
from typing import Any, NamedTuple

Fields = dict[str, Any]

_LISTS = ("messages", "conversations", "conversation")
_ALPACA = ("instruction", "input", "output", "history")
CONTENT_FIELDS = (*_LISTS, "completion", "instruction")
CONTEXT_FIELDS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
FIELDS = (*_LISTS, *_ALPACA, "prompt", "completion", *CONTEXT_FIELDS)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
# Of a turn, with the value that means a loss.
_SWITCHES = {"weight": 1, "loss": 1, "loss_mask": 1, "loss_scale": 1, "train": 1, "training": 1, "masked": 0}
_CALLING = ("tool_calls", "function_call")
_UNREAD = ("train_detail", "reasoning_details", "audio", "images")
_THINKING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: Fields
    id: str


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # for a tool's result
    trains: bool = False
    tagged: str = ""  # the reasoning and the content, if the record has them in one text
    others: Fields = {}  # noqa: RUF012  (for a template that knows them)
    number: int = 0  # from 1, for errors


class Conversation(NamedTuple):
    messages: list[Message]
    variables: Fields  # of the template, such as tools


def is_blank(value: Any) -> bool:
    """Whether a field is empty, as a table fills a column that only other rows use."""
    return value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def conversation_of(fields: Fields, text_key: str) -> Conversation | None:
    """The record's conversation, or None. With a text too, it is that text."""
    if not (found := _lists(fields, text_key)):
        return None
    prompt, answer = found
    if not is_blank(system := fields.get("system")):
        first = _present([*prompt, *answer][0])
        if system != first.get("content", first.get("value")):
            prompt = [{"role": "system", "content": system}, *prompt]
    messages = []
    for number, given in enumerate([*prompt, *answer], start=1):
        try:
            messages.append(_message(_present(given), number, may_train=number > len(prompt)))
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
    if not any(message.trains for message in messages):
        roles = sorted({message.role for message in messages[len(prompt) :]})
        cause = "every answer is marked to have no loss" if "assistant" in roles else f"its roles are {roles}"
        raise ValueError(f"it has nothing to learn: {cause}, and only 'assistant' trains")
    return Conversation(_with_calls_answered(messages), _variables(fields))


def _lists(fields: Fields, text_key: str) -> tuple[list[Fields], list[Fields]] | None:
    """The messages that are only a prompt, and those that may train."""
    text = fields.get(text_key)
    is_list = text_key in _LISTS or (isinstance(text, list) and text and isinstance(text[0], dict))
    if not is_blank(text):
        return ([], _objects(text, text_key)) if is_list else None
    if given := [key for key in _LISTS if not is_blank(fields.get(key))]:
        if any(fields[key] != fields[given[0]] for key in given):
            raise ValueError(f"it has both {given[0]!r} and {given[-1]!r}: name one in data.text_key")
        answer = _objects(fields[given[0]], given[0])
        return ([], answer) if answer else None
    if isinstance(completion := fields.get("completion"), list):
        lists = _objects(fields.get("prompt"), "prompt"), _objects(completion, "completion")
        return lists if any(lists) else None
    if "output" not in fields or is_blank(fields.get("instruction")):
        return None
    question = "\n\n".join(str(fields[key]) for key in _ALPACA[:2] if not is_blank(fields.get(key)))
    pairs = [*_decoded(fields.get("history") or [], "'history'"), [question, fields["output"]]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("'history' must be a list of pairs of a question and its answer")
    roles = ("user", "assistant")
    return [], [{"role": role, "content": x} for pair in pairs for role, x in zip(roles, pair, strict=True)]


def _variables(fields: Fields) -> Fields:
    variables = _decoded(fields.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise ValueError("'chat_template_kwargs' must be an object")
    variables = _present(variables)
    given = variables | {key: fields[key] for key in CONTEXT_FIELDS if not is_blank(fields.get(key))}
    tools, functions, documents = (_objects(given.get(key, []), key) for key in CONTEXT_FIELDS[1:4])
    tools = [x if "function" in x else {"type": "function", "function": x} for x in (*tools, *functions)]
    return _present(variables | {"tools": tools or None, "documents": documents or None})


def _message(given: Fields, number: int, *, may_train: bool) -> Message:
    role = given.pop("role", None) or given.pop("from", None)
    if not isinstance(role, str) or given.keys().isdisjoint({"content", "value", "refusal", *_CALLING}):
        raise ValueError("needs a 'role' and its 'content', or ShareGPT's 'from' and 'value'")
    if unread := [key for key in _UNREAD if not is_blank(given.get(key))]:
        raise ValueError(f"has {unread[0]!r}, which is not read: remove it, or give its text in the content")
    body = given.pop("content", "") or given.pop("value", "") or given.pop("refusal", "")
    if role == "function_call":  # as LLaMA-Factory writes a call
        body, given["tool_calls"] = "", body
    role = _ROLES.get(role.lower(), role.lower())
    content, thought = _content(body)
    tagged = _THINKING.fullmatch(content) if role == "assistant" else None
    thoughts = [thought, *(given.pop(key, "") for key in REASONING_FIELDS), tagged[1] if tagged else ""]
    if not all(isinstance(x, str) for x in thoughts):
        raise ValueError("has reasoning that is not a string")
    reasoning, *differing = dict.fromkeys(filter(None, map(str.strip, thoughts))) or [""]
    if differing:
        raise ValueError("has its reasoning in two places, which differ: keep one")
    calls = _calls(given, number)
    if role != "assistant" and (reasoning or calls):
        raise ValueError(f"has reasoning or calls, but the role {role!r}: only 'assistant' can")
    trains = _trains(given, role) and may_train
    content, whole = (tagged[2], content) if tagged else (content, "")
    return Message(role, content, reasoning, calls, None, trains, whole, given, number)


def _content(body: Any) -> tuple[str, str]:
    """The text, and any reasoning among its parts."""
    if isinstance(body, str):
        return body, ""
    if not isinstance(body, list) or not all(isinstance(part, dict) for part in body):
        raise ValueError("has a content that is neither a string nor a list of parts")
    texts = {"text": "", "thinking": ""}
    for part in body:
        if (kind := part.get("type")) not in tuple(texts):
            raise ValueError(f"has a part of the type {kind!r}, which is not text; recipes train on text")
        if not isinstance(text := part.get(kind) or part.get("text"), str):
            raise ValueError(f"has a part whose {kind!r} is missing or not a string")
        texts[kind] += text
    return texts["text"], texts["thinking"]


def _calls(given: Fields, number: int) -> tuple[Call, ...]:
    calls: list[Call] = []
    for key in filter(given.get, _CALLING):
        value = _decoded(given.pop(key), f"has {key!r}, which")
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call) if isinstance(call, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError(f"has {key!r} that are not objects, each with its function's 'name'")
            stated = function.get("arguments") or function.get("parameters") or function.get("args") or {}
            if not isinstance(arguments := _decoded(stated, "has a call whose 'arguments'"), dict):
                raise ValueError("has a call whose 'arguments' are not an object")
            made_up = f"c{number % 10**6:06d}{len(calls):02d}"  # some templates need nine characters
            calls.append(Call(function["name"], arguments, str(call.get("id") or made_up)))
    given.pop("tool_calls", None)  # an empty list, which some templates take for a call
    return tuple(calls)


def _trains(given: Fields, role: str) -> bool:
    switches = {key: given.pop(key) for key in _SWITCHES if key in given}
    for key, value in switches.items():
        if role == "assistant" and value not in (0, 1):
            raise ValueError(f"has the {key!r} {value!r}: it must be 1 or 0, or true or false")
        if role != "assistant" and key != "weight" and value == _SWITCHES[key]:
            raise ValueError(f"asks for a loss by {key!r}, but only 'assistant' trains: remove that")
    return role == "assistant" and all(value == _SWITCHES[key] for key, value in switches.items())


def _with_calls_answered(messages: list[Message]) -> list[Message]:
    """Gives each result its call, and the calls' order, which is all that many templates show of it."""
    paired: list[Message] = []
    calls, waiting, start = list[Call](), list[Call](), 0
    for message in messages:
        if message.role != "tool":
            calls, waiting, start = list(message.calls), list(message.calls), len(paired) + 1
        elif waiting:
            said = message.others.get("tool_call_id"), message.others.get("name")
            call = min(waiting, key=lambda call: (call.id != said[0], call.name != said[1]))
            waiting.remove(call)
            earlier = sum(x.answers in calls[: calls.index(call) + 1] for x in paired[start:])
            paired.insert(start + earlier, message._replace(answers=call))
            continue
        paired.append(message)
    return paired


def _objects(value: Any, key: str) -> list[Fields]:
    value = _decoded(value, repr(key))
    items: list[Any] = (
        [_decoded(x, f"an item of {key!r}") for x in value] if isinstance(value, list) else [None]
    )
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{key!r} must be a list of objects")
    return items


def _decoded(value: Any, name: str) -> Any:
    """A value that may be stored as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} is a string, and not of JSON ({error}): mend it") from None


def _present(fields: Fields) -> Fields:
    """Without the null ones, which templates would take as given."""
    return {key: x for key, x in fields.items() if x is not None}
