"""What the published kernels cannot do, or would do differently from the definition."""

import math
from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.flash_msa import published
from msa_dist.kernels.geometry import Documents, Placement

BLOCK_SIZE = 128
_DIM = 128
_MAX_TOPK = 32
_GROUPS = (1, 2, 4, 8, 16, 32)
_CAPABILITIES = (9, 10)  # Hopper and Blackwell
_OFFSETS = 2**31


def _refuse(given: str, needed: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"{given}, but backend='flash_msa' needs {needed}; use backend='auto'")


def check(name: str, tensor: Tensor) -> None:
    published.load()
    if not tensor.is_cuda or torch.cuda.get_device_capability(tensor.device)[0] not in _CAPABILITIES:
        device = torch.cuda.get_device_name(tensor.device) if tensor.is_cuda else tensor.device
        _refuse(f"{name} is on {device}", "a Hopper or Blackwell GPU")
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        _refuse(f"{name} is {tensor.dtype}", "bfloat16 or float16", TypeError)


def check_features(**features: object) -> None:
    for name, value in features.items():
        if value is not None:
            _refuse(f"{name} is given", "it left out")


def check_tensors(tensors: Mapping[str, Tensor], softmax_scale: float, index_scale: float) -> None:
    """One kernel computes all the gradients, with one dtype, head size and scale."""
    q = tensors["q"]
    for name, tensor in tensors.items():
        if tensor.shape[-1] != _DIM:
            _refuse(f"{name} has head size {tensor.shape[-1]}", str(_DIM))
        if tensor.dtype != q.dtype:
            _refuse(f"{name} is {tensor.dtype} and q {q.dtype}", "one dtype", TypeError)
    if "index_q" in tensors and not math.isclose(index_scale, softmax_scale):
        _refuse(f"index_scale is {index_scale} and softmax_scale {softmax_scale}", "them equal")
    if torch.are_deterministic_algorithms_enabled():
        _refuse("deterministic algorithms are on", "atomic sums, whose order varies")


def check_work(documents: Documents, heads: Heads, topk: int | None, degree: int, head_degree: int) -> None:
    """`topk` None is dense attention."""
    if head_degree != degree:
        _refuse("layout spreads the keys of a head over ranks", "whole sequences, as under strategy 'heads'")
    if documents.block_size != BLOCK_SIZE:
        _refuse(f"block_size is {documents.block_size}", str(BLOCK_SIZE))
    lengths = documents.lengths[documents.lengths > 0].unique()
    if len(lengths) > 1 or lengths[0] % BLOCK_SIZE:
        _refuse(
            f"q, with any cu_seqlens, has sequences of lengths {lengths[:8].tolist()}",
            f"one length that is a multiple of {BLOCK_SIZE}",
        )
    if topk is not None and topk > _MAX_TOPK:
        _refuse(f"topk is {topk}", f"at most {_MAX_TOPK}")
    if heads.group not in _GROUPS:
        _refuse(f"q has {heads.group} heads for each index head", f"one of {_GROUPS}")
    numbers = documents.tokens * heads.query * _DIM // degree
    if numbers > _OFFSETS:
        _refuse(f"q has {numbers} numbers on one device", "at most 2^31")
    edges = documents.tokens * heads.index_heads * (topk or int(lengths[0]) // BLOCK_SIZE) // degree
    if edges >= _OFFSETS:
        _refuse(f"q has {edges} pairs of a query and a key block on one device", "fewer than 2^31")


def check_selection(indices: Tensor, queries: Placement) -> None:
    """The forward attends to the own block whether or not it is selected, and the backward only if it is."""
    own_place = (queries.own_block - queries.first_block)[:, None, None]
    if not ((indices == own_place).any(-1) | (queries.own_block < 0)[:, None]).all():
        _refuse("selection leaves out a token's own block", "it in every token's selection")
