"""From scored answers to the rows of compare.json, and the verdict on each class."""

from collections.abc import Mapping, Sequence
from typing import Any

from steering.evaluation.baselines import PROMPTED, RANDOM, UNSTEERED
from steering.evaluation.bench import Bench
from steering.evaluation.scores import BUDGET, Answer, Setting
from steering.evaluation.sweep import TIE, scores_of

Row = dict[str, Any]


def score_rows(bench: Bench, answers: Sequence[Answer]) -> list[Row]:
    """A row for each setting and kind of prompt."""
    scores, rows = scores_of(answers), []
    for (setting, kind), own in scores.items():
        unsteered = scores[Setting(UNSTEERED, setting.label), kind]
        rows.append(
            {
                **setting._asdict(),
                "residual_share": bench.share(setting),
                "kind": kind,
                "answers": own.answers,
                "style": own.style.mean,
                "low": own.style.low,
                "high": own.style.high,
                "clear_gain": own.style.is_clearly_above(unsteered.style),
                "perplexity": own.perplexity,
                "distinct_pairs": own.distinct_pairs,
                "relevance": own.relevance,
                "over_budget": BUDGET.breaches(own, unsteered),
                "judges": {name: estimate._asdict() for name, estimate in own.by_judge.items()},
            }
        )
    return rows


def verdict(label: str, results: Sequence[Row], best: Sequence[Row], own_methods: Sequence[str]) -> Row:
    """`results` are of the kind that decides. Only a vector of the run's own can be favoured."""
    rows = {row["method"]: row for row in results if row["label"] == label}
    choices = {row["method"]: row for row in best if row["label"] == label and not row["same_as"]}
    ranked = sorted(choices, key=lambda name: (not choices[name]["within_budget"], -rows[name]["style"]))
    own = [name for name in ranked if name in own_methods]
    sound = [name for name in own if choices[name]["within_budget"]] or own
    close = [name for name in sound if rows[name]["style"] >= rows[sound[0]]["style"] - TIE]
    favoured = min(close, key=lambda name: rows[name]["perplexity"])
    tie = f" In style {favoured} is level with {sound[0]}, and it is more fluent." if favoured != sound[0] else ""
    rivals = [name for name in ranked if choices[name]["within_budget"]] + [PROMPTED]
    leader = max(rivals, key=lambda name: rows[name]["style"])
    overlapping = [name for name in rivals if name != leader and rows[name]["high"] >= rows[leader]["low"]]
    is_clear = rows[leader]["clear_gain"] and not overlapping
    return {
        "label": label,
        "favoured": favoured,
        "strength": choices[favoured]["strength"],
        "file": choices[favoured]["file"],
        "winner": leader if is_clear else None,
        "text": _finding(rows, leader, overlapping) + tie + _cautions(rows, choices, favoured),
    }


def _finding(rows: Mapping[str, Row], leader: str, overlapping: Sequence[str]) -> str:
    if not rows[leader]["clear_gain"]:
        return "No clear winner: no method within the budget is clearly above the unsteered model."
    if overlapping:
        return (
            f"No clear winner: {leader} scores highest, and clearly above the unsteered model, but its interval "
            f"overlaps with {_listed(overlapping)}."
        )
    return f"The clear winner is {leader}."


def _cautions(rows: Mapping[str, Row], choices: Mapping[str, Row], favoured: str) -> str:
    text = ""
    if unsound := [name for name, choice in choices.items() if not choice["within_budget"]]:
        text += f" In the sweep, no strength of {_listed(unsound)} kept the budget."
    if favoured not in unsound and (breaches := rows[favoured]["over_budget"]):
        text += f" On the test prompts {favoured} went over the budget for {_listed(breaches)}."
    if rows[RANDOM]["clear_gain"]:
        text += " A random vector gains too, so the judge may be rewarding mere disturbance."
    return text


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
