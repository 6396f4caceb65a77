"""Records that come tokenized, masked and packed by other tools."""

import json

import datasets
import pytest
import trl

from msa_dist.data import load_corpus, load_tokenizer
from msa_dist.errors import UserError
from msa_dist.recipe.keys import DataRecipe

IDS, NO = [5, 6, 7, 8, 9], -100


def documents(folder, *records):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    corpus = load_corpus(
        DataRecipe(str(folder / "a.jsonl"), cache_dir=str(folder)), load_tokenizer("bytes"), 259
    )
    return [tuple(x.tolist() for x in corpus.read(n, 0, length)) for n, length in enumerate(corpus.lengths)]


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask"])
def test_masks_and_labels_all_apply(tmp_path, mask):
    record = {"input_ids": IDS, mask: [0, 0, 1, True, 1.0]}
    assert documents(tmp_path, record) == [(IDS, [NO, NO, 7, 8, 9])]
    assert documents(tmp_path, record | {"labels": [5, 6, 7, NO, 9]}) == [(IDS, [NO, NO, 7, NO, 9])]


@pytest.mark.parametrize(
    "packing",
    [
        {"seq_lengths": [2, 3]},
        {"cu_seqlens": [0, 2, 5]},
        {"position_ids": [0, 1, 0, 1, 2]},
        {"attention_mask": [1, 1, 2, 2, 2]},
        {"input_ids": [*IDS, 0], "attention_mask": [1, 1, 1, 1, 1, 0], "seq_lengths": [2, 3]},
        {
            "input_ids": [0, 0, *IDS],
            "attention_mask": [0, 0, 1, 1, 1, 1, 1],
            "position_ids": [1, 1, 0, 1, 0, 1, 2],
        },
    ],
    ids=" ".join,
)
def test_packed_documents_stay_apart(tmp_path, packing):
    assert [ids for ids, _ in documents(tmp_path, {"input_ids": IDS} | packing)] == [[5, 6], [7, 8, 9]]


def test_what_trl_packs_comes_apart_as_it_went_in(tmp_path):
    records = [{"input_ids": [n] * n, "completion_mask": [0] * 2 + [1] * (n - 2)} for n in range(3, 12)]
    packed = list(trl.pack_dataset(datasets.Dataset.from_list(records), 16))
    assert len(packed) < len(records)
    assert sorted(documents(tmp_path, *packed)) == documents(tmp_path, *records)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"seq_lengths": [2, 2]}, "does not add up"),
        ({"loss_mask": [0, 0.5, 1, 1, 1]}, "whole numbers"),
        ({"loss_mask": [0, 2, 1, 1, 1]}, "must be 1 for a token with a loss"),
        ({"completion_mask": [1]}, "5 input_ids but 1 completion_mask"),
        ({"position_ids": [0, 1, 5, 6, 7]}, "count up by 1"),
        ({"shift_labels": IDS}, "is not read"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, fields, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        documents(tmp_path, {"input_ids": IDS} | fields)
