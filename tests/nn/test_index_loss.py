"""However a caller comes by a loss, the indexers get their gradient once, with the right factor."""

import math

import pytest
import torch
import torch.nn.functional as F

from msa_dist.nn import is_indexer_parameter, recompute_layers
from tests.nn.models import assert_same_tensors, by_definition, gradients, sparse_model, tokens

IDS, WEIGHT = tokens(1, 64), 0.7


def new_model():
    return sparse_model(index_share="FS", index_loss_weight=WEIGHT)


@pytest.fixture(scope="module")
def definition():
    return by_definition(new_model(), IDS, [64])


def scaled(grads, backbone, indexers):
    return {name: x * (indexers if is_indexer_parameter(name) else backbone) for name, x in grads.items()}


def own_loss(logits):
    return F.cross_entropy(logits[0, :-1].float(), IDS[0, 1:])


def in_place(model):
    logits = model(IDS).logits
    logits *= 2
    return own_loss(logits / 2)


def labelled(make_loss, **keywords):
    return lambda model: make_loss(model(IDS, labels=IDS, **keywords))


# Each with the factors on the backbone's gradient and on the indexers'.
LOSSES = {
    "loss": (labelled(lambda out: out.loss / 4), 0.25, 0.25),
    "lm_loss": (labelled(lambda out: 8 * out.lm_loss), 8, 8),
    "chunked": (labelled(lambda out: out.lm_loss / 4, return_logits=False), 0.25, 0.25),
    "a tuple's loss": (labelled(lambda out: out[0] / 4, return_dict=False), 0.25, 0.25),
    "both losses": (labelled(lambda out: out.loss + 2 * out.lm_loss), 3, 3),
    "loss and logits": (labelled(lambda out: (out.loss + own_loss(out.logits)) / 4), 0.5, 0.25),
    "loss plus kl": (labelled(lambda out: (out.loss + WEIGHT * out.kl) / 4), 0.25, 0.25),
    "lm_loss plus kl": (labelled(lambda out: out.lm_loss + 2 * WEIGHT * out.kl), 1, 2),
    "kl_scale": (labelled(lambda out: out.loss / 4 + out.kl, kl_scale=3.0), 0.25, 3),
    "logits plus kl": (labelled(lambda out: (own_loss(out.logits) + WEIGHT * out.kl) / 4), 0.25, 0.25),
    "logits": (lambda model: own_loss(model(IDS).logits), 1, 1),
    "a tuple": (lambda model: own_loss(model(IDS, return_dict=False)[0]), 1, 1),
    "the backbone": (lambda model: own_loss(model.lm_head(model.model(IDS).last_hidden_state)), 1, 1),
    "hidden states": (
        lambda model: own_loss(model.lm_head(model(IDS, output_hidden_states=True).hidden_states[-1])),
        1,
        1,
    ),
    "log_probs": (labelled(lambda out: -out.log_probs.sum() / 63, return_log_probs=True), 1, 1),
    "in place": (in_place, 1, 1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_indexers_train_whoever_computes_the_loss(name, definition):
    model, (make_loss, *factors) = new_model(), LOSSES[name]
    make_loss(model).backward()
    assert_same_tensors(gradients(model), scaled(definition[1], *factors))


@pytest.mark.parametrize("training", [False, True])
def test_the_loss_is_the_language_models(training):
    output = new_model().train(training)(IDS, labels=IDS)
    assert output.kl > 0.1
    assert math.isclose(output.loss.item(), own_loss(output.logits).item(), rel_tol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logits", "chunked", "kl_scale"])
def test_a_compiled_model_has_the_same_gradients(name, definition):
    model, (make_loss, *factors) = new_model(), LOSSES[name]
    make_loss(torch.compile(model, backend="aot_eager")).backward()
    assert_same_tensors(gradients(model), scaled(definition[1], *factors))


@pytest.mark.parametrize(
    ("steps", "factors"),
    [
        (lambda out: [own_loss(out.logits)], (1, 1)),
        (lambda out: [out.loss / 4, out.lm_loss / 2], (0.75, 0.75)),
        (lambda out: [WEIGHT * out.kl, out.loss], (1, 1)),
        (lambda out: [out.loss, own_loss(out.logits)], (2, 1)),
        (lambda out: [own_loss(out.logits) + WEIGHT * out.kl] * 2, (2, 2)),
        (lambda out: [own_loss(out.logits)] * 2, None),
        (lambda out: [out.lm_loss, WEIGHT * out.kl], None),
    ],
)
def test_backwards_that_keep_the_graph_are_right_or_refused(steps, factors, definition):
    model = new_model().train()
    recompute_layers(model)
    output = model(IDS, labels=IDS)
    for loss in (output.kl, output.loss):  # a look at a gradient counts for nothing
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True, allow_unused=True)
    *earlier, last = steps(output)
    for loss in earlier:
        loss.backward(retain_graph=True)
    if factors is None:
        with pytest.raises(RuntimeError, match="already given the indexers"):
            last.backward()
    else:
        last.backward(retain_graph=True)
        assert_same_tensors(gradients(model), scaled(definition[1], *factors))


def test_a_backward_into_named_weights_counts_as_one():
    model = new_model()
    output, weights = model(IDS, labels=IDS), list(model.parameters())
    output.lm_loss.backward(inputs=weights, retain_graph=True)
    with pytest.raises(RuntimeError, match="already given the indexers"):
        output.kl.backward(inputs=weights)


def test_float16s_loss_scale_reaches_the_indexers_or_is_refused():
    def indexer_gradients(make_loss, scale):
        model = new_model()
        with torch.autocast("cpu", torch.float16):
            loss = make_loss(model(IDS, labels=IDS))
        (scale * loss).backward()
        return {name: x / scale for name, x in gradients(model).items() if is_indexer_parameter(name)}

    expected = indexer_gradients(lambda out: own_loss(out.logits) + WEIGHT * out.kl, 256)
    assert_same_tensors(indexer_gradients(lambda out: out.loss, 256), expected)
    with pytest.raises(RuntimeError, match=r"float16.*output\.kl"):
        indexer_gradients(lambda out: own_loss(out.logits), 256)
