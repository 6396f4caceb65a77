import pytest
import torch

from tests.nn.models import assert_same_tensors, gradients, sparse_model, tokens


@pytest.mark.slow
@pytest.mark.parametrize("kl_scale", [None, 1.0], ids=["true-kl", "fast-path"])
def test_a_compiled_model_has_the_same_losses_and_gradients(kl_scale):
    def step(wrap):
        model = sparse_model(index_share="FS")
        output = wrap(model)(input_ids=tokens(1, 96), labels=tokens(1, 96), kl_scale=kl_scale)
        output.loss.backward()
        return gradients(model) | {"loss": output.loss, "kl": output.kl}

    torch.compiler.reset()
    compiled = step(lambda model: torch.compile(model, backend="aot_eager"))
    assert_same_tensors(compiled, step(lambda model: model))
