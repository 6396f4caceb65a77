from random import Random

import pytest
import torch
import torch.nn.functional as F
from transformers import ByT5Tokenizer

from msa_dist import ContextParallel, convert
from msa_dist.errors import UserError
from msa_dist.evaluate import layers, recall
from msa_dist.evaluate.layers import LayerProbe
from msa_dist.evaluate.retrieval import score_answer
from msa_dist.evaluate.runner import Runner, window_indices
from msa_dist.evaluate.tasks import Problem, build_prompt, passkey
from msa_dist.nn import reconfigure
from tests.evaluate.definitions import layer_figures, mean_loss, plain_logits, window_blocks
from tests.nn.families import family_model
from tests.nn.models import BLOCK, by_definition, sparse_model, tokens
from tests.ranks import run_ranks

TOPK = 3
ATTENTIONS = ("sparse", "dense", "window")


def make_model(**settings):
    return reconfigure(sparse_model(**settings), topk=TOPK)


def make_documents():
    """Of unequal lengths that end inside a block, with unequal numbers of labels."""
    documents = []
    for length, unlabelled in ((103, 0), (77, 60)):
        ids = tokens(length, seed=length)
        documents.append(
            {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < unlabelled, -100)}
        )
    return documents


def watch(runner, documents, queries):
    probe = LayerProbe(runner.model, queries, runner.device)
    runner.loss(documents, observer=probe, index_loss=True)
    return probe


def traces_of(model, document):
    traces = []
    with torch.no_grad():
        model(document["input_ids"][None], observer=traces.append, use_cache=False)
    return traces


@pytest.mark.parametrize("topk", [1, 2, 5])
def test_the_window_is_block_0_and_the_latest_blocks(topk):
    for position, heads in enumerate(window_indices(torch.arange(130), 2, topk, BLOCK).tolist()):
        for blocks in heads:
            assert sorted(block for block in blocks if block != -1) == sorted(window_blocks(position, topk))


def test_losses_are_those_of_plain_transformers():
    model, documents = make_model(index_share="FS"), make_documents()
    expected = {
        "sparse": mean_loss(
            lambda ids: by_definition(model, ids[None], [len(ids)])[0]["logits"][0], documents
        ),
        "dense": mean_loss(lambda ids: plain_logits(model, ids), documents),
        "window": mean_loss(lambda ids: plain_logits(model, ids, TOPK), documents),
    }
    assert len({round(loss, 3) for loss in expected.values()}) == 3
    runner = Runner(model, ContextParallel())
    assert {name: runner.loss(documents, name) for name in ATTENTIONS} == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_means_nothing_is_refused():
    runner, ids = Runner(make_model(), ContextParallel()), tokens(60)
    with pytest.raises(UserError, match="no labelled token"):
        runner.loss([{"input_ids": ids, "labels": torch.full_like(ids, -100)}])
    runner.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="sparse attention is nan"):
        runner.loss([{"input_ids": ids}])


@pytest.mark.parametrize(
    ("settings", "queries"),
    [({"index_share": "DFSD"}, 1000), ({"index_share": "FDDS", "index_heads": 4, "index_key_heads": 1}, 9)],
)
def test_layer_figures_match_loops_over_queries(monkeypatch, settings, queries):
    monkeypatch.setattr(recall, "SCORES_AT_ONCE", 800)
    model, documents = make_model(**settings), make_documents()
    positions = range(TOPK * BLOCK, 103)
    if queries < 1000:
        documents, positions = documents[:1], set(recall.sample_queries(103, TOPK * BLOCK, queries).tolist())
        assert len(positions) == queries
    rows = watch(Runner(model, ContextParallel()), documents, queries).results(ContextParallel())

    traces = [traces_of(model, document) for document in documents]
    sparse = [(layer, role) for layer, role in enumerate(settings["index_share"]) if role != "D"]
    for row, (layer, role) in zip(rows, sparse, strict=True):
        expected = layer_figures([each[layer] for each in traces], positions)
        assert expected["block_recall"] < 0.95
        assert (row.pop("layer"), row.pop("role")) == (layer, role)
        assert row == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "overrides", "sharpness"),
    [("gpt_oss", {}, 1), ("gemma3_text", {"query_pre_attn_scalar": 64}, 0.5)],
)
def test_layer_figures_skip_windows_leave_sinks_out_and_take_the_layers_scale(family, overrides, sharpness):
    model = convert(family_model(family, **overrides), topk=TOPK, block_size=BLOCK, index_key_heads=1)
    document = make_documents()[1]
    rows = watch(Runner(model, ContextParallel()), [document], 1000).results(ContextParallel())
    assert [(row.pop("layer"), row.pop("role")) for row in rows] == [(1, "F"), (3, "F")]
    expected = layer_figures([traces_of(model, document)[3]], range(TOPK * BLOCK, 77), sharpness)
    assert rows[1] == pytest.approx(expected, rel=1e-4)


