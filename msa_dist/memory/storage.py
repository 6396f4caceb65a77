"""Where a tensor waits for the backward: on its device, or in pinned host memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# torch rounds pinned memory up to a power of two, and reuses a block only for its own size.
PIECE_BYTES = 64 << 20


def _host_buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(PIECE_BYTES)


class OnDevice:
    """A tensor that stays where it is."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    def release_original(self) -> None:
        """Called when the forward is done with the tensor."""

    def is_intact(self) -> bool:
        """False if the model went on to change the tensor in place."""
        return self._tensor._version == self._version

    def prefetch(self) -> None:
        """Called a little ahead of `take`."""

    def take(self) -> Tensor:
        return self._tensor.detach()


class OnHost:
    """The same for a tensor that is copied to the host and back, on a stream of its own."""

    def __init__(self, tensor: Tensor) -> None:
        self._fetched: Tensor | None = None
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._streams: Any = torch.get_device_module(tensor.device)
        self._original: Tensor | None = tensor.detach().contiguous()
        self._version, self._intact = self._original._version, True
        self._host = tuple(_host_buffer(len(piece), tensor.device) for piece in _pieces(self._original))
        self._copy(self._host, _pieces(self._original))

    def _copy(self, targets: tuple[Tensor, ...], sources: tuple[Tensor, ...]) -> None:
        stream = _copy_stream(self._device)
        stream.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        self._streams.current_stream(self._device).wait_event(self._copied)

    def release_original(self) -> None:
        if self._original is not None:
            self._wait()  # unlike `record_stream`, this frees the memory at once for a host that runs ahead
            self._intact, self._original = self._original._version == self._version, None

    def is_intact(self) -> bool:
        return self._intact

    def prefetch(self) -> None:
        if self._fetched is None:
            self._fetched = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._copy(_pieces(self._fetched), self._host)

    def take(self) -> Tensor:
        self.prefetch()
        self._wait()
        tensor, self._fetched = self._fetched, None
        assert tensor is not None
        return tensor

    def __del__(self) -> None:
        if self._fetched is not None:
            self._wait()  # before the allocator hands out memory that is still being written


Stored = OnDevice | OnHost
Storage = type[OnDevice] | type[OnHost]


def offload(tensor: Tensor) -> Callable[[], Tensor]:
    """Copies a tensor that will not change to the host, and returns the function that fetches it."""
    stored = OnHost(tensor)
    stored.release_original()
    return stored.take
