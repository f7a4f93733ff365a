"""The verdict on each class: which vector to use, and whether any method clearly wins."""

from collections.abc import Mapping, Sequence

from steering.evaluation.baselines import PROMPTED, RANDOM
from steering.evaluation.results import Recommendation, Result, Verdict
from steering.evaluation.sweep import TIE


def verdict(label: str, results: Sequence[Result], best: Sequence[Recommendation], eligible: Sequence[str]) -> Verdict:
    """`results` are of the kind that decides. Only an `eligible` method can be favoured."""
    rows = {row.method: row for row in results if row.label == label}
    choices = {row.method: row for row in best if row.label == label and not row.same_as}
    ranked = sorted(choices, key=lambda name: (not choices[name].within_budget, -rows[name].style))
    allowed = [name for name in ranked if name in eligible]
    sound = [name for name in allowed if choices[name].within_budget] or allowed
    close = [name for name in sound if rows[name].style >= rows[sound[0]].style - TIE]
    favoured = min(close, key=lambda name: rows[name].perplexity)
    tie = f" In style {favoured} is level with {sound[0]}, and it is more fluent." if favoured != sound[0] else ""
    rivals = [name for name in ranked if choices[name].within_budget] + [PROMPTED]
    leader = max(rivals, key=lambda name: rows[name].style)
    overlapping = [name for name in rivals if name != leader and rows[name].high >= rows[leader].low]
    is_clear = rows[leader].clear_gain and not overlapping
    text, choice = _finding(rows, leader, overlapping) + tie + _cautions(rows, choices, favoured), choices[favoured]
    return Verdict(label, favoured, choice.strength, choice.file, leader if is_clear else None, text)


def _finding(rows: Mapping[str, Result], leader: str, overlapping: Sequence[str]) -> str:
    if not rows[leader].clear_gain:
        return "No clear winner: no method within the budget is clearly above the unsteered model."
    if overlapping:
        return (
            f"No clear winner: {leader} scores highest, and clearly above the unsteered model, but its interval "
            f"overlaps with {_listed(overlapping)}."
        )
    return f"The clear winner is {leader}."


def _cautions(rows: Mapping[str, Result], choices: Mapping[str, Recommendation], favoured: str) -> str:
    text = ""
    if unsound := [name for name, choice in choices.items() if not choice.within_budget]:
        text += f" In the sweep, no strength of {_listed(unsound)} kept the budget."
    if favoured not in unsound and (breaches := rows[favoured].over_budget):
        text += f" On the test prompts {favoured} went over the budget for {_listed(breaches)}."
    if rows[RANDOM].clear_gain:
        text += " A random vector gains too, so the judge may be rewarding mere disturbance."
    return text


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
