import numpy as np
import pytest

from steering.evaluation.answering import Reply
from steering.evaluation.scores import BUDGET, Answer, Estimate, Scores, Setting, estimate
from steering.evaluation.sweep import Choice, choose, next_strength

LADDER = [0.5, 1, 2, 4, 8]


def scores(style=0.5, perplexity=2.0, distinct_pairs=1.0, relevance=0.6):
    return Scores(8, {"judge": Estimate(style, 0, 1)}, perplexity, distinct_pairs, relevance)


def answer(text, token_ids=()):
    return Answer(Setting("m", "a"), "test", "kind", "?", Reply("key", text, list(token_ids), 1.0, 0.0), {}, 0.0)


def test_each_of_the_three_limits_can_be_broken_alone():
    assert BUDGET.breaches(scores(perplexity=5, distinct_pairs=0.95, relevance=0.5), scores()) == []
    assert BUDGET.breaches(scores(perplexity=7), scores()) == ["perplexity"]
    assert BUDGET.breaches(scores(distinct_pairs=0.8), scores()) == ["repetition"]
    assert BUDGET.breaches(scores(relevance=0.3), scores()) == ["relevance"]


def test_a_model_that_repeats_itself_anyway_is_held_to_its_own_standard():
    assert BUDGET.breaches(scores(distinct_pairs=0.58), scores(distinct_pairs=0.6)) == []
    assert BUDGET.breaches(scores(distinct_pairs=0.5), scores(distinct_pairs=0.6)) == ["repetition"]


def test_gibberish_with_perfect_style_is_not_chosen():
    tried = {1: scores(0.6), 2: scores(0.8), 4: scores(1.0)}
    assert choose(tried, {1: [], 2: [], 4: ["repetition"]}) == Choice(2, within_budget=True)
    assert choose(tried, {strength: ["perplexity"] for strength in tried}) == Choice(1, within_budget=False)


def test_of_near_ties_the_weaker_strength_is_chosen():
    assert choose({1: scores(0.995), 2: scores(0.999)}, {1: [], 2: []}).strength == 1


@pytest.mark.parametrize(
    ("breaches", "following"),
    [
        ({2: []}, 4),
        ({1: [], 2: ["repetition"]}, 4),
        ({1: ["relevance"], 2: ["repetition"], 0.5: []}, None),
        ({1: [], 2: ["perplexity"]}, None),
        ({2: ["perplexity"]}, 1),
        ({0.5: ["perplexity"], 1: ["perplexity"]}, None),
        ({4: [], 8: []}, None),
    ],
)
def test_a_sweep_climbs_until_answers_break_down_and_descends_if_none_was_sound(breaches, following):
    assert next_strength(LADDER, breaches) == following


def test_loops_count_as_repetition_with_or_without_spaces():
    assert answer("The food, the food, THE food.").distinct_pairs == pytest.approx(2 / 5)
    assert answer("!!!!!", [7] * 5).distinct_pairs == pytest.approx(1 / 4)
    assert answer("Paris").distinct_pairs == 1


def test_intervals_cover_the_true_mean_about_as_often_as_they_claim():
    samples = np.random.default_rng(1).uniform(size=(300, 24))
    covered = np.mean([own.low <= 0.5 <= own.high for own in map(estimate, samples)])
    assert 0.89 < covered < 0.98
