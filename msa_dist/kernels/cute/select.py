"""Selection. Some warp groups keep 64 queries each in registers and share one stream of key blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute
from torch import Tensor

from msa_dist.kernels.cute import launch, mma, pipeline, ptx
from msa_dist.kernels.cute.launch import Strided
from msa_dist.kernels.cute.pipeline import BLOCK, REGISTERS, Pipeline
from msa_dist.kernels.geometry import Placement, concatenated_ranges, exclusive_cumsum, upload
from msa_dist.kernels.triton.select import EMPTY_SLOT, LOWEST_SCORE, SelectionInputs

_SPARE_REGISTERS = 16  # for addresses, counters and the ranking


@dataclass(frozen=True)
class Shape:
    dtype: Any
    dim: int
    heads: int
    key_heads: int
    topk: int
    local_blocks: int

    @property
    def fp8(self) -> bool:
        return self.dtype.width == 8

    @property
    def slots(self) -> int:
        """Of a row, in each of the four threads that share it."""
        return max(4, -(-self.topk // 4))

    @property
    def readers(self) -> int:
        """As many as registers allow: each more spares reading the keys from L2."""
        held = self.row_bytes // 8 + BLOCK // 2 + 4 * self.slots  # queries, scores and the best so far
        return max(readers for readers, (_, limit) in REGISTERS.items() if held + _SPARE_REGISTERS <= limit)

    @property
    def row_bytes(self) -> int:
        return self.dim * self.dtype.width // 8

    @property
    def keys(self) -> Pipeline:
        stages = 6 if self.row_bytes <= 256 else 3
        return Pipeline(1024, BLOCK * max(self.row_bytes, mma.SLAB_BYTES), stages, barriers=0)

    @property
    def shared_bytes(self) -> int:
        return self.keys.end


class Arguments(NamedTuple):
    index_q: Strided
    index_k: Strided
    block_scales: Int64
    table: Int64
    indices: Int64


class _Best(NamedTuple):
    """`[2, slots]`, for a thread's two rows. Scores descend through the four threads that share a row."""

    scores: Any
    blocks: Any


def _program(shape: Shape, arguments: Arguments) -> tuple[Int64, Int32, Int32]:
    """Its table entry, its key head, and the blocks to score for its first warp group, which has the most."""
    # One key head after another, so that the programs that run together find their keys in L2.
    per_head, _ = ptx.divide(cute.arch.grid_dim()[0], shape.key_heads)
    key_head, number = ptx.divide(cute.arch.block_idx()[0], per_head)
    entry = ptx.element(arguments.table, number, 4 * (2 + 4 * shape.readers))
    return entry, key_head, cute.arch.make_warp_uniform(ptx.load(entry, 20)) + (1 - shape.local_blocks)


def _locate_rows(shape: Shape, entry: Int64, key_head: Int32, lane: mma.Lane) -> list[tuple[Any, Any, Any]]:
    """The query row, index head and liveness of this thread's two rows."""
    group = shape.heads // shape.key_heads
    first_row, pairs, first_pair = (ptx.load(entry, 4 * column) for column in range(3))
    located = []
    for half in range(2):
        pair = first_pair + lane.row + 8 * half
        token, member = ptx.divide(ptx.choose(pair < pairs, pair, 0), group)
        located.append((first_row + token, key_head * group + member, pair < pairs))
    return located


def _load_queries(
    shape: Shape, arguments: Arguments, rows: list[tuple[Any, Any, Any]], lane: mma.Lane
) -> Any:
    starts = [ptx.element(arguments.index_q.address(row, head), lane.column, 2) for row, head, _ in rows]
    return mma.registers(
        shape.dtype, [ptx.load(start, offset) for offset in range(0, shape.row_bytes, 16) for start in starts]
    )


def _start_best(shape: Shape, place: Int32, lane: mma.Lane) -> _Best:
    """The local blocks, and the slots that a smaller topk leaves over, stay in front with infinite scores."""
    best = _Best(
        cute.make_rmem_tensor((2, shape.slots), Float32), cute.make_rmem_tensor((2, shape.slots), Int32)
    )
    for half, number in product(range(2), range(shape.slots)):
        slot = (lane.column >> 1) * shape.slots + number
        local = (slot < shape.local_blocks) & (slot <= place)
        best.blocks[half, number] = ptx.choose(local, place - slot, EMPTY_SLOT.value)
        fixed = slot < 4 * shape.slots - shape.topk + shape.local_blocks
        best.scores[half, number] = ptx.choose(fixed, Float32(Float32.inf), -Float32.inf)
    return best


