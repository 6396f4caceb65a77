"""Reads a path the same way in every key and argument."""

import os
import re
from typing import Any


def expanded(value: Any) -> Any:
    """Expands `~` in a path or a list of them. Anything else stays as it is."""
    if isinstance(value, list):
        return list(map(expanded, value))
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111  (Path drops "./")


def could_be_on_the_hub(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None
