from steering.evaluation.results import Recommendation, Result
from steering.evaluation.verdict import verdict


def judged(intervals, over_budget=()):
    intervals = {"unsteered": (0.1, 0.3), "random": (0.1, 0.3), "prompted": (0.2, 0.4), **intervals}
    same = {"label": "a", "strength": 2, "residual_share": 0.1}
    scores = {"kind": "subjective", "answers": 20, "distinct_pairs": 1, "relevance": 1, "over_budget": [], "judges": {}}
    results = [
        Result(
            name,
            style=(low + high) / 2,
            low=low,
            high=high,
            clear_gain=low > 0.3,
            perplexity=3 if name == "trained" else 5,
            **same,
            **scores,
        )
        for name, (low, high) in intervals.items()
    ]
    best = [
        Recommendation(name, within_budget=name not in over_budget, same_as=None, file=name, **same)
        for name in ("trained", "activation")
    ]
    return verdict("a", results, best, ["trained", "activation"])


def test_a_winner_needs_an_interval_above_all_others():
    assert judged({"trained": (0.8, 0.9), "activation": (0.5, 0.7)}).winner == "trained"
    close = judged({"trained": (0.6, 0.8), "activation": (0.7, 0.9)})
    assert (close.winner, close.favoured) == (None, "activation")
    assert close.text.startswith("No clear winner")


def test_of_two_level_vectors_the_more_fluent_is_favoured():
    assert judged({"trained": (0.8, 0.9), "activation": (0.8, 0.91)}).favoured == "trained"


def test_asking_can_win_while_a_file_is_still_named():
    own = judged({"trained": (0.5, 0.6), "activation": (0.4, 0.5), "prompted": (0.8, 0.9)})
    assert (own.winner, own.favoured) == ("prompted", "trained")


def test_a_vector_that_never_kept_the_budget_does_not_win():
    own = judged({"trained": (0.9, 1.0), "activation": (0.5, 0.6)}, over_budget=["trained"])
    assert own.winner == own.favoured == "activation"


def test_no_gain_is_no_win_and_a_gain_from_noise_is_flagged():
    own = judged({"trained": (0.25, 0.4), "activation": (0.0, 0.1), "prompted": (0.0, 0.1), "random": (0.4, 0.6)})
    assert own.winner is None
    assert "random vector gains too" in own.text