def _admit(shape: Shape, best: _Best, scores: list[Float32], block: Int32, lane: mma.Lane) -> None:
    """Inserts behind every equal score, so that ties go to the lower block."""
    for half, score in enumerate(scores):
        ahead_score, ahead_block = (
            cute.arch.shuffle_sync_up(field[half, shape.slots - 1], 1, mask_and_clamp=0) for field in best
        )
        ahead_score = ptx.choose(lane.column == 0, Float32(Float32.inf), ahead_score)
        for number in range(shape.slots):
            old_score, old_block = best.scores[half, number], best.blocks[half, number]
            arriving = ptx.choose(score > ahead_score, ahead_block, block)
            best.blocks[half, number] = ptx.choose(score > old_score, arriving, old_block)
            best.scores[half, number] = cute.arch.fmax(old_score, cute.arch.fmin(score, ahead_score))
            ahead_score, ahead_block = old_score, old_block


@cute.jit
def _consider(
    shape: cutlass.Constexpr,
    best: _Best,
    peaks: Any,
    scale: Any,
    block: Int32,
    eligible: Boolean,
    lane: mma.Lane,
) -> None:
    """`peaks` are this thread's own maxima of the block, for its two rows."""
    # A NaN or -inf still fills an empty slot, so that every query gets its full count of blocks.
    first = cute.arch.fmax(ptx.reduce_row(cute.arch.fmax, [peaks[0]]) * scale, LOWEST_SCORE.value)
    second = cute.arch.fmax(ptx.reduce_row(cute.arch.fmax, [peaks[1]]) * scale, LOWEST_SCORE.value)
    improves = (first > best.scores[0, shape.slots - 1]) | (second > best.scores[1, shape.slots - 1])
    # Far into a document, most blocks improve on none of a warp's sixteen rows.
    if cute.arch.vote_any_sync(improves & eligible):
        _admit(shape, best, [first, second], block, lane)


def _reduce_rows(reduce: Callable[[list[Float32]], Float32], scores: Any, peaks: Any) -> None:
    for half in range(2):
        peaks[half] = reduce([scores[entry] for entry in mma.row_entries(BLOCK, half)])


def _negatives_count(shape: Shape, best: _Best) -> Boolean | bool:
    """Whether a negative score could still be chosen. In bf16 the faster maximum gains nothing."""
    lowest = cute.arch.fmin(best.scores[0, shape.slots - 1], best.scores[1, shape.slots - 1])
    return cute.arch.vote_any_sync(lowest < 0) if shape.fp8 else True


@cute.jit
def _find_peaks(scores: Any, peaks: Any, negatives_count: Boolean) -> None:
    if negatives_count:
        _reduce_rows(partial(ptx.reduce, cute.arch.fmax), scores, peaks)
    else:
        _reduce_rows(ptx.largest_unless_negative, scores, peaks)


def _store_ascending(
    shape: Shape, arguments: Arguments, rows: list[tuple[Any, Any, Any]], best: _Best
) -> None:
    for half, (row, head, live) in enumerate(rows):
        own = [best.blocks[half, number] for number in range(shape.slots)]
        every = own + [
            cute.arch.shuffle_sync_bfly(block, distance) for distance in (1, 2, 3) for block in own
        ]
        address = ptx.element(
            ptx.element(arguments.indices, row, 4 * shape.heads * shape.topk), head * shape.topk
        )
        for block in own:
            rank = sum(Int32(other < block) for other in every)
            ptx.store(ptx.element(address, rank), 0, [block], live & (block < EMPTY_SLOT.value))


