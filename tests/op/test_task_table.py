"""The kernels that plan a selection's work, against a plan made edge by edge in Python."""

import random
from collections import defaultdict

import pytest
import torch

from msa_dist.kernels.backend import Heads, Work
from msa_dist.kernels.geometry import Documents, Placement
from msa_dist.kernels.triton.task_table import Cuts, make_tasks
from msa_dist.reference import reference_select
from tests.cases import BLOCK, TRITON_TARGETS, Case, random_packing
from tests.op.plans import edge_bounds, edge_segments


def tasks_by_hand(work, indices, cuts):
    """Each task's segment, head, block and (row, slot) pairs."""
    segments, blocks = edge_segments(work, indices, cuts), work.queries.selected_blocks(indices)
    runs = defaultdict(list)
    for row, head, slot in (indices >= 0).nonzero().tolist():
        runs[int(segments[row, head, slot]), head, int(blocks[row, head, slot])].append((row, slot))
    for key, edges in sorted(runs.items()):
        for end in range(len(edges) % cuts.task_edges or cuts.task_edges, len(edges) + 1, cuts.task_edges):
            yield *key, edges[max(end - cuts.task_edges, 0) : end]


def check_plan(work, indices, cuts):
    expected = list(tasks_by_hand(work, indices, cuts))
    expected.sort(key=lambda task: (task[0], task[3][len(task[3]) // 2][0]))
    spare = len(expected) % 3
    tasks, places = make_tasks(work, indices, cuts._replace(most_tasks=len(expected) + spare))
    table, rows, places = tasks.table.tolist(), tasks.rows.tolist(), places.tolist()
    for (head, block, first, count, place), (_, *task) in zip(table, expected, strict=False):
        assert (head, block, rows[first : first + count]) == (*task[:2], [row for row, _ in task[2]])
        assert [places[head][row][slot] for row, slot in task[2]] == list(range(place, place + count))
    assert [entry[3] for entry in table[len(expected) :]] == [0] * spare
    bounds = edge_bounds(work, indices, cuts)
    before = [sum(task[0] < segment for task in expected) for segment in range(len(bounds))]
    assert tasks.bounds.T.tolist() == [before, bounds]
    assert (torch.tensor(places).transpose(0, 1)[indices.cpu() < 0] >= bounds[-1]).all()


@pytest.mark.parametrize("target", TRITON_TARGETS[:2])
@pytest.mark.parametrize("seed", range(12))
def test_drawn_selections(target, seed):
    rng, device = random.Random(seed), torch.device(target.device)
    case = Case(random_packing(rng, blocks=12), index_heads=rng.choice([1, 3]), topk=rng.choice([1, 3, 8]))
    indices = reference_select(*case.inputs(target, seed)[3:], **case.settings)
    indices[torch.rand(indices.shape, generator=torch.manual_seed(seed)) < rng.choice([0, 0, 0.5, 1])] = -1
    rows, parts = Documents(case.bounds, BLOCK).in_order(device), rng.choice([1, 4])
    block_part = torch.randint(parts, (rows.documents.blocks,))
    work = Work(rows, Heads(case.index_heads, 1, case.index_heads), indices, block_part, parts)
    chunk_rows = rng.choice([16, 50, rows.rows])
    check_plan(work, indices, Cuts(chunk_rows, -(-rows.rows // chunk_rows), rng.choice([1, 5, 16, 300]), 0))


@pytest.mark.parametrize("target", TRITON_TARGETS[:2])
def test_keys_past_2_to_the_31(target):
    """A rank holds the last 40 of a million documents."""
    documents, device = Documents(torch.arange(2**20 + 1), BLOCK), torch.device(target.device)
    rows = Placement(documents, (torch.arange(-(2**20), 0) + 40).clamp(min=-1), 40, device)
    indices = torch.zeros(40, 1, 1, dtype=torch.int32, device=device)
    work = Work(rows, Heads(1, 1, 1), indices, torch.arange(2**20) % 64, parts=64)
    assert work.parts * rows.rows * documents.blocks > 2**31
    check_plan(work, indices, Cuts(1, rows.rows, 4, 0))
