import pytest
import torch

from msa_dist.integrations.transformers import cache
from tests.nn.models import M3, sparse_model, tokens

PROMPTS = tokens(2, 45)
MASK = torch.ones_like(PROMPTS)
MASK[1, :11] = 0
OPTIONS = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("model_type", "pattern", "beams"), [("qwen2", "FSDS", 1), ("llama", "FS", 3), (M3, None, 2)]
)
def test_the_cache_changes_no_token(model_type, pattern, beams):
    model = sparse_model(model_type, index_share=pattern).eval()
    cached, uncached = (
        model.generate(
            PROMPTS,
            attention_mask=MASK,
            num_beams=beams,
            use_cache=use_cache,
            return_dict_in_generate=True,
            output_logits=True,
            **OPTIONS,
        )
        for use_cache in (True, False)
    )
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=0)
    alone = model.generate(PROMPTS[1:, 11:], num_beams=beams, **OPTIONS)
    assert torch.equal(alone, cached.sequences[1:, 11:])


@pytest.mark.parametrize(("dense", "fp8"), [(False, False), (True, False), (False, True)])
@torch.no_grad()
def test_many_tokens_continue_a_cache(dense, fp8, monkeypatch):
    monkeypatch.setattr(cache, "_SCORES_AT_ONCE", 10_000)
    model, ids = sparse_model(index_share="FSF", index_heads=4, index_fp8=fp8).eval(), tokens(2, 100)
    mask = torch.ones_like(ids)
    mask[0, 25:40], mask[1, :7] = 0, 0
    past = model(ids[:, :30], attention_mask=mask[:, :30], dense=dense).past_key_values
    logits = model(ids[:, 30:], attention_mask=mask, past_key_values=past, dense=dense).logits
    expected, real = model(ids, attention_mask=mask, dense=dense).logits[:, 30:], mask[:, 30:].bool()
    torch.testing.assert_close(logits[real], expected[real], atol=1e-4, rtol=0)


def test_rejected_guesses_are_cropped_from_the_cache():
    model, prompt = sparse_model().eval(), tokens(1, 20).repeat(1, 3) % 7
    guessed = model.generate(prompt, assistant_model=sparse_model("qwen3").eval(), **OPTIONS)
    assert torch.equal(guessed, model.generate(prompt, use_cache=False, **OPTIONS))


def test_a_static_cache_is_refused():
    with pytest.raises(ValueError, match="StaticCache"):
        sparse_model().eval().generate(PROMPTS, cache_implementation="static", **OPTIONS)
