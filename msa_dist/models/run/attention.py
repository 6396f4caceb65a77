"""The attention function and the mask function that a converted model registers with transformers."""

import sys
from collections.abc import Collection, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from msa_dist.models.run.forward_pass import KEYWORD, current_pass
from msa_dist.models.run.interface import HARMLESS_KEYWORDS
from msa_dist.models.transformers_internals import attention_of
from msa_dist.nn.packing import Packing
from msa_dist.nn.user_code import package_of

IMPLEMENTATION = "msa"
SINKS = "s_aux"
ATTEND = "msa_attend"  # the keyword by which a converted layer's mixer passes its `_attend`

_FEATURES = {
    "softcap": "soft-capping of attention scores",
    "position_bias": "a bias on attention scores",
    "indices": "sparse attention of its own",
    "block_indices": "sparse attention of its own",
}


class MaskRequest:
    """What a layer gets as its `attention_mask`: a note of which mask the family asked transformers for.

    It is built only for transformers' own attention.
    """

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        # Every family hands its mask down to the attention, and a few hand down no other keyword.
        self.forward_pass = current_pass.get()
        self._allows = arguments["mask_function"]  # (row, head, query, key), element by element
        self.padding: Tensor | None = arguments.get("attention_mask")
        self.window: int | None = arguments.get("local_size")
        self._built: dict[str, Any] = {}
        self.is_plain = self._allows is masking_utils.causal_mask_function
        self._checked: list[Set[int | None]] = []

    def contiguous(self) -> "MaskRequest":
        """`generate` calls this on a mask that it has made ahead of the model."""
        return self

    def __getitem__(self, slices: Any) -> "MaskRequest":
        """A family may slice its mask to the queries that go on, and those must be all."""
        if not isinstance(slices, tuple) or any(x not in (slice(None), slice(0, None)) for x in slices):
            raise TypeError("MSA's attention mask cannot be indexed")
        return self

    def build(self, implementation: str, packing: Packing | None = None) -> Any:
        """The mask as `implementation` takes it, which also keeps packed documents apart."""
        if implementation not in self._built:
            arguments = dict(self._arguments)
            if packing is not None and not packing.one_document_a_row:
                apart = masking_utils.packed_sequence_mask_function(packing.first_columns())
                arguments["mask_function"] = masking_utils.and_masks(self._allows, apart)
                arguments["allow_is_causal_skip"] = False
            builder = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)
            self._built[implementation] = None if builder is None else builder(**arguments)
        return self._built[implementation]

    def _allowed(self, queries: Tensor, keys: Tensor) -> Tensor:
        rows = torch.arange(len(queries), device=queries.device)[:, None].expand_as(queries)
        return self._allows(rows, torch.zeros_like(rows), queries, keys).expand_as(queries)

    def has_padding_of(self, packing: Packing | None) -> bool:
        """Whether it hides as many tokens as the pass leaves out. It waits for the device."""
        if packing is None:
            return True
        hidden = 0 if self.padding is None else int((self.padding == 0).sum())
        return hidden == packing.shape[0] * packing.shape[1] - packing.positions.numel()

    def is_chunked(self) -> bool:
        """Whether the window stands still, so that the first token of a chunk sees no earlier one."""
        chunk = getattr(self._arguments.get("config"), "attention_chunk_size", None)
        return self.window is not None and self.window == chunk

    def is_the_window(self) -> bool:
        """Whether a query sees exactly its window or its chunk so far, however few tokens the call has."""
        if (window := self.window) is None:
            return False
        # On the host, where an index beyond a table raises and does not abort the device.
        queries = torch.tensor([0, window - 1, window, window + 1, 2 * window, 3 * window - 1])
        queries, keys = torch.cartesian_prod(queries, torch.arange(3 * window + 1)).T[:, None]
        oldest = queries // window * window if self.is_chunked() else queries - window + 1
        try:
            return torch.equal(self._allowed(queries, keys), (keys <= queries) & (keys >= oldest))
        except (IndexError, RuntimeError):  # it looks the call's own tokens up
            return False

    def check_causal(self, packing: Packing | None, windows: Set[int | None]) -> None:
        """Raises unless each token sees its document so far, within one of `windows`, and nothing later.

        The function decides, since a family that composes a mask may not state its window.
        """
        if windows in self._checked or (self.is_plain and None in windows):
            return
        rows, length, past = (self._arguments[name] for name in ("batch_size", "q_length", "q_offset"))
        queries = (torch.arange(length, device=self._arguments["device"]) + past).expand(rows, -1)
        if self._allowed(queries[:, :-1], queries[:, 1:]).any():
            raise ValueError(
                "the model asks for bidirectional attention, over all tokens or over those of an image or "
                "a prefix; MSA is causal"
            )
        # transformers counts chunks from the start of the row, and the op from that of each document.
        whole = packing is not None and packing.cu_seqlens is not None and not self.is_chunked()
        if whole and not any(self._reaches(packing, queries, window) for window in windows):
            raise ValueError(
                "the model's attention mask hides earlier tokens, which MSA would attend to, or has another "
                "window than at its conversion"
            )
        self._checked.append(windows)

    def _reaches(self, packing: Any, queries: Tensor, window: int | None) -> bool:
        """Whether each token sees the oldest one that it should, and none before it in its document."""
        first = packing.first_columns().to(queries.device)
        oldest = first if window is None else first.maximum(queries - window + 1)
        too_far = (oldest > first) & self._allowed(queries, (oldest - 1).clamp(min=0))
        return bool(packing.pack(self._allowed(queries, oldest) & ~too_far).all())


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, tokens, dim]` after RoPE, and returns `[batch, tokens, heads, dim]`."""
    in_a_pass = keywords.pop(KEYWORD, None) is not None
    if (of_mixer := keywords.pop(ATTEND, None)) is not None:
        return of_mixer(module, query, key, value, attention_mask, keywords)
    if in_a_pass and getattr(module, "is_causal", False):
        raise RuntimeError(
            f"a {type(module).__name__} was added, replaced or patched after convert, and would run dense: "
            "let a patched forward call the forward that was there, and change modules before convert"
        )
    # Cross-attention, or a dense model that was built from a converted one's config.
    return attend_densely(module, query, key, value, attention_mask, keywords)


def attend_densely(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """With transformers' own attention."""
    implementation = "sdpa" if keywords.keys().isdisjoint({*_FEATURES, SINKS}) else "eager"
    mask = mask.build(implementation) if isinstance(mask, MaskRequest) else mask
    function = ALL_ATTENTION_FUNCTIONS.get(implementation) or eager_attention(module)
    return function(module, query, key, value, mask, **keywords)


def eager_attention(module: nn.Module) -> Any:
    """The definition of this layer's attention, which stands in the file of its class."""
    files = (sys.modules.get(cls.__module__) for cls in type(module).__mro__)
    return next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)


def check_implementation(config: Any) -> None:
    """Raises if the model is set to an attention function of the user's, which MSA would replace."""
    function = ALL_ATTENTION_FUNCTIONS.get(name := attention_of(config))
    if function is not None and package_of(function) not in ("transformers", "msa_dist"):
        raise ValueError(
            f"the model's attn_implementation {name!r} is a function of your own, and MSA would run in its "
            "place: set it to 'sdpa'"
        )


def check_keywords(keywords: Mapping[str, Any], passed_down: Collection[str] = ()) -> None:
    """Raises if the layer asks its attention function for anything that the op does not compute."""
    if dropout := keywords.get("dropout"):
        raise ValueError(
            f"attention_dropout is {dropout}; MSA has no attention dropout: load the model with "
            "attention_dropout=0.0, or whatever its config calls that"
        )
    if keywords.get("is_causal") is False:
        raise ValueError("the model asks for is_causal=False; MSA is causal")
    understood = {"dropout", "scaling", "sliding_window", SINKS, *HARMLESS_KEYWORDS, *passed_down}
    for name, value in keywords.items():
        if name not in understood and value is not None and value is not False:
            feature = _FEATURES.get(name, "a feature that msa_dist does not know")
            raise ValueError(f"the model's attention has {feature} ({name}), which MSA does not compute")


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, MaskRequest)
