"""Kernels for one device. Nothing here knows of torch.distributed."""

import importlib
import importlib.util
from typing import cast

# Not `import torch`: the subpackage of that name would replace it here.
from torch import device as Device

from msa_dist.kernels.backend import Backend
from msa_dist.kernels.geometry import compute_capability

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
        from msa_dist.kernels.flash_msa import FlashMsaBackend

        return cast(Backend, FlashMsaBackend(load_backend("auto", device)))
    has_cute = importlib.util.find_spec("cutlass") is not None
    if name == "cute" and not has_cute:
        raise ImportError("backend='cute' needs CuTe DSL: install msa-dist's 'cute' extra")
    if name == "cute" or (name == "auto" and has_cute and compute_capability(device) == (9, 0)):
        from msa_dist.kernels.cute import CuteBackend

        return CuteBackend(strict=name == "cute")
    from msa_dist.kernels.triton import TritonBackend

    return TritonBackend()
