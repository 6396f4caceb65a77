"""Brings a message to one form, from OpenAI's and ShareGPT's. A ValueError says what is wrong with it."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

Fields = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
# Of a turn, with the value that means a loss.
_SWITCHES = {"weight": 1, "loss": 1, "loss_mask": 1, "loss_scale": 1, "train": 1, "training": 1, "masked": 0}
_CALLING = ("tool_calls", "function_call")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_PARTS = ("text", "thinking", "image", "image_url", "audio")
_UNREAD = ("train_detail", "reasoning_details", "audio", "images")
_THINKING = re.compile(r"\s*(<think>)?((?:(?!<think>).)*?)</think>\s*(.*)", re.DOTALL)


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


def is_blank(value: Any) -> bool:
    """Whether a field is empty, as a table fills a column that only other rows use."""
    return value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def filled(fields: Fields, keys: Iterable[str]) -> list[str]:
    """Those of the keys whose fields are not blank."""
    return [key for key in keys if not is_blank(fields.get(key))]


def read_message(given: Fields, number: int, *, may_train: bool) -> Message:
    role = given.pop("role", None) or given.pop("from", None)
    if not isinstance(role, str) or given.keys().isdisjoint({"content", "value", "refusal", *_CALLING}):
        raise ValueError("needs a 'role' and its 'content', or ShareGPT's 'from' and 'value'")
    if unread := filled(given, _UNREAD):
        raise ValueError(f"has {unread[0]!r}, which is not read: remove it, or give its text in the content")
    bodies = [given.pop(key) for key in ("content", "value", "refusal") if key in given]
    body = next((x for x in bodies if x != ""), "")
    if role == "function_call":  # as LLaMA-Factory writes a call
        body, given["tool_calls"] = "", body
    role = _ROLES.get(role.lower(), role.lower())
    content, thought = _content(body, role)
    thoughts = [thought, *(given.pop(key, "") for key in REASONING_FIELDS)]
    tagged = _THINKING.fullmatch(content) if role == "assistant" and "</think>" in content else None
    if tagged and not tagged[1] and any(thoughts):  # an answer that speaks of the tag
        tagged = None
    if role == "assistant" and not tagged and content.lstrip().startswith("<think>"):
        raise ValueError("has reasoning that does not end with one </think>: mend or remove it")
    thoughts.append(tagged[2] if tagged else "")
    if not all(isinstance(x, str) for x in thoughts):
        raise ValueError("has reasoning that is not a string")
    reasoning, *differing = dict.fromkeys(filter(None, map(str.strip, thoughts))) or [""]
    if differing:
        raise ValueError("has its reasoning in two places, which differ: keep one")
    calls = _calls(given, number)
    if role != "assistant" and (reasoning or calls):
        raise ValueError(f"has reasoning or calls, but the role {role!r}: only 'assistant' can")
    trains = _trains(given, role) and may_train
    content, whole = (tagged[3], content) if tagged else (content, "")
    content = "" if calls and content.isspace() else content
    return Message(role, content, reasoning, calls, None, trains, whole, given, number)


def _content(body: Any, role: str) -> tuple[str, str]:
    """The text, and any reasoning among its parts."""
    if isinstance(body, str):
        return body, ""
    is_parts = isinstance(body, list) and all(isinstance(part, dict) for part in body)
    if role == "tool" and not (is_parts and body and all(part.get("type") in _PARTS for part in body)):
        return json.dumps(body, ensure_ascii=False), ""
    if isinstance(body, int | float) and body == body:
        return json.dumps(body), ""
    if not is_parts:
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
        value = decoded(given.pop(key), f"has {key!r}, which") or []
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call) if isinstance(call, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name") or None, str):
                raise ValueError(f"has {key!r} that are not objects, each with its function's 'name'")
            stated: Any = next((function[name] for name in _ARGUMENTS if function.get(name)), {})
            if not isinstance(arguments := decoded(stated, "has a call whose 'arguments'"), dict):
                raise ValueError("has a call whose 'arguments' are not an object")
            made_up = f"c{number % 10**6:06d}{len(calls):02d}"  # some templates need nine characters
            call_id = made_up if call.get("id") in (None, "") else str(call["id"])
            calls.append(Call(function["name"], arguments, call_id))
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


def with_calls_answered(messages: list[Message]) -> list[Message]:
    """Gives each result its call, and the calls' order, which is all that many templates show of it."""
    paired: list[Message] = []
    calls, waiting, start, passed = list[Call](), list[Call](), 0, set[str]()
    for message in messages:
        if message.role != "tool":
            passed |= {call.id for call in waiting}
            calls, waiting, start = list(message.calls), list(message.calls), len(paired) + 1
        elif (said := str(message.others.get("tool_call_id"))) in passed - {call.id for call in waiting}:
            raise ValueError(
                f"message {message.number} answers an earlier call: put it right after that call"
            )
        elif waiting:
            name = message.others.get("name")
            call = min(waiting, key=lambda call: (call.id != said, call.name != name))
            waiting.remove(call)
            earlier = sum(x.answers in calls[: calls.index(call) + 1] for x in paired[start:])
            paired.insert(start + earlier, message._replace(answers=call))
            continue
        paired.append(message)
    return paired


def decoded(value: Any, name: str) -> Any:
    """A value that may be stored as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} is a string, and not of JSON ({error}): mend it") from None


def present(fields: Fields) -> Fields:
    """Without the null ones, which templates would take as given."""
    return {key: x for key, x in fields.items() if x is not None}
