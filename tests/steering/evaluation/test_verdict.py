from itertools import permutations

import pytest

from steering.evaluation.intervals import paired_difference
from steering.evaluation.results import Difference, Recommendation, Result
from steering.evaluation.verdict import Findings, verdict

VECTORS = ["trained", "activation"]


def result(method, good, prompts, judges, refusals, over_budget):
    fields = dict.fromkeys(Result.__dataclass_fields__) | {"method": method, "label": "a", "strength": 2}
    fields |= {"answers": prompts, "good": good, "over_budget": over_budget}
    return Result(**fields | {"good_by_judge": dict.fromkeys(judges), "failures": {"refusal": refusals}})


def differences(judges, prompts):
    """Each method answers the first prompts well, so that two differ only by their shares."""

    def outcomes(share):
        return [place < round(share * prompts) for place in range(prompts)]

    return [
        Difference("a", judge, one, other, *paired_difference(outcomes(good[one]), outcomes(good[other])))
        for judge, good in judges.items()
        for one, other in permutations(good, 2)
    ]


def judged(good, harms=None, second=None, chats=None, prompts=40, refusals=0.0, is_judge_weak=False):
    """The sweep has favoured `trained`."""
    good = {"unsteered": 0.2, "random": 0.2, "prompted": 0.3, "activation": 0.2, **good}
    harms = harms or {}
    judges = {"first": good, "second": good | (second or {})}
    leads = differences(judges, prompts)
    gains = {row.first: row.is_clear_gain for row in leads if (row.judge, row.second) == ("first", "unsteered")}
    rows = [
        result(name, share, prompts, judges, refusals * (name == "trained"), harms.get(name, []))
        for name, share in good.items()
    ]
    best = [Recommendation(name, "a", 2, 0.1, name not in harms, gains[name], None, name, []) for name in VECTORS]
    in_chats = differences({"first": chats or {}}, 8)
    return verdict(Findings(rows, rows, best, leads, in_chats, is_judge_weak), "a", "trained")


def test_a_vector_that_clearly_helps_is_advised_in_one_sentence():
    own = judged({"trained": 0.8, "activation": 0.6})
    assert (own.advice, own.winner, own.usable, own.judges_agree, own.cautions) == (
        "trained",
        "trained",
        True,
        True,
        [],
    )
    assert own.text == (
        "Use the trained vector at strength 2: 32 of 40 answers are good, against 8 unsteered and 12 for asking."
    )


def test_a_vector_that_cannot_be_told_from_none_is_not_advised():
    own = judged({"trained": 0.3})
    assert (own.advice, own.usable) == ("unsteered", False)
    assert own.text == (
        "Nothing clearly helps: on 40 prompts, the trained vector gives 12, which cannot be told from the 8 unsteered."
    )


def test_luck_on_the_test_does_not_change_the_sweeps_choice():
    own = judged({"trained": 0.2, "activation": 0.9})
    assert (own.favoured, own.advice, own.winner) == ("trained", "unsteered", "activation")
    assert "activation passed the test, but not as the sweep's choice" in own.cautions[0]


@pytest.mark.parametrize(
    ("good", "chats", "advice"),
    [
        ({"trained": 0.5, "prompted": 0.9}, None, "prompted"),
        ({"trained": 0.5, "prompted": 0.55}, None, "trained"),
        ({"trained": 0.5, "prompted": 0.9}, {"trained": 1.0, "prompted": 0.0}, "trained"),
        ({"trained": 0.5, "prompted": 0.5, "vector-and-prompt": 0.9}, None, "vector-and-prompt"),
        ({"trained": 0.5, "prompted": 0.85, "vector-and-prompt": 0.9}, None, "prompted"),
    ],
    ids=[
        "asking is clearly better",
        "or only a little",
        "but fails in chats",
        "both",
        "both are no better than asking",
    ],
)
def test_another_way_is_advised_only_if_it_is_clearly_better(good, chats, advice):
    own = judged(good, chats=chats)
    assert (own.advice, own.favoured, own.usable) == (advice, "trained", True)
    assert own.text.startswith("Ask in the prompt" if advice == "prompted" else "Use the trained vector")


def test_nothing_that_does_harm_is_advised_and_the_harm_is_named():
    own = judged({"trained": 1.0, "prompted": 0.7}, harms={"trained": ["broken", "word problems"]})
    assert (own.advice, own.usable, own.winner) == ("prompted", False, "prompted")
    assert own.text.endswith("while the trained vector breaks answers and loses word problems.")
    assert judged({"trained": 0.5, "vector-and-prompt": 1.0}, harms={"vector-and-prompt": ["JSON"]}).advice == "trained"


def test_a_judge_near_chance_advises_nothing():
    assert judged({"trained": 0.2, "prompted": 0.9}, is_judge_weak=True).advice == "unsteered"


def test_it_says_when_the_prompts_are_too_few_and_when_two_are_truly_level():
    close = judged({"trained": 0.7, "activation": 0.8}, prompts=20)
    assert close.winner is None
    assert "20 prompts are too few to tell activation from trained (+0.10" in close.ranking
    assert "is level with activation" in judged({"trained": 0.8, "activation": 0.8}, prompts=200).ranking


def test_where_every_method_is_below_the_unsteered_model_nothing_is_recommended():
    own = judged({"unsteered": 0.92, "trained": 0.88, "activation": 0.85})
    assert (own.advice, own.usable, own.winner) == ("unsteered", False, None)


def test_no_gain_is_no_win_and_a_gain_from_noise_is_flagged():
    own = judged({"trained": 0.25, "activation": 0.0, "prompted": 0.0, "random": 0.6})
    assert own.winner is None
    assert "random vector gains too" in own.cautions[0]


def test_a_second_judge_that_finds_otherwise_is_quoted():
    own = judged({"trained": 0.9, "activation": 0.5}, second={"trained": 0.3, "activation": 0.8})
    assert (own.winner, own.judges_agree) == ("trained", False)
    assert own.cautions == ["The second judge disagrees: by it, the clear winner is activation."]
    assert not judged({"trained": 0.9}, second={"trained": 0.2}).judges_agree


def test_a_vector_that_makes_the_model_decline_is_named():
    [caution] = judged({"trained": 0.2}, refusals=0.75).cautions
    assert "0% of the sweep's answers are refusals unsteered, against 75% for trained" in caution
