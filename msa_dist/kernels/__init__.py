"""Kernels for one device. Nothing here knows of torch.distributed."""

import importlib
import importlib.util
from typing import cast

from torch import device as Device

from msa_dist.kernels.backend import Backend

BACKENDS = ("torch", "triton", "cute", "flash_msa")


def load_backend(name: str, device: Device) -> Backend:
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"backend is {name!r}; it must be 'auto' or one of {BACKENDS}")
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return cast(Backend, importlib.import_module("msa_dist.kernels.torch"))
    if importlib.util.find_spec("triton") is None:
        raise ImportError(
            "the GPU kernels need Triton: install msa-dist's 'triton' extra, "
            "or pass backend='torch' for the slow blockwise backend"
        )
    if name == "flash_msa":
        return cast(Backend, importlib.import_module("msa_dist.kernels.flash_msa"))
    from msa_dist.kernels.triton import TritonBackend

    return TritonBackend()
