"""Choosing each vector's strength on a few prompts, and testing that choice on the others."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from steering.evaluation.baselines import PROMPTED, UNSTEERED
from steering.evaluation.bench import SWEEP, TEST, Arm, Bench
from steering.evaluation.scores import BUDGET, Answer, Scores, Setting

log = logging.getLogger(__name__)

# Sizes of what is added, as shares of the residual's, each 1.4 times the last. A sweep begins at the fourth.
LADDER = (0.025, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8)
FIRST_RUNG = 3
TIE = 0.01  # of strengths this close in style, the weaker is better


@dataclass(frozen=True)
class Choice:
    strength: float
    within_budget: bool  # if no strength is, the choice is the weakest


def sweep(bench: Bench, strengths: Sequence[float] | None) -> tuple[list[Answer], dict[Arm, Choice]]:
    """Without `strengths`, each vector climbs the ladder until its answers break down."""
    answers: list[Answer] = []
    tried: dict[Arm, dict[float, Scores]] = defaultdict(dict)
    ladders = {arm: _ladder(bench.share(Setting(*arm, 1.0))) for arm in bench.styles}
    settings = _baselines(bench)
    settings += [Setting(*arm, strength) for arm in ladders for strength in strengths or [ladders[arm][FIRST_RUNG]]]
    rounds = count(1)
    while settings:
        log.info(
            "Sweep, round %d: %d answers", next(rounds), len(settings) * sum(len(own.sweep) for own in bench.prompts)
        )
        answers += (new := bench.answers(settings, SWEEP))
        for (setting, kind), scores in scores_of(new).items():
            if kind == bench.prompts[0].kind:
                tried[setting.method, setting.label][setting.strength] = scores
        breaches = {
            arm: {strength: BUDGET.breaches(own, tried[UNSTEERED, arm[1]][0]) for strength, own in tried[arm].items()}
            for arm in ladders
        }
        following = {} if strengths else {arm: next_strength(ladders[arm], breaches[arm]) for arm in ladders}
        settings = [Setting(*arm, strength) for arm, strength in following.items() if strength]
    return answers, {arm: choose(tried[arm], breaches[arm]) for arm in ladders}


def try_out(bench: Bench, choices: Mapping[Arm, Choice]) -> list[Answer]:
    """The chosen strengths and the baselines, on prompts that had no part in the choice."""
    settings = [Setting(*arm, choice.strength) for arm, choice in choices.items()] + _baselines(bench)
    log.info("Testing the chosen strengths: %d answers", len(settings) * sum(len(own.test) for own in bench.prompts))
    return bench.answers(settings, TEST)


def next_strength(ladder: Sequence[float], breaches: Mapping[float, list[str]]) -> float | None:
    """Upward until the budget is broken, and then downward if nothing so far has kept it.

    Perplexity rises steadily with strength, but the other two scores are noisy, and so get a second chance.
    """
    tried = sorted(breaches)
    last, before = breaches[tried[-1]], len(tried) > 1 and breaches[tried[-2]]
    if tried[-1] < ladder[-1] and not ("perplexity" in last or (last and before)):
        return ladder[ladder.index(tried[-1]) + 1]
    if tried[0] > ladder[0] and all(breaches.values()):
        return ladder[ladder.index(tried[0]) - 1]
    return None


def choose(scores: Mapping[float, Scores], breaches: Mapping[float, list[str]]) -> Choice:
    styles = {strength: own.style.mean for strength, own in scores.items() if not breaches[strength]}
    close = [strength for strength, style in styles.items() if style >= max(styles.values()) - TIE]
    return Choice(min(close or scores, key=abs), within_budget=bool(close))


def scores_of(answers: Iterable[Answer]) -> dict[tuple[Setting, str], Scores]:
    """By setting and kind of prompt."""
    groups = defaultdict(list)
    for answer in answers:
        groups[answer.setting, answer.kind].append(answer)
    return {key: Scores.of(group) for key, group in groups.items()}


def _ladder(share: float) -> list[float]:
    """The rungs as strengths of a vector with this share, in two digits, since a user will type them."""
    return [float(f"{rung / max(share, 1e-4):.2g}") for rung in LADDER]


def _baselines(bench: Bench) -> list[Setting]:
    return [Setting(method, label) for method in (PROMPTED, UNSTEERED) for label in bench.requests]
