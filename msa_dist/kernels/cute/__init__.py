"""Hopper kernels in CuTe DSL for the stages that take most of a step. Plans and merges are Triton's."""

from msa_dist.kernels.cute.backend import CuteBackend

__all__ = ["CuteBackend"]
