"""Settings that hold for the length of a `with` block."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[Value]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For a program's start, whose imports leave a million objects that each collection would walk."""
    usual = gc.get_threshold()
    gc.set_threshold(10**6)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*usual)
