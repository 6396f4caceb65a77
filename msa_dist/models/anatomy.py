"""What the probe finds out about a model. A converted backbone keeps it, as `msa_anatomy`."""

from dataclasses import dataclass

Place = int | str  # of an argument in a call: its position or its keyword


@dataclass(frozen=True)
class AttentionLayer:
    """A self-attention module that the op can compute."""

    name: str  # in the backbone
    number: int  # of its decoder layer
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of its scores
    hidden: Place
    tables: Place | None  # the RoPE tables; None if the layer rotates nothing
    table_channels: tuple[int, ...]  # that turn the pairs' first channels, fastest first, then their second
    normalises_heads: bool
    plain_rope: bool  # rotates by a function that ours can stand in for
    window: int | None = None  # tokens that a query sees, its own among them; such a layer is always D
    has_sinks: bool = False


@dataclass(frozen=True)
class Head:
    """The logits are `cap * tanh(scale * head(hidden) / cap)`, or without a cap `scale * head(hidden)`."""

    name: str  # of the output layer, in the model
    scale: float
    cap: float | None


@dataclass(frozen=True)
class Anatomy:
    backbone: str  # its name in the model
    nested: bool  # in a multimodal model, as its text tower
    keywords: frozenset[str]  # that any of the model's forwards names
    stack: str  # the name of the decoder layers' list in the backbone
    depth: int
    layers: tuple[AttentionLayer, ...]
    native: tuple[str, ...]  # attention modules that stay as they are
    plain_norms: tuple[str, ...]
    closing_modules: tuple[str, ...]  # in each decoder layer, the name of the last with weights that runs
    unpackable: str | None  # why documents cannot share a row
    unshardable: str | None  # why a rank cannot run on some of the tokens
    absolute_positions: bool
    has_head: bool
    head: Head | None  # None if the logits are any other function of the hidden state
    plain_loss: bool  # next-token cross-entropy, plus perhaps the routers' weighted loss

    @property
    def closes_with_norm(self) -> bool:
        """Whether some layer goes on after its MLP, whose result a recomputation then needs."""
        return any(name.partition(".")[0] not in ("mlp", "feed_forward") for name in self.closing_modules)

    @property
    def full_layers(self) -> list[AttentionLayer]:
        """Those that may be sparse."""
        return [layer for layer in self.layers if layer.window is None]

    @property
    def windows(self) -> set[int]:
        return {layer.window for layer in self.layers if layer.window is not None}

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
