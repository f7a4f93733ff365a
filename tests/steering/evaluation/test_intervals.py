import numpy as np
import pytest

from steering.evaluation.intervals import estimate, over_seeds, paired_difference, proportion


def coverage(estimates, truth):
    return np.mean([own.low <= truth <= own.high for own in estimates])


def test_intervals_cover_the_true_mean_about_as_often_as_they_claim():
    assert 0.89 < coverage(map(estimate, np.random.default_rng(1).uniform(size=(300, 24))), 0.5) < 0.98


@pytest.mark.parametrize("share", [0.1, 0.5, 0.95])
def test_so_do_those_of_a_share(share):
    samples = np.random.default_rng(1).uniform(size=(2000, 24)) < share
    assert 0.92 < coverage(map(proportion, samples.tolist()), share) < 0.99


@pytest.mark.parametrize(("wins", "losses"), [(0.2, 0.2), (0.4, 0.1), (0.7, 0.02)])
@pytest.mark.parametrize("prompts", [8, 24])
def test_so_do_those_of_a_paired_difference(wins, losses, prompts):
    draws = np.random.default_rng(1).uniform(size=(2000, prompts))
    assert (
        coverage(map(paired_difference, (draws < wins).tolist(), (draws > 1 - losses).tolist()), wins - losses) > 0.92
    )


def test_pairing_finds_a_difference_that_two_intervals_miss():
    first, second = [True] * 16 + [False] * 8, [True] * 9 + [False] * 15
    assert not proportion(first).is_clearly_above(proportion(second))
    assert paired_difference(first, second).low > 0 > paired_difference(first, second[::-1]).low


def test_three_wins_of_three_prove_nothing():
    assert paired_difference([True] * 3, [False] * 3).low < 0
    assert proportion([True] * 3).low < 0.5


@pytest.mark.parametrize(("seeds", "seed_noise"), [(1, 0), (3, 0), (3, 0.7), (5, 1.5)])
def test_the_interval_over_seeds_and_prompts_covers_the_true_share(seeds, seed_noise):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        ease = 1.5 * random.normal(size=24) + seed_noise * random.normal(size=(seeds, 1))
        found = over_seeds(ease + random.logistic(size=(seeds, 24)) > 0)
        covered.append(found.low <= 0.5 <= found.high)
    assert 0.92 <= np.mean(covered) < 1


def test_seeds_that_agree_on_every_prompt_do_not_narrow_the_interval():
    outcomes = np.arange(24) < 15
    assert over_seeds(np.array([outcomes] * 10)) == pytest.approx(over_seeds(np.array([outcomes])))
    assert over_seeds(np.zeros((3, 24))) == proportion([False] * 24)
