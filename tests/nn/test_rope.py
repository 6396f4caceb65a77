import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from msa_dist import convert
from msa_dist.nn import Rope
from tests.nn.models import BLOCK, LONGROPE, dense_model, tokens

POSITIONS = torch.tensor([[0, 257, 1_000_000, 1_048_575]])
THETA = 500_000.0
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}


@pytest.mark.parametrize(
    ("scaling", "divisors"),
    [
        ({"rope_type": "default"}, [1, 1, 1, 1]),
        ({"rope_type": "linear", "factor": 4.0}, [4, 4, 4, 4]),
        (LLAMA3, [1, 1, 8, 8]),
    ],
)
def test_far_positions_are_exact_after_a_cast_to_bf16(scaling, divisors):
    model = convert(dense_model(rope_parameters={"rope_theta": THETA, **scaling}), block_size=BLOCK)
    traces = []
    model.bfloat16()(tokens(1, 4), position_ids=POSITIONS, observer=traces.append)  # DeepSpeed's own cast
    frequencies = THETA ** -(torch.arange(4, dtype=torch.float64) / 4) / torch.tensor(divisors)
    angles = (POSITIONS[..., None] * frequencies).tile(2)
    assert torch.equal(traces[0].call.rope.cos, angles.cos().bfloat16())
    assert torch.equal(traces[0].call.rope.sin, angles.sin().bfloat16())


def test_both_sets_of_a_longrope_are_exact_after_a_cast_to_bf16():
    model = convert(dense_model(rope_parameters={"rope_theta": THETA, **LONGROPE}), block_size=BLOCK)
    for first, factors in ((10**6, "long_factor"), (28, "short_factor"), (10**6, "long_factor")):
        positions, traces = first + torch.arange(4)[None], []
        model.bfloat16()(tokens(1, 4), position_ids=positions, observer=traces.append)
        frequencies = THETA ** -(torch.arange(4, dtype=torch.float64) / 4) / torch.tensor(LONGROPE[factors])
        assert torch.equal(
            traces[0].call.rope.sin, (positions[..., None] * frequencies).tile(2).sin().bfloat16()
        )


def test_a_document_gives_the_same_logits_a_million_positions_later():
    model, ids = convert(dense_model(), topk=2, block_size=BLOCK), tokens(1, 70)
    far = model(ids, position_ids=torch.arange(1_048_576 - 70, 1_048_576)[None]).logits
    torch.testing.assert_close(far, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [8, 4])
def test_rotation_and_its_gradient(width):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 3, 5, 8, dtype=torch.float64, generator=generator).transpose(1, 2).requires_grad_()
    rope = Rope(*torch.randn(2, 2, 5, width, dtype=torch.float64, generator=generator))
    rotated, _ = apply_rotary_pos_emb(x[..., :width], x[..., :width], *rope, unsqueeze_dim=2)
    torch.testing.assert_close(rope.rotate(x), torch.cat([rotated, x[..., width:]], dim=-1))
    assert torch.autograd.gradcheck(rope.rotate, x, fast_mode=True)
