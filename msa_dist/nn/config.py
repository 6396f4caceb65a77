"""The MSA settings of one model, and the form in which its `config.json` stores them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from typing import Any, Self

from torch import Tensor

from msa_dist.kernels import BACKENDS
from msa_dist.kernels.geometry import BLOCK_SIZES, DEFAULT_BLOCK_SIZE, has_fp8
from msa_dist.op.arguments import DEFAULT_TOPK, MAX_DIM, MAX_INDEX_DIM, MAX_TOPK, check_candidates, check_flag

FORMAT_VERSION = 2  # whose config.json also has an `attn_implementation` that transformers refuses

IndexShare = str | int | Sequence[str]


def expand_pattern(index_share: IndexShare, layers: int) -> str:
    """One letter a layer: F has an indexer, S reuses the nearest F before it, and D is dense.

    A string is repeated over the layers, a number `n` puts an indexer in every `n`-th layer, and a list
    names each layer, by its letter or as "full", "shared" or "dense".
    """
    if isinstance(index_share, int) and not isinstance(index_share, bool) and index_share > 0:
        pattern = "".join("S" if layer % index_share else "F" for layer in range(layers))
    elif isinstance(index_share, str) and len(index_share) <= layers:
        pattern = "".join(islice(cycle(index_share), layers))
    elif isinstance(index_share, list | tuple) and len(index_share) == layers:
        letters = {"full": "F", "shared": "S", "dense": "D"}
        pattern = "".join(letters.get(role, str(role)) for role in index_share)
    else:
        pattern = ""
    if len(pattern) != layers or set(pattern) - set("FSD"):
        raise ValueError(
            f"index_share is {index_share!r}; it must be a string of at most {layers} letters F, S and D, "
            f"a positive number of layers per indexer, or a list of {layers} entries"
        )
    if pattern.lstrip("D").startswith("S"):
        raise ValueError(
            f"index_share is {index_share!r}: layer {pattern.index('S')} is S, "
            "but no F layer comes before it to share from"
        )
    return pattern


@dataclass(frozen=True)
class MSAConfig:
    """`pattern` has a letter for every layer. Index sizes left None follow the layer's KV heads."""

    pattern: str
    topk: int = DEFAULT_TOPK
    block_size: int = DEFAULT_BLOCK_SIZE
    local_blocks: int = 1
    index_heads: int | None = None
    index_key_heads: int | None = None
    index_dim: int | None = None
    index_loss_weight: float = 1.0
    index_fp8: bool | None = None
    backend: str = "auto"
    index_candidates: int = 0

    def __post_init__(self) -> None:
        expand_pattern(self.pattern, len(self.pattern))
        if self.block_size not in BLOCK_SIZES:
            raise ValueError(f"block_size is {self.block_size!r}; it must be one of {BLOCK_SIZES}")
        for name, most in (("topk", MAX_TOPK), ("local_blocks", self.topk)):
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= most:
                raise ValueError(f"{name} is {value!r}; it must be an integer from 1 to {most}")
        for name in ("index_heads", "index_key_heads", "index_dim"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} is {value!r}; it must be a positive integer")
        if self.index_fp8 is not None:
            check_flag("index_fp8", self.index_fp8)
        check_candidates("index_candidates", self.index_candidates, self.topk)
        if self.backend not in ("auto", *BACKENDS):
            raise ValueError(f"backend is {self.backend!r}; it must be 'auto' or one of {BACKENDS}")
        if not self.index_loss_weight >= 0:
            raise ValueError(f"index_loss_weight is {self.index_loss_weight!r}; it must be zero or more")

    def changed(self, **changes: Any) -> Self:
        """A lower `topk` keeps the local blocks' share of it, so that the indexers still have a choice."""
        new = replace(replace(self, local_blocks=1), **changes)
        share = max(self.local_blocks * min(new.topk, self.topk) // self.topk, 1)
        return replace(new, local_blocks=changes.get("local_blocks", share))

    def selects_in_fp8(self, index_q: Tensor) -> bool:
        """Unless `index_fp8` says, wherever our kernels would round 16 bits to 8 on a GPU that has FP8."""
        if self.index_fp8 is not None:
            return self.index_fp8
        return (
            index_q.itemsize == 2 and self.backend not in ("torch", "flash_msa") and has_fp8(index_q.device)
        )

    def indexer_of(self, layer: int) -> int:
        """The F layer whose selection this F or S layer uses."""
        return self.pattern.rindex("F", 0, layer + 1)

    def served_by(self, indexer: int) -> list[int]:
        """This F layer and the S layers that share its selection."""
        following = self.pattern[indexer + 1 :].partition("F")[0]
        return [indexer, *(layer for layer, role in enumerate(following, indexer + 1) if role == "S")]

    def index_shape(self, heads: int, kv_heads: int, head_dim: int) -> tuple[int, int, int]:
        """The index heads, index key heads and index size for an attention of this shape."""
        index_heads = self.index_heads or kv_heads
        key_heads = self.index_key_heads or kv_heads
        index_dim = self.index_dim or min(head_dim, MAX_INDEX_DIM)
        if index_heads % kv_heads or heads % index_heads:
            raise ValueError(
                f"index_heads is {index_heads}; it must be a multiple of the {kv_heads} KV heads "
                f"and divide the {heads} query heads"
            )
        if index_heads % key_heads:
            raise ValueError(f"index_key_heads is {key_heads}; it must divide the {index_heads} index heads")
        for name, size, most in (("head_dim", head_dim, MAX_DIM), ("index_dim", index_dim, MAX_INDEX_DIM)):
            if size % 2 or size > most:
                raise ValueError(f"{name} is {size}; it must be even and at most {most}")
        return index_heads, key_heads, index_dim

    def with_index_share(self, index_share: IndexShare) -> Self:
        """Anything short of a letter for every layer is laid over the layers that are not dense."""
        if isinstance(index_share, Sequence) and len(index_share) == len(self.pattern):
            return replace(self, pattern=expand_pattern(index_share, len(self.pattern)))
        if isinstance(index_share, str) and set(self.pattern) == {"D"}:
            if set(index_share) == {"D"}:
                return self
            raise ValueError(
                f"index_share is {index_share!r}, but every layer is dense or has a sliding window: leave it "
                "out, or turn the window off in the model's config to make those layers sparse"
            )
        roles = iter(expand_pattern(index_share, len(self.pattern.replace("D", ""))))
        return replace(self, pattern="".join("D" if role == "D" else next(roles) for role in self.pattern))

    def to_stored(self) -> dict[str, Any]:
        """The backend and the candidates belong to a run and not to the model, so they are left out."""
        settings = asdict(self)
        del settings["backend"], settings["index_candidates"]
        if self.index_fp8 is None:
            del settings["index_fp8"]
        return {"format_version": FORMAT_VERSION, **settings}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        settings = dict(stored)
        version = settings.pop("format_version", None)
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"the model's MSA settings have format version {version!r}, and this release reads "
                f"up to version {FORMAT_VERSION}: upgrade msa-dist"
            )
        return cls(**settings)