@cute.jit
def _compute(
    shape: cutlass.Constexpr, memory: Int32, arguments: Arguments, reader: Int32, lane: mma.Lane
) -> None:
    entry, key_head, blocks = _program(shape, arguments)
    scales = ptx.element(arguments.block_scales, ptx.load(entry, 4) * shape.key_heads + key_head)
    own_entry = ptx.element(entry + 8, reader, 16)
    place = cute.arch.make_warp_uniform(ptx.load(own_entry, 12))
    q = _load_queries(shape, arguments, _locate_rows(shape, own_entry, key_head, lane), lane)
    best = _start_best(shape, place, lane)
    candidates = place + (1 - shape.local_blocks)
    peaks, scale = cute.make_rmem_tensor(2, Float32), Float32(1.0)
    peaks.fill(0.0)
    for block in cutlass.range(blocks, unroll=1):
        scores = mma.accumulator(BLOCK)
        mma.start_product(
            scores, q, mma.shared(shape.dtype, shape.keys.wait_full(memory, block), BLOCK, shape.dim)
        )
        # The block before is ranked while the tensor cores score this one.
        _consider(shape, best, peaks, scale, block - 1, (block > 0) & (block <= candidates), lane)
        if cutlass.const_expr(shape.fp8):
            scale = ptx.load(ptx.element(scales, block, 4 * shape.key_heads), dtype=Float32)
        negatives_count = _negatives_count(shape, best)
        mma.finish_products()
        shape.keys.release(memory, block, lane)
        _find_peaks(scores, peaks, negatives_count)
    _consider(shape, best, peaks, scale, blocks - 1, (blocks > 0) & (blocks <= candidates), lane)
    _store_ascending(shape, arguments, _locate_rows(shape, own_entry, key_head, lane), best)


@cute.jit
def _load(shape: cutlass.Constexpr, memory: Int32, arguments: Arguments, thread: Int32) -> None:
    entry, key_head, blocks = _program(shape, arguments)
    first_token, index_k = ptx.load(entry), arguments.index_k
    for block in cutlass.range(blocks, unroll=1):
        source = index_k.address(first_token + block * BLOCK, key_head)
        pipeline.copy_block(
            shape.keys.wait_empty(memory, block), source, index_k.row_bytes, None, thread, shape.row_bytes
        )
        ptx.arrive_when_copied(shape.keys.full(memory, block))
    ptx.finish_copies()


@cute.kernel
def select_kernel(shape: cutlass.Constexpr, arguments: Arguments) -> None:
    memory, warp_group, thread = pipeline.enter()
    if (warp_group | thread) == 0:
        shape.keys.init(memory, ptx.WARP_GROUP, 4 * shape.readers)
    cute.arch.sync_threads()
    if warp_group == 0:
        cute.arch.setmaxregister_decrease(REGISTERS[shape.readers][0])
        _load(shape, memory, arguments, thread)
    else:
        cute.arch.setmaxregister_increase(REGISTERS[shape.readers][1])
        _compute(shape, memory, arguments, warp_group - 1, mma.lane_of(thread))


def program_table(queries: Placement, group: int, readers: int) -> Tensor:
    """Longest first: a document's first token and block, then `readers` of its tiles, the latest first.

    A tile is its block's first row, the block's (token, head) pairs, its first pair and the block's place.
    """
    documents, held = queries.documents, queries.held.flip(0)
    pairs = documents.block_length * group
    counts = (pairs[held] + mma.ROWS - 1) // mma.ROWS
    block = held.repeat_interleave(counts)
    first_pair = concatenated_ranges(torch.zeros_like(counts), counts, len(block)) * mma.ROWS
    _, tiles = documents.block_document[block].unique_consecutive(return_counts=True)
    programs = (tiles + readers - 1) // readers
    seats = concatenated_ranges(exclusive_cumsum(programs) * readers, tiles, len(block))

    place = documents.block_place[block]
    seated = torch.zeros(int(programs.sum()) * readers, 4, dtype=torch.int64, device="cpu")
    seated[seats] = torch.stack([queries.start[block], pairs[block], first_pair, place], dim=1)
    first_block = (block - place)[seats % readers == 0]
    document = torch.stack([documents.block_start[first_block], first_block], dim=1)
    table = torch.cat([document, seated.view(-1, 4 * readers)], dim=1)
    return upload(table[table[:, 5].argsort(descending=True, stable=True)], queries.device)


def select(inputs: SelectionInputs, queries: Placement, local_blocks: int, indices: Tensor) -> None:
    index_q, index_k, block_scales = inputs
    _, heads, topk = indices.shape
    shape = Shape(launch.DTYPES[index_q.dtype], index_q.shape[2], heads, index_k.shape[1], topk, local_blocks)
    table = queries.derived(program_table, heads // shape.key_heads, shape.readers)
    q_rows, k_rows = launch.strided(index_q, index_k)
    arguments = Arguments(q_rows, k_rows, launch.or_null(block_scales), table, indices)
    launch.run(select_kernel, shape, len(table) * shape.key_heads, (arguments,))