def test_recalls_of_a_worked_example():
    masses = torch.tensor([[0.5, 0.05, 0.2, 0.1, 0.15], [1.0, 0.0, 0.0, 0.0, 0.0]])
    found = recall.recalls(masses, torch.tensor([[0, 3, 4], [0, 1, 2]]))
    torch.testing.assert_close(found, torch.tensor([[2 / 3, 0.65 / 0.85, 0.75], [1, 1, 1]]))


def test_the_scores_in_memory_do_not_grow_with_the_queries(monkeypatch):
    monkeypatch.setattr(recall, "SCORES_AT_ONCE", 2**16)
    q, k = torch.randn(64, 4, 4), torch.randn(8192, 4)
    with torch.profiler.profile(profile_memory=True) as profile:
        recall.block_masses(q, torch.arange(8128, 8192), k, 128)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 2**16


@pytest.mark.parametrize(("cells", "width"), [(128, 1), (3, 3)])
def test_the_selection_map_is_the_share_selected(monkeypatch, cells, width):
    monkeypatch.setattr(layers, "MAP_CELLS", cells)
    model, documents = make_model(index_share="FS"), make_documents()
    maps = watch(Runner(model, ContextParallel()), documents, 1).maps
    assert list(maps) == [0, 2]
    indices = traces_of(model, documents[0])[2].selection.indices
    selected = (indices[..., None] == torch.arange(7)).any(2).float().mean(1)
    expected = [[cell.mean() for cell in rows.split(width, dim=1)] for rows in selected.split(width * BLOCK)]
    torch.testing.assert_close(maps[2], torch.tensor(expected))


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_a_passkey_prompt_has_the_length_and_depth_asked_for(depth):
    tokenizer = ByT5Tokenizer(extra_ids=0)
    filler = torch.tensor(tokenizer("abcdefghi")["input_ids"] * 100)  # each document ends in end-of-text
    problem = passkey(Random(0))
    prompt = build_prompt(problem, tokenizer, filler, [depth])
    text = bytes((prompt["input_ids"] - tokenizer.offset).tolist()).decode()
    before, after = text.split("\nThe pass key is 60494. Remember it. 60494 is the pass key.\n")
    after, ending = after.split("\nWhat is the pass key?")
    assert len(text) == 1000
    assert ending == " The pass key is 60494"
    assert ("abcdefghi\n" * 100).startswith(before + after)
    assert len(before) / len(before + after) == pytest.approx(depth, abs=0.002)
    assert prompt["labels"].tolist() == [-100] * 995 + prompt["input_ids"][-5:].tolist()
    with pytest.raises(UserError, match="too short"):
        build_prompt(problem, tokenizer, filler[:100], [depth])


def answered_prompts(model):
    """A prompt that ends with the three tokens that the model would generate, and one that does not."""
    ids = tokens(100)
    for _ in range(3):
        ids = torch.cat([ids, model(ids[None], use_cache=False).logits[0, -1:].argmax(-1)])
    both = ids, torch.cat([ids[:-1], (ids[-1:] + 1) % 97])
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(103) < 100, -100)} for x in both]


def test_an_answer_is_right_if_greedy_decoding_would_give_it():
    model = make_model()
    for prompt, right in zip(answered_prompts(model), (True, False), strict=True):
        logits = model(prompt["input_ids"][None], use_cache=False).logits[0, -4:-1]
        loss = F.cross_entropy(logits, prompt["input_ids"][-3:]).item()
        found = score_answer(Runner(model, ContextParallel()), prompt, "sparse")
        assert found == (right, pytest.approx(loss, rel=1e-5))


def everything(strategies):
    model, documents, results = make_model(index_share="DFSF"), make_documents(), []
    # Answers in several places, far enough apart to lie on different ranks.
    problem = Problem(["A", "B"], [("C" * 30, "DE")] * 3)
    spread = build_prompt(problem, ByT5Tokenizer(extra_ids=0), tokens(131), [0.2, 0.9])
    prompts = [*answered_prompts(model), spread]
    for strategy in strategies:
        runner = Runner(model, ContextParallel(strategy=strategy))
        probe = watch(runner, documents, 3)  # so few that some rank has none
        results.append(
            {
                "losses": [runner.loss(documents, attention) for attention in ATTENTIONS],
                "layers": [[x for x in row.values() if x != row["role"]] for row in probe.results(runner.cp)],
                "maps": probe.maps,
                "answers": [score_answer(runner, x, name) for x in prompts for name in ("sparse", "window")],
            }
        )
    return results


@pytest.mark.parametrize(
    ("degree", "strategies"),
    [pytest.param(3, ["allgather", "ring"], marks=pytest.mark.slow), (2, ["heads", "auto"])],
)
def test_every_rank_measures_what_one_process_does(degree, strategies):
    (expected,) = everything(["allgather"])
    for results in run_ranks(degree, everything, strategies):
        for found in results:
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
