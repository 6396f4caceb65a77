"""Kernels for one device. Nothing here knows of torch.distributed."""

import importlib
import importlib.util
from typing import cast

from torch import device as Device

from msa_dist.kernels.backend import Backend

BACKENDS = ("torch", "triton")


def load_backend(name: str, device: Device) -> Backend:
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"backend is {name!r}; it must be 'auto' or one of {BACKENDS}")
    if name == "auto":
        name = "triton" if device.type == "cuda" else "torch"
    if name == "triton" and importlib.util.find_spec("triton") is None:
        raise ImportError(
            "the Triton kernels need Triton: install msa-dist's 'triton' extra, "
            "or pass backend='torch' for the slow blockwise backend"
        )
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
