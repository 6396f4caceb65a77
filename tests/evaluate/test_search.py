import random

import pytest

from msa_dist.evaluate.search import greedy_search


def every_candidate_in_every_round(pattern, loss_of, indexers):
    steps = [(pattern, loss_of(pattern))]
    while pattern.count("F") > indexers:
        layers = [layer for layer, role in enumerate(pattern) if role == "F" and "F" in pattern[:layer]]
        pattern = min((pattern[:layer] + "S" + pattern[layer + 1 :] for layer in layers), key=loss_of)
        steps.append((pattern, loss_of(pattern)))
    return steps


@pytest.mark.parametrize("seed", range(20))
def test_each_round_takes_the_best_candidate_whatever_the_losses(seed):
    rng = random.Random(seed)
    pattern = "D" * rng.randrange(3) + "F" + "".join(rng.choices("FFFSD", k=9))
    indexers = rng.randint(1, pattern.count("F"))

    def loss_of(candidate):
        return random.Random(candidate).random()

    expected = every_candidate_in_every_round(pattern, loss_of, indexers)
    assert list(greedy_search(pattern, loss_of, indexers)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_lazy_search_is_the_same_with_fewer_measurements_when_costs_only_rise(seed):
    rng, measured = random.Random(seed), []
    need = [rng.random() for _ in range(24)]

    def loss_of(pattern):
        """A layer suffers the more, the further back its indexer is."""
        measured.append(pattern)
        return sum(need[layer] * (layer - pattern.rindex("F", 0, layer + 1)) for layer in range(24))

    found = list(greedy_search("F" * 24, loss_of, 6, lazy=True))
    assert len(measured) < sum(range(6, 24)) / 3
    assert found == every_candidate_in_every_round("F" * 24, loss_of, 6)
