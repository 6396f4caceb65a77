"""Turns a disagreement between ranks, which would hang or corrupt a transfer, into one error on all."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msa_dist.parallel.peers import Peers

_DIGEST_BYTES = 12

# Set around calls that follow from facts which the ranks have compared already. Comparing stalls the host.
already_agreed: ContextVar[bool] = ContextVar("msa_already_agreed", default=False)


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=_DIGEST_BYTES).hexdigest()


@contextmanager
def agreement(peers: Peers, facts: dict[str, object]) -> Iterator[dict[str, object]]:
    """Wraps a call's local checks, which add to `facts`. Every rank leaves it, or every rank raises."""
    try:
        yield facts
    except (ValueError, TypeError) as error:
        _compare(peers, {"error": f"{type(error).__name__}: {error}"})
        raise
    _compare(peers, {name: str(value) for name, value in facts.items()})


def _compare(peers: Peers, facts: dict[str, str]) -> None:
    if peers.size == 1 or already_agreed.get():
        return
    text = json.dumps(facts).encode()
    # One fixed size whatever the call, so that even ranks in different calls meet here.
    headers = peers.gather_bytes(bytes.fromhex(digest(text)) + len(text).to_bytes(4))
    if len(set(headers)) > 1:
        longest = max(int.from_bytes(header[_DIGEST_BYTES:]) for header in headers)
        raise ValueError(_explain([json.loads(text) for text in peers.gather_bytes(text.ljust(longest))]))


def _explain(all_facts: list[dict[str, str]]) -> str:
    names = list(dict.fromkeys(name for facts in all_facts for name in facts))
    lines = []
    for name in ["error"] if "error" in names else names:
        ranks_by_value = defaultdict(list)
        for rank, facts in enumerate(all_facts):
            ranks_by_value[facts.get(name, "none")].append(rank)
        if len(ranks_by_value) > 1:
            lines += [f"  {name} on ranks {ranks}: {value}" for value, ranks in ranks_by_value.items()]
            if name == "call":  # the other facts of different calls cannot be compared
                break
    advice = "the context-parallel ranks disagree; all must make the same call on the same layout and shapes"
    return "\n".join([advice, *lines])
