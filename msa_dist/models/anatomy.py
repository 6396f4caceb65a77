"""What the probe finds out about a model. A model's `Conversion` keeps it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

Place = int | str  # of an argument in a call: its position or its keyword

# In a decoder layer. Where a layer has only one part, `mixer` is that part, and may be an MLP.
MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp", "mixer")


def argument_at(place: Place, /, *args: Any, **kwargs: Any) -> Any:
    return args[place] if isinstance(place, int) else kwargs[place]


@dataclass(frozen=True)
class Mixer:
    """The part of a decoder layer through which tokens see each other. See `mixers.py` and `recurrent.py`."""

    name: str  # of its module, in the backbone

    attends: ClassVar[bool] = False
    recurs: ClassVar[bool] = False  # it is a convolution or a recurrence that we compute
    unpackable: ClassVar[str | None] = None  # why it cannot keep documents in a row apart, nor then shard
    unshardable: ClassVar[str | None] = None  # why a rank cannot run it on some of the tokens

    def prepare(self, module: Any, loaded_with: str) -> Callable[..., Any] | None:
        """Called once, by `convert`. Returns the wrapper for the module's forward, if it needs one."""
        return None


@dataclass(frozen=True)
class AttentionLayer(Mixer):
    """A self-attention module that the op can compute. `mixers.Attention` runs it."""

    attends = True

    number: int  # of its decoder layer
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of its scores
    hidden: Place
    tables: Place | None  # the RoPE tables; None if the layer rotates nothing
    table_channels: tuple[int, ...]  # that turn the pairs' first channels, fastest first, then their second
    normalises_heads: bool
    is_standard: bool  # computes what `standard_attention` does
    window: int | None = None  # tokens that a query sees, its own among them; such a layer is always D
    has_sinks: bool = False
    chunked: bool = False  # the window stands still: a document is cut into chunks of its size
    lender: int | None = None  # the layer whose keys and values it reads, and its indexer the index keys


@dataclass(frozen=True)
class Head:
    """The logits are `cap * tanh(scale * head(hidden) / cap)`, or without a cap `scale * head(hidden)`."""

    name: str  # of the output layer, in the model
    scale: float
    cap: float | None
    settings: dict[str, Any] = field(compare=False)  # `logit_settings`, as they were


def logit_settings(model: Any) -> dict[str, Any]:
    """The numbers on a model and its config from which a family takes its logits' scale or cap."""
    holders = {"model": model, "config": model.config.get_text_config()}
    return {
        f"{holder}.{name}": value
        for holder, attributes in holders.items()
        for name, value in vars(attributes).items()
        if type(value) in (int, float) and any(word in name for word in ("logit", "lm_head", "multiplier"))
    }


def router_loss_weight(model: Any) -> float:
    from_config = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    return getattr(model, "router_aux_loss_coef", from_config)


@dataclass(frozen=True)
class Anatomy:
    backbone: str  # its name in the model
    nested: bool  # in a multimodal model, as its text tower
    towers: tuple[str, ...]  # the names in the model of the vision towers that encode each frame by itself
    keywords: frozenset[str]  # that any of the model's forwards names
    stack: str  # the name of the decoder layers' list in the backbone
    depth: int
    mixers: tuple[Mixer, ...]
    plain_norms: tuple[str, ...]
    closing_modules: tuple[str, ...]  # in each decoder layer, the name of the last with weights that runs
    mlps: tuple[tuple[str, ...], ...]  # in each decoder layer, the names of its MLPs and blocks of experts
    tuple_mlps: tuple[int, ...]  # the layers whose MLP also returns its router's scores
    position_limit: str | None  # why tokens cannot be moved about together with their `position_ids`
    absolute_positions: bool
    has_head: bool
    head: Head | None  # None if the logits are any other function of the hidden state
    plain_loss: bool  # next-token cross-entropy, plus perhaps the routers' weighted loss
    loss_type: str | None  # by which transformers chose that loss

    @cached_property
    def layers(self) -> tuple[AttentionLayer, ...]:
        return tuple(mixer for mixer in self.mixers if isinstance(mixer, AttentionLayer))

    @cached_property
    def recurrences(self) -> tuple[Any, ...]:
        return tuple(mixer for mixer in self.mixers if mixer.recurs)

    @property
    def unpackable(self) -> str | None:
        """Why documents cannot share a row."""
        return next(filter(None, (self.position_limit, *(x.unpackable for x in self.mixers))), None)

    @property
    def unshardable(self) -> str | None:
        """Why the model cannot run under context parallelism."""
        return next(filter(None, (self.unpackable, *(x.unshardable for x in self.mixers))), None)

    @property
    def norm_after_mlp(self) -> list[int]:
        """The layers that go on after their MLP, whose result a recomputation then needs."""
        return [n for n, name in enumerate(self.closing_modules) if name.partition(".")[0] not in MLP_NAMES]

    @property
    def closes_with_norm(self) -> bool:
        return bool(self.norm_after_mlp)

    @property
    def full_layers(self) -> list[AttentionLayer]:
        """Those that may be sparse."""
        return [layer for layer in self.layers if layer.window is None]

    @property
    def windows(self) -> set[int]:
        return {layer.window for layer in self.layers if layer.window is not None}

    @property
    def lenders(self) -> dict[int, int]:
        """For each layer that borrows keys, the layer that makes them."""
        return {layer.number: layer.lender for layer in self.layers if layer.lender is not None}

    def check_backend(self, backend: str) -> None:
        if backend == "flash_msa" and (self.windows or any(layer.has_sinks for layer in self.layers)):
            raise ValueError(
                "backend='flash_msa' has neither sliding windows nor sinks, and the model needs them: "
                "use backend='auto'"
            )

    def check_pattern(self, pattern: str) -> None:
        if len(pattern) != self.depth:
            raise ValueError(f"config.msa describes {len(pattern)} layers; the model has {self.depth}")
        full = [layer.number for layer in self.full_layers]
        for number, role in enumerate(pattern):
            if role != "D" and number not in full:
                raise ValueError(
                    f"index_share makes layer {number} {role}, but only the layers {full} have full "
                    "attention: give the others D, or give a shorter pattern, which is laid over those"
                )
        for number, lender in self.lenders.items():
            if pattern[number] == "F" and pattern[lender] == "D":
                raise ValueError(
                    f"index_share makes layer {number} F, but it borrows its keys and index keys from layer "
                    f"{lender}, which is D: make that one sparse too"
                )
