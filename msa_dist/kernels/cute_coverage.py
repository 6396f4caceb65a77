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
# backend="auto" keeps to what has passed the tests on a GPU. Remove an entry once its other sizes have too.
_RUN_ON_A_GPU: dict[str, Sequence[int]] = {"head_dim": (128,), "index_dim": (128,), "topk": range(1, 17)}


def cute_objection(named: bool, **sizes: int) -> str | None:
    """Why the kernels do not take these sizes, or None. `named` is for backend="cute", as against "auto"."""
    for name, size in sizes.items():
        subject, allowed = _COVERED[name]
        if not named:
            allowed = _RUN_ON_A_GPU.get(name, allowed)
        if size not in allowed:
            needed = (
                f"{allowed[0]} to {allowed[-1]}"
                if isinstance(allowed, range)
                else " or ".join(map(str, allowed))
            )
            return f"{subject} is {size}, but backend='cute' needs {needed}"
    return None
