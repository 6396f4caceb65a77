"""Finds the conversation in a record, and checks its form."""

from typing import Any

from msa_dist.data.chat import Conversation, trains
from msa_dist.data.records import Record, Repeated
from msa_dist.errors import UserError

_VARIABLES = ("tools", "documents", "chat_template_kwargs")
FIELDS = ("messages", "prompt", "completion", *_VARIABLES)


def is_blank(text: Any) -> bool:
    """Whether a field is null or blank, as a table fills a column that only other rows use."""
    return text is None or (isinstance(text, str) and not text.strip())


def conversation_of(record: Record, text_key: str) -> Conversation | None:
    """The record's conversation, or None. With both, it is text unless `text_key` names the messages."""
    where, fields = record
    text, completion = fields.get(text_key), fields.get("completion")
    prompt: Any
    if isinstance(text, list) and text and isinstance(text[0], dict):
        prompt, answer = [], text
    elif not is_blank(text):
        return None
    elif fields.get("messages") not in (None, []):
        prompt, answer = [], fields["messages"]
    elif isinstance(completion, list):
        prompt, answer = fields.get("prompt"), completion
    else:
        return None
    if _has_repeats([prompt, answer, *map(fields.get, _VARIABLES)]):
        raise UserError(f"{where} has a field twice: keep one")
    prompt, answer = _messages(where, prompt), _messages(where, answer)
    if not prompt and not answer:
        return None
    if all(message["role"] != "assistant" for message in answer):
        roles = sorted({message["role"] for message in answer})
        raise UserError(f"{where} has nothing to learn: its roles are {roles}, and only 'assistant' trains")
    if not any(map(trains, answer)):
        raise UserError(f"{where} has nothing to learn: each of the assistant's turns has the weight 0")
    variables = _present(fields.get("chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise UserError(f"{where}: 'chat_template_kwargs' must be an object")
    variables |= _present({name: fields.get(name) or None for name in ("tools", "documents")})
    return Conversation([*prompt, *answer], len(prompt), variables)


def _messages(where: str, value: Any) -> list[dict[str, Any]]:
    messages: list[Any] = [_present(x) for x in value] if isinstance(value, list) else [None]
    if not all(map(_is_message, messages)):
        raise UserError(f"{where}: messages must be a list of objects, each with a 'role' and its 'content'")
    return [_checked(where, message) for message in messages]


def _checked(where: str, message: dict[str, Any]) -> dict[str, Any]:
    if "function_call" in message:
        raise UserError(f"{where} has a 'function_call', which templates leave out: give it in 'tool_calls'")
    if message["role"] == "assistant" and message.get("weight", 1) not in (0, 1):
        raise UserError(f"{where}: a turn's 'weight' must be 1, or 0 for no loss")
    message = message | {"content": _content(where, message.get("content", ""))}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = calls = [_present(x) for x in calls] if isinstance(calls, list) else [None]
        if not all(map(_is_call, calls)):
            raise UserError(
                f"{where}: 'tool_calls' must be a list of objects, each with its function's 'name'"
            )
    return message


def _is_call(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _content(where: str, content: str | list[Any]) -> str | list[Any]:
    """A message's content, with its parts of text joined, since most templates would print or drop a list."""
    if isinstance(content, str):
        return content
    kinds = {part.get("type") if isinstance(part, dict) else None for part in content}
    if not kinds <= {"text", "thinking"}:
        raise UserError(f"{where} has a part that is not text, such as an image; recipes train on text")
    if not all(isinstance(part.get("text"), str) for part in content if part["type"] == "text"):
        raise UserError(f"{where} has a part of the type 'text' whose 'text' is missing or not a string")
    return list(map(_present, content)) if "thinking" in kinds else "".join(part["text"] for part in content)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or ("content" not in value and "tool_calls" in value)


def _present(value: Any) -> Any:
    """Drops null fields, which templates would take as given."""
    return {key: x for key, x in value.items() if x is not None} if isinstance(value, dict) else value


def _has_repeats(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Repeated) or any(map(_has_repeats, inner))
