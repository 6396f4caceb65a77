"""A conversation's text, in which every answer stands as the model would write it.

Templates rewrite an answer once others follow: most drop its reasoning. So the text is put together from
exchanges, each of some messages and the answer to them, rendered as if that answer were the last. A few
stand-ins take the place of all that came before, which keeps the cost linear.

Templates also skip what they do not know. So each exchange is rendered with a marker for each of its parts
too, and refused if one is missing.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msa_dist.data.conversation import Conversation
from msa_dist.data.messages import Call, Fields, Message
from msa_dist.data.template import MARKER, THINKING, Template, marker

_RARE_FIELDS = ("function_calls", "functions", "tools", "channel")  # of a message, in a few templates
_INSTRUCTING = ("system", "developer")
_QUESTION, _END = Message("user", marker(0, "question")), marker(0, "end")
_TOOL = {"name": marker(0, "tools"), "description": "", "parameters": {"type": "object", "properties": {}}}
_MARKED_VARIABLES = {
    "tools": [{"type": "function", "function": _TOOL}],
    "documents": [dict.fromkeys(("title", "text", "content"), marker(0, "documents"))],
}
_UNCLEAR = "where its answers begin and end in the chat template is not clear: use another"
_CURES = {
    "the content": "give it a role and a place that the template knows",
    "the words beside the call": "put them in a message of their own",
    "the reasoning": "write it into the content, between <think> and </think>",
    "a call": "write it into the content, or follow each call with its result",
}


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # the characters of those that train, perhaps without their end tokens
    sequel: str  # what the template would write after the last


def render(template: Template, conversation: Conversation) -> Rendered:
    """Raises a ValueError that names any part which the template would leave out."""
    messages, variables = _with_known_roles(template, conversation.messages), conversation.variables
    if options := (template.options - _MARKED_VARIABLES.keys()) & variables.keys():
        raise ValueError(f"its chat_template_kwargs has {min(options)!r}, which is no variable: remove it")
    for message, key in itertools.product(messages, _RARE_FIELDS):
        if message.others.get(key) and not template.reads(key):
            raise ValueError(
                f"the chat template leaves out the {key!r} of message {message.number}: "
                "give it as the record's tools, or the message's tool_calls or reasoning"
            )
    if any(x.reasoning for x in messages) and variables.keys().isdisjoint(THINKING):
        variables = variables | THINKING
    writer = functools.partial(_Writer, template, variables, whole_history=_numbers_its_turns(template))
    try:
        return writer().write(messages)
    except ValueError:
        if len(head := _head(messages)) < 2:
            raise
    joined = head[0]._replace(content="\n\n".join(x.content for x in head))  # many take only one
    return writer().write([joined, *messages[len(head) :]])


@functools.lru_cache(8)
def _numbers_its_turns(template: Template) -> bool:
    """Whether it writes counts of rounds or calls, which stand-ins would get wrong."""
    question, answer = Message("user", "a"), Message("assistant", "b", trains=True)
    call = Call("f", {}, "abcdefghi")
    calling = answer._replace(content="", calls=(call,)), Message("tool", "c", answers=call)
    for messages in ([question, answer] * 3, [question, *calling, answer] * 3):
        with contextlib.suppress(ValueError):
            texts = (_Writer(template, {}, whole_history=x).write(messages).text for x in (False, True))
            if len({tuple(re.findall(r"\d+", text)) for text in texts}) > 1:
                return True
    return False


def _with_known_roles(template: Template, messages: list[Message]) -> list[Message]:
    for role in {x.role for x in messages} - {"system", "user", "assistant", "tool"}:
        if template.names(role):
            continue
        if role != "developer":
            raise ValueError(
                f"the chat template does not know the role {role!r}: use system, user, assistant or tool"
            )
        messages = [x._replace(role="system") if x.role == role else x for x in messages]
    return messages


def _head(messages: list[Message]) -> list[Message]:
    return messages[: next(n for n, x in enumerate(messages) if x.role not in _INSTRUCTING)]


def _shared_start(one: str, other: str) -> int:
    """The length of what both start with, up to a tag in which they part."""
    return len(re.sub(r"<[^<>\s]*$", "", os.path.commonprefix([one, other])))  # noqa: RUF071


def _after(mark: str, text: str) -> str:
    if mark not in text:
        raise ValueError(_UNCLEAR)
    return text.rpartition(mark)[2]


def _stand_in(answer: Message) -> Message:
    """An answer that ends with a marker. Its calls keep their names and ids, which their results may show."""
    if not answer.calls:
        return Message("assistant", _END)
    *calls, last = (call._replace(arguments={}) for call in answer.calls)
    return Message("assistant", "", calls=(*calls, last._replace(arguments={"key": _END})))


def _marked(messages: Iterable[Message]) -> list[Message]:
    """With markers for all texts. Instructions keep theirs too, since templates read switches there."""
    marked, waiting = [], list[Call]()
    for place, x in enumerate(messages):
        calls = tuple(
            Call(marker(place, f"call{n}"), {"key": marker(place, f"arguments{n}")}, f"c{place:06d}{n:02d}")
            for n in range(len(x.calls))
        )
        content = x.content * (x.role in _INSTRUCTING) + marker(place, "content")
        content *= bool(x.content or not calls)
        reasoning = x.reasoning and marker(place, "reasoning")
        answers = waiting.pop(0) if x.answers and waiting else None
        waiting = list(calls) or waiting
        tagged = x.tagged and f"<think>\n{reasoning}\n</think>\n\n{content}"
        marked.append(Message(x.role, content, reasoning, calls, answers, tagged=tagged))
    return marked


def _parts(message: Message) -> Iterator[tuple[str, str]]:
    """The kind and the text of each."""
    yield "the words beside the call" if message.calls else "the content", message.content
    yield "the reasoning", message.reasoning
    for call in message.calls:
        yield "a call", call.name
        yield from (("a call", text) for text in _strings(call.arguments))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _check_written(messages: Sequence[Message], marked: Sequence[Message], text: str, probe: str) -> None:
    """`probe` has the marked messages. In `text`, a template may have trimmed or escaped the real ones."""
    for message, twin in zip(messages, marked, strict=True):
        missing = [kind for kind, part in _parts(twin) if part and MARKER.findall(part)[-1] not in probe]
        for kind, part in _parts(message):
            if part.strip() not in text and not all(word in text for word in re.findall(r"[A-Za-z]+", part)):
                missing.append(kind)
        if missing:
            raise ValueError(
                f"the chat template leaves out {missing[0]} of message {message.number} ({message.role}): "
                f"{_CURES[missing[0]]}, or use another template"
            )


class _Writer:
    def __init__(self, template: Template, variables: Fields, *, whole_history: bool) -> None:
        self._template, self._variables, self._whole_history = template, variables, whole_history
        self._marked_variables = variables | {k: x for k, x in _MARKED_VARIABLES.items() if k in variables}
        self._pieces: list[str] = []
        self._length = 0

    def _probe(self, messages: Sequence[Message], *, prompting: bool = False) -> str:
        return self._template.render(messages, self._marked_variables, prompting=prompting, recurs=True)

    def _add(self, text: str) -> None:
        self._pieces.append(text)
        self._length += len(text)

    def _take_back(self, text: str) -> None:
        if not self._pieces[-1].endswith(text):
            raise ValueError(_UNCLEAR)
        self._pieces[-1] = self._pieces[-1].removesuffix(text)
        self._length -= len(text)

    def write(self, messages: list[Message]) -> Rendered:
        stand_ins = [*_head(messages), _QUESTION]
        # An answer with no loss and no reasoning is a message like any other.
        turns = [n for n, x in enumerate(messages) if x.trains or x.reasoning]
        before, starts, ends = list[Message](), [], []
        for first, turn in zip([-1, *turns], [*turns, len(messages)], strict=True):
            inputs, answer = messages[first + 1 : turn], next(iter(messages[turn : turn + 1]), None)
            if not inputs and not answer:
                break
            marked = _marked([*before, *inputs, *filter(None, [answer])])
            asking = marked[: len(before) + len(inputs)]
            if asking:
                asked = self._probe(asking, prompting=bool(answer))
                ends += self._write_inputs(before, inputs, asking, asked, prompting=bool(answer))
            else:  # the assistant speaks first
                self._add(asked := MARKER.split(self._probe(marked))[0])
            if answer:
                starts.append(self._write_answer(answer, marked, asked))
                before = [*(messages[:turn] if self._whole_history else stand_ins), _stand_in(answer)]
        closing, sequel = ("", "") if len(ends) == len(starts) else self._ending(before)
        spans = zip(turns, starts, [*ends, self._length - len(closing)], strict=False)
        return Rendered("".join(self._pieces), [(a, b) for n, a, b in spans if messages[n].trains], sequel)

    def _write_inputs(
        self,
        before: list[Message],
        inputs: list[Message],
        marked: list[Message],
        asked: str,
        *,
        prompting: bool,
    ) -> list[int]:
        """Returns the end of the answer `before` them, if there is one."""
        own = asked
        if before:
            own = _after(MARKER.findall(repr(marked[len(before) - 1]))[-1], asked)
        # Tools are written once, unless the template moves them to the latest question.
        lists = [key for key in _MARKED_VARIABLES if key in self._variables]
        shown = {key: self._variables[key] for key in lists if marker(0, key) in own}
        if not before and (missing := [key for key in lists if key not in shown]):
            raise ValueError(
                f"the chat template leaves out its {missing[0]}: write them into a message, or use another"
            )
        text = self._template.render([*before, *inputs], self._marked_variables | shown, prompting=prompting)
        ends = []
        if before:
            closing, text = self._parting(before, text)
            self._take_back(closing)
            ends.append(self._length)
        _check_written(inputs, marked[len(before) :], text, own)
        self._add(text)
        return ends

    def _parting(self, before: list[Message], longer: str) -> tuple[str, str]:
        """The text of `before` and a `longer` one, from where they differ after its last answer."""
        alone, longer = _after(_END, self._probe(before)), _after(_END, longer)
        shared = _shared_start(alone, longer)
        # Some templates open a further turn unasked, which starts as any other message does.
        if self._opens_unasked:
            shared = min(shared, alone.find(">") + 1 or shared)
        return alone[shared:], longer[shared:]

    @functools.cached_property
    def _opens_unasked(self) -> bool:
        asked, unasked = (self._probe([_QUESTION], prompting=x) for x in (True, False))
        answered = self._probe([_QUESTION, Message("assistant", _END)])
        return asked == unasked and answered.endswith(_after(_QUESTION.content, asked))

    def _ending(self, before: list[Message]) -> tuple[str, str]:
        """The `_parting` from the messages that would come next."""
        results = [Message("tool", "a", answers=call) for call in before[-1].calls]
        try:
            return self._parting(before, self._probe([*before, *(results or [_QUESTION])], prompting=True))
        except ValueError:  # it has calls, but no results
            return "", ""

    def _write_answer(self, answer: Message, marked: list[Message], asked: str) -> int:
        """Returns where it begins: after as much of the template's prompt as the answer goes on from."""
        real = self._template.render([*marked[:-1], answer], self._marked_variables)
        opening, probe = asked, self._probe(marked)
        if last := MARKER.findall(asked)[-1:]:
            opening, probe, real = (_after(last[0], x) for x in (asked, probe, real))
        shared = min(_shared_start(opening, probe), _shared_start(opening, real))
        _check_written([answer], marked[-1:], real[shared:], probe[shared:])
        self._take_back(opening[shared:])
        start = self._length
        self._add(real[shared:])
        return start
