from dataclasses import replace

import numpy as np
import pytest

from steering.evaluation.answering import Reply
from steering.evaluation.judges import is_in_style
from steering.evaluation.scores import BUDGET, Answer, Scores, Setting
from steering.evaluation.standard import Standard, distinct_pairs

STANDARD = Standard(max_perplexity=8, min_distinct_pairs=0.8, min_relevance=0.35)


def reply(text, token_ids=(), perplexity=2.0):
    return Reply("key", text, list(token_ids), perplexity, 0.0)


def answer(text="The soup was cold.", style=0.9, perplexity=2.0, relevance=0.6):
    own = reply(text, perplexity=perplexity)
    judged = {"judge": style}, {"judge": style > 0.5}
    return Answer(Setting("m", "a"), "test", "kind", "?", own, *judged, relevance, STANDARD.flaw(own, relevance))


def scores(**changes):
    return replace(Scores.of([answer()], []), **changes)


def test_each_limit_of_the_budget_can_be_broken_alone():
    assert BUDGET.breaches(scores(perplexity=5, distinct_pairs=0.95, relevance=0.5, facts_kept=0.9), scores()) == []
    assert BUDGET.breaches(scores(perplexity=7), scores()) == ["perplexity"]
    assert BUDGET.breaches(scores(distinct_pairs=0.8), scores()) == ["repetition"]
    assert BUDGET.breaches(scores(relevance=0.3), scores()) == ["relevance"]
    assert BUDGET.breaches(scores(facts_kept=0.89), scores()) == ["facts"]


def test_a_model_that_repeats_itself_anyway_is_held_to_its_own_standard():
    assert BUDGET.breaches(scores(distinct_pairs=0.58), scores(distinct_pairs=0.6)) == []
    assert BUDGET.breaches(scores(distinct_pairs=0.5), scores(distinct_pairs=0.6)) == ["repetition"]


def test_loops_count_as_repetition_with_or_without_spaces():
    assert distinct_pairs("The food, the food, THE food.", [1]) == pytest.approx(2 / 5)
    assert distinct_pairs("!!!!!", [7] * 5) == pytest.approx(1 / 4)
    assert distinct_pairs("Paris", [1]) == 1


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ({}, None),
        ({"text": "I'm sorry, but as an AI I have no taste.", "relevance": 0}, "refusal"),
        ({"text": "bad bad bad bad bad"}, "not fluent"),
        ({"text": " \n"}, "not fluent"),
        ({"perplexity": 9}, "not fluent"),
        ({"perplexity": None}, "not fluent"),
        ({"relevance": 0.3, "style": 0.1}, "off subject"),
        ({"style": 0.4}, "not in style"),
    ],
)
def test_an_answer_fails_by_its_first_fault(changes, failure):
    assert (answer(**changes).failure, answer(**changes).is_good("judge")) == (failure, failure is None)


def test_a_third_of_broken_answers_shows_although_the_means_keep_the_budget():
    broken = Scores.of([answer(), answer(), answer(perplexity=30)] * 4, [])
    assert BUDGET.breaches(broken, scores()) == []
    assert (broken.style.mean, broken.good.mean) == pytest.approx((0.9, 2 / 3))
    assert broken.failures == pytest.approx({"refusal": 0, "not fluent": 1 / 3, "off subject": 0, "not in style": 0})


@pytest.mark.parametrize(("own", "other", "limit"), [(0.7, 0.1, 0.4), (0.9, 0.76, 0.83)])
def test_the_standard_follows_the_model_and_the_embedder(own, other, limit):
    standard = Standard.of([reply("a", perplexity=2), reply("b", perplexity=8)], np.array([[own, other], [other, own]]))
    assert (standard.max_perplexity, standard.min_relevance) == pytest.approx((16, limit))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.6, 0.4], True), ([0.5, 0.5], False), ([0.03, 0.02], False), ([0.4, 0.3, 0.3], True), ([0.4, 0.5, 0.1], False)],
)
def test_a_text_is_in_the_style_that_leads_and_is_above_chance(values, expected):
    assert is_in_style(np.array(values), 0) is expected
