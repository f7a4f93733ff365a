from dataclasses import replace

import pytest

from steering.evaluation.answering import Reply
from steering.evaluation.scores import BUDGET, Answer, Scores, Setting, SkillScore


def answer(style=0.9, flaw=None):
    grade = {"judge": style}, {"judge": style > 0.5}, flaw, 2.0, 1.0, 0.6
    return Answer(*grade, Setting("m", "a"), "test", "kind", "?", Reply("key", "The soup was cold.", [], 0.0))


def scores(*flaws, **changes):
    return replace(Scores.of([answer(flaw=flaw) for flaw in (*flaws, *[None] * (10 - len(flaws)))], []), **changes)


def test_each_limit_of_the_budget_can_be_broken_alone():
    broken = ["not fluent", "off subject"] * 2
    assert BUDGET.in_sweep(scores(*broken[:2], skills={"facts": SkillScore(36, 40)}), scores()) == []
    assert BUDGET.in_sweep(scores(*broken[:3]), scores()) == ["broken"]
    assert BUDGET.in_sweep(scores(skills={"facts": SkillScore(35, 40)}), scores()) == ["facts"]


def test_a_model_whose_own_answers_break_is_held_to_its_own_standard():
    assert BUDGET.in_test(scores(*["not fluent"] * 6), scores(*["not fluent"] * 4)) == []


def test_an_answer_counts_under_its_first_fault_and_a_mean_style_does_not_hide_it():
    own = Scores.of([answer(), answer(flaw="not fluent"), answer(0.3, "refusal"), answer(0.3)], [])
    assert (own.style.mean, own.good.mean) == pytest.approx((0.6, 0.25))
    assert own.failures == {"refusal": 0.25, "not fluent": 0.25, "off subject": 0, "not in style": 0.25}


@pytest.mark.parametrize(("right", "known", "is_lost"), [(3, 12, True), (8, 12, True), (10, 12, False), (0, 1, False)])
def test_a_skill_is_lost_when_chance_cannot_explain_its_mistakes(right, known, is_lost):
    own = scores(skills={"facts": SkillScore(40, 40), "word problems": SkillScore(right, known)})
    assert BUDGET.in_test(own, scores()) == BUDGET.in_sweep(own, scores()) == ["word problems"] * is_lost
