"""The Triton backend, for any GPU from the A100 on."""

from msa_dist.kernels.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
