"""transformers asks a registered function for each kind of mask. Ours builds none, and notes the request."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from msa_dist.models.run.forward_pass import current_pass
from msa_dist.nn.packing import Packing


class MaskRequest:
    """What a layer gets as its `attention_mask`. It is built only for transformers' own attention."""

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

    def slides(self) -> bool:
        """Whether a query sees exactly its last `window` tokens, however few the call itself has."""
        if (window := self.window) is None:
            return False
        # On the host, where an index beyond a table raises and does not abort the device.
        queries = torch.tensor([0, window - 1, window, window + 1, 2 * window, 3 * window - 1])
        queries, keys = torch.cartesian_prod(queries, torch.arange(3 * window + 1)).T[:, None]
        try:
            return torch.equal(self._allowed(queries, keys), (keys <= queries) & (keys > queries - window))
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
        whole = packing is not None and packing.cu_seqlens is not None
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
