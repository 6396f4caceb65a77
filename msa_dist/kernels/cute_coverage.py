"""The shapes that the CuTe kernels take. The planner asks too, so this needs no CuTe DSL and no GPU."""

from collections.abc import Sequence

_COVERED: dict[str, tuple[str, Sequence[int]]] = {
    "head_dim": ("the head size", (64, 128, 256)),
    "index_dim": ("the index head size", (32, 64, 128, 256)),
    "block_size": ("block_size", (128,)),
    "topk": ("topk", range(1, 65)),
    # Fewer heads would need more registers for the teacher than the backward has left.
    "group": ("the number of query heads for each index head", range(3, 65)),
}
# With fewer heads, a warp group's rows are too many queries to agree on their blocks.
SHARING_GROUPS = range(12, 65)


def shares_tiles(group: int, block_size: int, in_parts: bool) -> bool:
    """A ring brings a tile's blocks on different hops, so it keeps to tasks."""
    return group in SHARING_GROUPS and block_size in _COVERED["block_size"][1] and not in_parts


def cute_objection(**sizes: int) -> str | None:
    """Why the kernels do not take these sizes, or None."""
    for name, size in sizes.items():
        subject, allowed = _COVERED[name]
        if size not in allowed:
            needed = (
                f"{allowed[0]} to {allowed[-1]}"
                if isinstance(allowed, range)
                else " or ".join(map(str, allowed))
            )
            return f"{subject} is {size}, but backend='cute' needs {needed}"
    return None
