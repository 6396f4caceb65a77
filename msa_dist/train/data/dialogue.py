"""Finds the conversation in a record, and checks its form."""

from typing import Any

from msa_dist.train.data.chat import Conversation
from msa_dist.train.data.records import Record, Repeated
from msa_dist.train.errors import UserError

FIELDS = ("messages", "prompt", "completion", "tools", "documents", "chat_template_kwargs")
_TEXT_PARTS = ("text", "thinking")


def conversation_of(record: Record, text_key: str) -> Conversation | None:
    """None for a record of text. One that has both is text, unless `text_key` names the messages."""
    where, fields = record
    text, completion = fields.get(text_key), fields.get("completion")
    prompt: Any
    if isinstance(text, list) and text and isinstance(text[0], dict):
        prompt, answer = [], text
    elif text is not None:
        return None
    elif fields.get("messages") is not None:
        prompt, answer = [], fields["messages"]
    elif isinstance(completion, list):
        prompt, answer = fields.get("prompt"), completion
    else:
        return None
    prompt, answer = _messages(where, prompt), _messages(where, answer)
    if not prompt and not answer:
        return None
    if all(message["role"] != "assistant" for message in answer):
        roles = sorted({message["role"] for message in answer})
        raise UserError(f"{where} has nothing to learn: its roles are {roles}, and only 'assistant' trains")
    variables = _cleaned(where, fields.get("chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise UserError(f"{where}: 'chat_template_kwargs' must be an object")
    variables |= _cleaned(where, {name: fields.get(name) or None for name in ("tools", "documents")})
    return Conversation([*prompt, *answer], len(prompt), variables)


def _messages(where: str, value: Any) -> list[dict[str, Any]]:
    messages = _cleaned(where, value)
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise UserError(f"{where}: messages must be a list of objects, each with a 'role' and its 'content'")
    messages = [{"content": "", **message} for message in messages]
    for content in (message["content"] for message in messages if isinstance(message["content"], list)):
        if not all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content):
            raise UserError(f"{where} has a part that is not text, such as an image; recipes train on text")
    return messages


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or ("content" not in value and "tool_calls" in value)


def _cleaned(where: str, value: Any) -> Any:
    """Parquet gives every message the fields that any has, as nulls, which templates take for present."""
    if isinstance(value, Repeated):
        raise UserError(f"{where} has a field twice: keep one")
    if isinstance(value, dict):
        return {key: _cleaned(where, x) for key, x in value.items() if x is not None}
    return [_cleaned(where, x) for x in value] if isinstance(value, list) else value
